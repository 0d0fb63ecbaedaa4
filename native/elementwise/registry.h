// The list of elementwise kernels. To add a kernel, append a Kernel in a `declare_kernels`.
// Programs then use it, and the tests compare it with the portable kernel of the same signature.
#pragma once

#include <span>
#include <vector>

#include "elementwise/types.h"
#include "kernels/isa.h"

namespace hptio {

constexpr size_t kMaxInputs = 3, kMaxItemBytes = 16, kMaxKernelWidth = 32, kMaxAlignment = 64;

struct ElementType {
  std::string_view name;
  size_t bytes;
};

template <class T>
constexpr ElementType kElementType{type_name<T>(), sizeof(T)};
template <class... T>
constexpr ElementType kElementTypes[] = {kElementType<T>...};

// Computes `n` elements. `out` may be the very same memory as an input of the same type.
using Loop = void (*)(void* out, const void* const* inputs, size_t n);

// One operation, for given types and one instruction set.
struct Kernel {
  std::string_view operation;
  ElementType out;
  std::span<const ElementType> inputs;
  Loop loop;
  Isa isa = Isa::kScalar;
  // The loop is only ever given a multiple of `width` elements, and an output aligned to
  // `alignment`. Both are powers of two.
  size_t width = 1, alignment = 1;
  // Bit i is set if input i is one value for all elements.
  unsigned scalars = 0;
  // Whether the output is one value for all elements.
  bool reduces = false;

  bool is_scalar(size_t input) const { return (scalars >> input) & 1; }
  // Runs the loop for any `n`, on buffers that are aligned only for their elements.
  void run(void* result, const void* const* operands, size_t n) const;
};

using Kernels = std::vector<Kernel>;

// Lists the kernels that this machine can run. Of two with one signature, the later is faster.
const Kernels& all_kernels();

namespace scalar {
void declare_kernels(Kernels& kernels);
}
namespace neon {
void declare_kernels(Kernels& kernels);
}
namespace avx2 {
void declare_kernels(Kernels& kernels);
}
namespace avx512 {
void declare_kernels(Kernels& kernels);
}

}  // namespace hptio
