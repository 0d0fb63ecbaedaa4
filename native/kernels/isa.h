// Which instruction set the kernels run on.
#pragma once

#include <string_view>
#include <vector>

// Code between these two may use AVX2. Headers are included before them, so that no shared inline
// function is ever compiled for an instruction set that the machine may lack.
#if defined(__clang__)
#define HPTIO_BEGIN_AVX2                                                                \
  _Pragma(                                                                              \
      "clang attribute push(__attribute__((target(\"avx2,bmi,f16c,pclmul,popcnt\"))), " \
      "apply_to=function)")
#define HPTIO_END_AVX2 _Pragma("clang attribute pop")
#else
#define HPTIO_BEGIN_AVX2 \
  _Pragma("GCC push_options") _Pragma("GCC target(\"avx2,bmi,f16c,pclmul,popcnt\")")
#define HPTIO_END_AVX2 _Pragma("GCC pop_options")
#endif

namespace hptio {

enum class Isa { kScalar, kAvx2 };

std::string_view name_of(Isa isa);

// What this machine can run, the best last.
std::vector<Isa> supported_isas();

Isa active_isa();

// Throws std::invalid_argument unless `name` is among the supported ones.
void select_isa(std::string_view name);

}  // namespace hptio
