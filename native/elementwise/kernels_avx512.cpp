// The elementwise kernels for AVX-512: the portable loops of the functions, compiled for it. Memory
// bounds the other operations, so those keep the kernels of AVX2.
#if defined(__x86_64__)
#include "elementwise/operations.h"
#include "elementwise/registry.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

constexpr Isa kIsa = Isa::kAvx512;
constexpr size_t kWidth = 32, kAlignment = 1;
#include "elementwise/loops.inc"

}  // namespace

void declare_kernels(Kernels& kernels) { declare_functions(kernels, Types<float>{}); }

}  // namespace hptio::avx512
HPTIO_END_TARGET
#endif
