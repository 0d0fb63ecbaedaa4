#if defined(__x86_64__)
#include "kernels/pick.h"
#include "kernels/planes_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {

size_t pick_small(const uint8_t* from, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places) {
  const Picking* const pickings = kPickings.data();
  const Vector limits = words(limit);
  __m128i first = _mm_setzero_si128();
  size_t i = 0, found = 0;
  for (; i + 32 <= n; i += 32) {
    const uint8_t* const at = from + 2 * i;
    __builtin_prefetch(at + 2048);
    const Vector low = _mm256_cmpgt_epi16(limits, load32(at) & words(0x7FFF));
    const Vector high = _mm256_cmpgt_epi16(limits, load32(at + 32) & words(0x7FFF));
    const unsigned all = _mm256_movemask_epi8(_mm256_packs_epi16(low, high));
    // The packing leaves the middle two eights exchanged.
    const unsigned marks[] = {all & 255, all >> 16 & 255, all >> 8 & 255, all >> 24};
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; ++k) {
      const Picking& picking = pickings[marks[k]];
      _mm_storeu_si128(reinterpret_cast<__m128i*>(picked + found),
                       _mm_shuffle_epi8(load16(at + 16 * k), load16(picking.shuffle)));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(places + found),
                       _mm_add_epi16(first, load16(picking.places)));
      first = _mm_add_epi16(first, _mm_set1_epi16(8));
      found += _mm_popcnt_u64(marks[k]);
    }
  }
  return found + scalar::pick_small(from, i, n, limit, picked + found, places + found);
}

size_t pick_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set, uint8_t* picked) {
  const ByteSet members(set);
  uint8_t* end = picked;
  size_t i = 0;
  for (; i + kStep <= n; i += kStep)
    end = append_marked(bytes + i, ~members.lacks(load32(bytes + i)), end);
  return end - picked + scalar::pick_bytes(bytes + i, n - i, set, end);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
