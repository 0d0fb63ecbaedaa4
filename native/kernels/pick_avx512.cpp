#if defined(__x86_64__)
#include <array>
#include <numeric>

#include "kernels/pick.h"
#include "kernels/vectors_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {

// Stores that cross cache lines take most of the time, so one pair serves two vectors of words.
size_t pick_small(const uint8_t* words, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places) {
  static constexpr auto kNumbers = [] {
    std::array<uint8_t, kStep> all{};
    std::iota(all.begin(), all.end(), uint8_t{0});
    return all;
  }();
  const Vector numbers = load64(kNumbers.data()), magnitude = _mm512_set1_epi16(0x7FFF);
  const Vector limits = _mm512_set1_epi16(static_cast<short>(limit));
  Vector first = _mm512_setzero_si512();
  size_t i = 0, found = 0;
  for (; i + kStep <= n; i += kStep) {
    const Vector low = load64(words + 2 * i), high = load64(words + 2 * i + kStep);
    const Marks marks = _mm512_kunpackd(_mm512_cmplt_epu16_mask(high & magnitude, limits),
                                        _mm512_cmplt_epu16_mask(low & magnitude, limits));
    // Merging into the source: Zen's zeroing form waits for its destination.
    const Vector marked = _mm512_mask_compress_epi8(numbers, marks, numbers);
    const auto put = [&](size_t at, __m256i some) {
      const Vector wide = _mm512_cvtepu8_epi16(some);
      store64(picked + at, _mm512_permutex2var_epi16(low, wide, high));
      store64(places + at, _mm512_add_epi16(first, wide));
    };
    const size_t count = _mm_popcnt_u64(marks);
    put(found, half<0>(marked));
    if (count > 32) put(found + 32, half<1>(marked));
    found += count;
    first = _mm512_add_epi16(first, _mm512_set1_epi16(kStep));
  }
  return found + scalar::pick_small(words, i, n, limit, picked + found, places + found);
}

}  // namespace hptio::avx512
HPTIO_END_AVX512
#endif
