#include "elementwise/registry.h"

#include <cstring>

namespace hptio {
namespace {

// Runs elements [first, first + n), which the loop can take as they lie.
void run_whole(const Kernel& kernel, uint8_t* out, const void* const* inputs, size_t first,
               size_t n) {
  const void* moved[kMaxInputs];
  for (size_t i = 0; i < kernel.inputs.size(); ++i) {
    moved[i] = static_cast<const uint8_t*>(inputs[i]) +
               (kernel.is_scalar(i) ? 0 : first * kernel.inputs[i].bytes);
  }
  kernel.loop(out + first * kernel.out.bytes, moved, n);
}

// Runs a head or a tail through padded copies, so that it gets the same arithmetic as the rest.
void run_padded(const Kernel& kernel, uint8_t* out, const void* const* inputs, size_t first,
                size_t end) {
  for (size_t n; first < end; first += n) {
    n = std::min(kernel.width, end - first);
    alignas(kMaxAlignment) uint8_t padded[kMaxInputs + 1][kMaxKernelWidth * kMaxItemBytes] = {};
    const void* copies[kMaxInputs];
    for (size_t i = 0; i < kernel.inputs.size(); ++i) {
      const size_t bytes = kernel.inputs[i].bytes;
      copies[i] =
          kernel.is_scalar(i)
              ? inputs[i]
              : std::memcpy(padded[i], static_cast<const uint8_t*>(inputs[i]) + first * bytes,
                            n * bytes);
    }
    kernel.loop(padded[kMaxInputs], copies, kernel.width);
    std::memcpy(out + first * kernel.out.bytes, padded[kMaxInputs], n * kernel.out.bytes);
  }
}

}  // namespace

void Kernel::run(void* result, const void* const* operands, size_t n) const {
  auto* bytes = static_cast<uint8_t*>(result);
  const size_t gap = -reinterpret_cast<uintptr_t>(result) & (alignment - 1);
  if (gap == 0 && (n & (width - 1)) == 0) return loop(result, operands, n);
  // The head reaches the first aligned output, and is everything if no element is aligned.
  const size_t head = gap % out.bytes ? n : std::min(n, gap / out.bytes);
  const size_t body = (n - head) & ~(width - 1);
  run_padded(*this, bytes, operands, 0, head);
  if (body) run_whole(*this, bytes, operands, head, body);
  run_padded(*this, bytes, operands, head + body, n);
}

const Kernels& all_kernels() {
  static const Kernels all = [] {
    Kernels kernels;
    scalar::declare_kernels(kernels);
#if defined(__x86_64__)
    if (supported_isas().back() >= Isa::kAvx2) avx2::declare_kernels(kernels);
    if (supported_isas().back() >= Isa::kAvx512) avx512::declare_kernels(kernels);
#elif defined(__aarch64__)
    neon::declare_kernels(kernels);
#endif
    return kernels;
  }();
  return all;
}

}  // namespace hptio
