// The portable elementwise kernels. There is one for every operation and type, and the other
// instruction sets only add faster ones.
#include <stdexcept>

#include "elementwise/operations.h"
#include "elementwise/registry.h"

namespace hptio::scalar {
namespace {

constexpr Isa kIsa = Isa::kScalar;
constexpr size_t kWidth = 1, kAlignment = 1;
#include "elementwise/loops.inc"
#include "elementwise/reductions.inc"

// Looks up elements of a table. The inputs are the indices, the table, and the table's length.
template <class T>
void take(void* out, const void* const* inputs, size_t n) {
  const auto* indices = static_cast<const int64_t*>(inputs[0]);
  const int64_t length = *static_cast<const int64_t*>(inputs[2]);
  for (size_t i = 0; i < n; ++i) {
    const int64_t index = indices[i];
    if (index < -length || index >= length) throw std::out_of_range("an index is out of range");
    static_cast<T*>(out)[i] = static_cast<const T*>(inputs[1])[index < 0 ? index + length : index];
  }
}

template <class... T>
void declare_take(Kernels& kernels, Types<T...>) {
  (kernels.push_back({.operation = "take",
                      .out = kElementType<T>,
                      .inputs = kElementTypes<int64_t, T, int64_t>,
                      .loop = take<T>,
                      .scalars = 0b110}),
   ...);
}

}  // namespace

void declare_kernels(Kernels& kernels) {
  constexpr ComputeTypes types;
  declare_simple_operations(kernels, types);
  declare<op::widen_multiply, 0b10, BFloat16, float>(kernels, "multiply");
  declare<op::widen_multiply_add, 0b010, BFloat16, float, float>(kernels, "multiply_add");
  declare_functions(kernels, types);

  declare_cast_matrix(kernels, ComputeTypes{}, ComputeTypes{});
  declare_cast_matrix(kernels, NarrowFloats{}, Types<float>{});
  declare_cast_matrix(kernels, Types<float>{}, NarrowFloats{});
  declare_cast_matrix(kernels, Types<BFloat16>{}, Types<Float16>{});
  declare_unary<RoundToOdd{}>(kernels, "round_to_odd",
                              Types<double, int32_t, int64_t, uint32_t, uint64_t>{});

  declare_take(kernels, types);
  declare_take(kernels, NarrowFloats{});
  declare_reductions(kernels);
}

}  // namespace hptio::scalar
