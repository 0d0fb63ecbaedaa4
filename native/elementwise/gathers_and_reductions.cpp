// The kernels whose output element does not come from the same element of each input.
#include <stdexcept>

#include "elementwise/portable.h"

namespace hptio::scalar {
namespace {

#include "elementwise/reductions.inc"

// The inputs are the indices, the table, and the table's length.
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

void declare_gathers_and_reductions(Kernels& kernels) {
  declare_take(kernels, ComputeTypes{});
  declare_take(kernels, NarrowFloats{});
  declare_reductions(kernels);
}

}  // namespace hptio::scalar
