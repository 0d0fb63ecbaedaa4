#if defined(__x86_64__)
#include "kernels/pick.h"
#include "kernels/vectors_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {

size_t pick_small(const uint8_t* words, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places) {
  const Vector limits = _mm512_set1_epi16(static_cast<short>(limit));
  Vector numbers = _mm512_set_epi16(31, 30, 29, 28, 27, 26, 25, 24, 23, 22, 21, 20, 19, 18, 17, 16,
                                    15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  size_t i = 0, found = 0;
  for (; i + 32 <= n; i += 32) {
    __builtin_prefetch(words + 2 * i + 2048);
    const Vector some = load64(words + 2 * i);
    const __mmask32 marks = _mm512_cmplt_epu16_mask(some & _mm512_set1_epi16(0x7FFF), limits);
    // Merging into the source: Zen's zeroing form waits for its destination.
    store64(picked + found, _mm512_mask_compress_epi16(some, marks, some));
    store64(places + found, _mm512_mask_compress_epi16(numbers, marks, numbers));
    numbers = _mm512_add_epi16(numbers, _mm512_set1_epi16(32));
    found += _mm_popcnt_u64(marks);
  }
  return found + scalar::pick_small(words, i, n, limit, picked + found, places + found);
}

}  // namespace hptio::avx512
HPTIO_END_AVX512
#endif
