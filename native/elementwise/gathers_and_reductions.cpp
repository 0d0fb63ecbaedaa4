// The kernels whose output element does not come from the same element of each input.
#include <stdexcept>

#include "elementwise/casts.h"
#include "elementwise/operations.h"
#include "elementwise/registry.h"

namespace hptio::scalar {
namespace {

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

// A fixed number of running totals: they can share a vector, and the order never changes.
template <auto operation, class T>
void reduce(void* out, const void* const* inputs, size_t n) {
  constexpr size_t kLanes = 16;
  const auto* values = static_cast<const T*>(inputs[0]);
  const auto combine = [](T a, T b) { return to_stored(operation(to_value(a), to_value(b))); };
  T lanes[kLanes] = {};
  const size_t used = std::min(n, kLanes);
  std::copy_n(values, used, lanes);
  size_t i = used;
  for (; i + kLanes <= n; i += kLanes) {
    for (size_t k = 0; k < kLanes; ++k) lanes[k] = combine(lanes[k], values[i + k]);
  }
  T total = lanes[0];
  for (size_t k = 1; k < used; ++k) total = combine(total, lanes[k]);
  for (; i < n; ++i) total = combine(total, values[i]);
  *static_cast<T*>(out) = total;
}

template <auto operation, class... T>
void declare_reduction(Kernels& kernels, std::string_view name, Types<T...>) {
  (kernels.push_back({.operation = name,
                      .out = kElementType<T>,
                      .inputs = kElementTypes<T>,
                      .loop = reduce<operation, T>,
                      .reduces = true}),
   ...);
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
  declare_reduction<op::add>(kernels, "sum", Types<int64_t, uint64_t, double, Complex128>{});
  declare_reduction<op::minimum>(kernels, "min", OrderedTypes{});
  declare_reduction<op::maximum>(kernels, "max", OrderedTypes{});
}

}  // namespace hptio::scalar
