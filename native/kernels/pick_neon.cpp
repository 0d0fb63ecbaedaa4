#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels/pick.h"

namespace hptio::neon {

size_t pick_small(const uint8_t* words, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places) {
  const Picking* const pickings = kPickings.data();
  const uint16x8_t worths = {1, 2, 4, 8, 16, 32, 64, 128};
  size_t i = 0, found = 0;
  for (; i + 8 <= n; i += 8) {
    const uint8x16_t some = vld1q_u8(words + 2 * i);
    const uint16x8_t magnitudes = vreinterpretq_u16_u8(some) & vdupq_n_u16(0x7FFF);
    const unsigned marks = vaddvq_u16(vcltq_u16(magnitudes, vdupq_n_u16(limit)) & worths);
    const uint8x16_t shuffle = vreinterpretq_u8_u16(vld1q_u16(pickings[marks].shuffle));
    vst1q_u16(picked + found, vreinterpretq_u16_u8(vqtbl1q_u8(some, shuffle)));
    vst1q_u16(places + found,
              vdupq_n_u16(static_cast<uint16_t>(i)) + vld1q_u16(pickings[marks].places));
    found += std::popcount(marks);
  }
  return found + scalar::pick_small(words, i, n, limit, picked + found, places + found);
}

}  // namespace hptio::neon
#endif
