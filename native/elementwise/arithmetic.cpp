#include "elementwise/portable.h"

void hptio::scalar::declare_arithmetic(Kernels& kernels) {
  constexpr ComputeTypes types;
  declare_simple_operations(kernels, types);
  declare<op::widen_multiply, 0b10, BFloat16, float>(kernels, "multiply");
  declare<op::widen_multiply_add, 0b010, BFloat16, float, float>(kernels, "multiply_add");
  declare_functions(kernels, types);
}
