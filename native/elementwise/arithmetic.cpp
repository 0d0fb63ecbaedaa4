#include "elementwise/portable.h"

void hptio::scalar::declare_arithmetic(Kernels& kernels) {
  constexpr ComputeTypes types;
  declare_simple_operations(kernels, types);
  declare<op::widen_multiply, 0b10, BFloat16, float>(kernels, "multiply");
  declare<op::widen_multiply_add, 0b010, BFloat16, float, float>(kernels, "multiply_add");
  declare_binary<op::remainder>(kernels, "remainder", types);
  declare_binary<op::pow>(kernels, "pow", types);
  declare_binary<op::hypot>(kernels, "hypot", types);
  declare_binary<op::log_base>(kernels, "log_base", types);
  declare_unary<op::log>(kernels, "log", types);
  declare_unary<op::exp>(kernels, "exp", types);
  declare_unary<op::log1p>(kernels, "log1p", types);
  declare_unary<op::sin>(kernels, "sin", types);
  declare_unary<op::cos>(kernels, "cos", types);
  declare_unary<op::tanh>(kernels, "tanh", types);
  declare_unary<op::erf>(kernels, "erf", types);
}
