// Chooses the instruction set (ISA) that the kernels run on, and compiles code for each one.
#pragma once

#include <string_view>
#include <vector>

// Code between HPTIO_BEGIN_<ISA> and HPTIO_END_TARGET may use that instruction set. Include headers
// before it, so that no shared inline function is compiled for a set that the machine may lack.
#define HPTIO_PRAGMA(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define HPTIO_BEGIN_TARGET(features) \
  HPTIO_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HPTIO_END_TARGET HPTIO_PRAGMA(clang attribute pop)
#else
#define HPTIO_BEGIN_TARGET(features) \
  HPTIO_PRAGMA(GCC push_options) HPTIO_PRAGMA(GCC target(features))
#define HPTIO_END_TARGET HPTIO_PRAGMA(GCC pop_options)
#endif
#define HPTIO_BEGIN_AVX2 HPTIO_BEGIN_TARGET("avx2,bmi,bmi2,f16c,pclmul,popcnt")
#define HPTIO_BEGIN_AVX512 \
  HPTIO_BEGIN_TARGET(      \
      "avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512vpopcntdq,pclmul,bmi,bmi2,popcnt")

// Evaluates an expression in the namespace of the active instruction set, such as `avx2::`.
#if defined(__x86_64__)
#define HPTIO_IN_ACTIVE_ISA(...)               \
  (may_use(Isa::kAvx512) ? avx512::__VA_ARGS__ \
   : may_use(Isa::kAvx2) ? avx2::__VA_ARGS__   \
                         : scalar::__VA_ARGS__)
#elif defined(__aarch64__)
#define HPTIO_IN_ACTIVE_ISA(...) (may_use(Isa::kNeon) ? neon::__VA_ARGS__ : scalar::__VA_ARGS__)
#else
#define HPTIO_IN_ACTIVE_ISA(...) scalar::__VA_ARGS__
#endif

namespace hptio {

// The instruction sets, from narrow to wide. A machine that runs one also runs the narrower ones of
// its architecture, and a set without a kernel for a job uses that of the next narrower set.
enum class Isa { kScalar, kNeon, kAvx2, kAvx512 };

std::string_view name_of(Isa isa);

// Lists the instruction sets that this machine can run, the best last.
std::vector<Isa> supported_isas();

// Whether an x86 processor has VPCLMULQDQ, which goes with no one instruction set.
extern const bool kHasWideClmul;

Isa active_isa();
inline bool may_use(Isa isa) { return active_isa() >= isa; }

// Makes the named instruction set active. Throws std::invalid_argument if it is not supported.
void select_isa(std::string_view name);

// Whether AVX2 kernels look up tables with the gather instruction, which is fast on some
// processors and slower than plain loads on others.
bool uses_gathers();
void use_gathers(bool gathers);

}  // namespace hptio
