// Which instruction set the kernels run on.
#pragma once

#include <string_view>
#include <vector>

// Code between a BEGIN and its END may use that set. Headers are included before them, so that no
// shared inline function is ever compiled for an instruction set that the machine may lack.
#define HPTIO_PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define HPTIO_BEGIN_TARGET(features) \
  HPTIO_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HPTIO_END_AVX2 HPTIO_PRAGMA(clang attribute pop)
#else
#define HPTIO_BEGIN_TARGET(features) \
  HPTIO_PRAGMA(GCC push_options) HPTIO_PRAGMA(GCC target(features))
#define HPTIO_END_AVX2 HPTIO_PRAGMA(GCC pop_options)
#endif
#define HPTIO_BEGIN_AVX2 HPTIO_BEGIN_TARGET("avx2,bmi,bmi2,f16c,pclmul,popcnt")
#define HPTIO_BEGIN_AVX512                                                                   \
  HPTIO_BEGIN_TARGET(                                                                        \
      "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512vpopcntdq,vpclmulqdq,pclmul,bmi,bmi2," \
      "popcnt")
#define HPTIO_END_AVX512 HPTIO_END_AVX2

namespace hptio {

// A ladder: a machine that runs one set runs those of its architecture below it too, and a set
// that has no kernel of its own for a job uses that of the next one down.
enum class Isa { kScalar, kNeon, kAvx2, kAvx512 };

std::string_view name_of(Isa isa);

// What this machine can run, the best last.
std::vector<Isa> supported_isas();

// Whether an x86 processor has VPCLMULQDQ, as some do without AVX-512.
extern const bool kHasWideClmul;

Isa active_isa();
inline bool may_use(Isa isa) { return active_isa() >= isa; }

// Throws std::invalid_argument unless `name` is among the supported ones.
void select_isa(std::string_view name);

// Whether AVX2 kernels look up tables with the gather instruction, which is fast on some
// processors and slower than plain loads on others.
bool uses_gathers();
void use_gathers(bool gathers);

}  // namespace hptio
