// The elementwise kernels for NEON. Every 64-bit Arm has NEON, so compilers already vectorise the
// portable kernels with it. Only the 16-bit float casts have instructions that they would not find.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "elementwise/operations.h"
#include "elementwise/registry.h"

namespace hptio::neon {
namespace {

constexpr Isa kIsa = Isa::kNeon;
constexpr size_t kWidth = 16, kAlignment = 16;
#include "elementwise/loops.inc"

// Calls `convert` for each four of 16 elements, which gives them as floats. Returns false if one is
// NaN.
template <class Convert>
bool in_fours(Convert convert) {
  uint32x4_t ordered = vdupq_n_u32(~0u);
  for (size_t i = 0; i < 16; i += 4) {
    const float32x4_t wide = convert(i);
    ordered &= vceqq_f32(wide, wide);
  }
  return vminvq_u32(ordered) != 0;
}

bool widen_float16(float* to, const Float16* from) {
  return in_fours([=](size_t i) {
    const float32x4_t wide = vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from[i].bits)));
    vst1q_f32(to + i, wide);
    return wide;
  });
}

bool narrow_to_float16(Float16* to, const float* from) {
  return in_fours([=](size_t i) {
    const float32x4_t wide = vld1q_f32(from + i);
    vst1_u16(&to[i].bits, vreinterpret_u16_f16(vcvt_f16_f32(wide)));
    return wide;
  });
}

bool narrow_to_bfloat16(BFloat16* to, const float* from) {
  return in_fours([=](size_t i) {
    const float32x4_t wide = vld1q_f32(from + i);
    const uint32x4_t bits = vreinterpretq_u32_f32(wide);
    vst1_u16(&to[i].bits, vaddhn_u32(bits, ((bits >> 16) & 1) + 0x7FFF));
    return wide;
  });
}

}  // namespace

void declare_kernels(Kernels& kernels) {
  declare_cast<float, Float16, widen_float16>(kernels);
  declare_cast<Float16, float, narrow_to_float16>(kernels);
  declare_cast<BFloat16, float, narrow_to_bfloat16>(kernels);
}

}  // namespace hptio::neon
#endif
