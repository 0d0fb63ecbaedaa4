#include "elementwise/portable.h"

void hptio::scalar::declare_casts(Kernels& kernels) {
  declare_cast_matrix(kernels, ComputeTypes{}, ComputeTypes{});
  declare_cast_matrix(kernels, NarrowFloats{}, Types<float>{});
  declare_cast_matrix(kernels, Types<float>{}, NarrowFloats{});
  declare_cast_matrix(kernels, Types<BFloat16>{}, Types<Float16>{});
  declare_unary<RoundToOdd{}>(kernels, "round_to_odd",
                              Types<double, int32_t, int64_t, uint32_t, uint64_t>{});
}
