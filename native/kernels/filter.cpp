#include "kernels/filter.h"

#include <numeric>

#include "kernels/vectors.h"

namespace hptio {
namespace {

// The byte shuffle that moves some of eight 16-bit values to the front, and their indices.
struct alignas(32) Selection {
  uint16_t shuffle[8], indices[8];
};

// For each mask of eight bits, the selection of the values that it names.
[[maybe_unused]] constexpr auto kSelections = [] {
  std::array<Selection, 256> table{};
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (uint16_t lane = 0, found = 0; lane < 8; ++lane) {
      if (!(mask >> lane & 1)) continue;
      table[mask].shuffle[found] = static_cast<uint16_t>(0x0100 + 0x0202 * lane);
      table[mask].indices[found++] = lane;
    }
  }
  return table;
}();

}  // namespace

namespace scalar {

// Starts at value `first`, so that it can finish what a vector kernel leaves.
size_t filter_small(const uint8_t* values, size_t n, uint16_t limit, uint16_t* kept,
                    uint16_t* indices, size_t first = 0) {
  size_t found = 0;
  for (size_t i = first; i < n; ++i) {
    const auto word = load<uint16_t>(values + 2 * i);
    kept[found] = word;
    indices[found] = static_cast<uint16_t>(i);
    found += (word & 0x7FFF) < limit;
  }
  return found;
}

size_t filter_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set, uint8_t* kept) {
  size_t found = 0;
  for (size_t i = 0; i < n; ++i) {
    kept[found] = bytes[i];
    found += set[bytes[i]];
  }
  return found;
}

}  // namespace scalar
}  // namespace hptio

#if defined(__x86_64__)
HPTIO_BEGIN_AVX2
namespace hptio::avx2 {

size_t filter_small(const uint8_t* values, size_t n, uint16_t limit, uint16_t* kept,
                    uint16_t* indices) {
  const Vector limits = splat16(limit);
  __m128i first = _mm_setzero_si128();
  size_t i = 0, found = 0;
  for (; i + 32 <= n; i += 32) {
    const uint8_t* const at = values + 2 * i;
    __builtin_prefetch(at + 2048);
    const Vector low = _mm256_cmpgt_epi16(limits, load_vector(at) & splat16(0x7FFF));
    const Vector high = _mm256_cmpgt_epi16(limits, load_vector(at + 32) & splat16(0x7FFF));
    const unsigned all = _mm256_movemask_epi8(_mm256_packs_epi16(low, high));
    // Packing exchanges the second and third groups of eight.
    const unsigned masks[] = {all & 255, all >> 16 & 255, all >> 8 & 255, all >> 24};
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; ++k) {
      const Selection& selection = kSelections[masks[k]];
      _mm_storeu_si128(
          reinterpret_cast<__m128i*>(kept + found),
          _mm_shuffle_epi8(load_128_bits(at + 16 * k), load_128_bits(selection.shuffle)));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(indices + found),
                       _mm_add_epi16(first, load_128_bits(selection.indices)));
      first = _mm_add_epi16(first, _mm_set1_epi16(8));
      found += _mm_popcnt_u64(masks[k]);
    }
  }
  return found + scalar::filter_small(values, n, limit, kept + found, indices + found, i);
}

size_t filter_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set, uint8_t* kept) {
  const ByteSet members(set);
  uint8_t* end = kept;
  size_t i = 0;
  for (; i + kVectorBytes <= n; i += kVectorBytes)
    end = compress_store(bytes + i, ~members.lacks(load_vector(bytes + i)), end);
  return end - kept + scalar::filter_bytes(bytes + i, n - i, set, end);
}

}  // namespace hptio::avx2
HPTIO_END_TARGET

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {

// Stores that cross cache lines take most of the time, so one pair serves two vectors of values.
size_t filter_small(const uint8_t* values, size_t n, uint16_t limit, uint16_t* kept,
                    uint16_t* indices) {
  static constexpr auto kIndices = [] {
    std::array<uint8_t, kVectorBytes> all{};
    std::iota(all.begin(), all.end(), uint8_t{0});
    return all;
  }();
  const Vector all_indices = load_vector(kIndices.data()), magnitude = _mm512_set1_epi16(0x7FFF);
  const Vector limits = _mm512_set1_epi16(static_cast<short>(limit));
  Vector first = _mm512_setzero_si512();
  size_t i = 0, found = 0;
  for (; i + kVectorBytes <= n; i += kVectorBytes) {
    const Vector low = load_vector(values + 2 * i),
                 high = load_vector(values + 2 * i + kVectorBytes);
    const Mask mask = _mm512_kunpackd(_mm512_cmplt_epu16_mask(high & magnitude, limits),
                                      _mm512_cmplt_epu16_mask(low & magnitude, limits));
    // Merges into the source, since the zeroing form waits for its destination on Zen.
    const Vector selected = _mm512_mask_compress_epi8(all_indices, mask, all_indices);
    const auto put = [&](size_t at, __m256i some) {
      const Vector wide = _mm512_cvtepu8_epi16(some);
      store_vector(kept + at, _mm512_permutex2var_epi16(low, wide, high));
      store_vector(indices + at, _mm512_add_epi16(first, wide));
    };
    const size_t count = _mm_popcnt_u64(mask);
    put(found, half<0>(selected));
    if (count > 32) put(found + 32, half<1>(selected));
    found += count;
    first = _mm512_add_epi16(first, _mm512_set1_epi16(kVectorBytes));
  }
  return found + scalar::filter_small(values, n, limit, kept + found, indices + found, i);
}

}  // namespace hptio::avx512
HPTIO_END_TARGET

#elif defined(__aarch64__)
namespace hptio::neon {

size_t filter_small(const uint8_t* values, size_t n, uint16_t limit, uint16_t* kept,
                    uint16_t* indices) {
  const uint16x8_t bit_of_lane = {1, 2, 4, 8, 16, 32, 64, 128};
  size_t i = 0, found = 0;
  for (; i + 8 <= n; i += 8) {
    const uint8x16_t some = vld1q_u8(values + 2 * i);
    const uint16x8_t magnitudes = vreinterpretq_u16_u8(some) & vdupq_n_u16(0x7FFF);
    const unsigned mask = vaddvq_u16(vcltq_u16(magnitudes, vdupq_n_u16(limit)) & bit_of_lane);
    const uint8x16_t shuffle = vreinterpretq_u8_u16(vld1q_u16(kSelections[mask].shuffle));
    vst1q_u16(kept + found, vreinterpretq_u16_u8(vqtbl1q_u8(some, shuffle)));
    vst1q_u16(indices + found,
              vdupq_n_u16(static_cast<uint16_t>(i)) + vld1q_u16(kSelections[mask].indices));
    found += std::popcount(mask);
  }
  return found + scalar::filter_small(values, n, limit, kept + found, indices + found, i);
}

}  // namespace hptio::neon
#endif

size_t hptio::filter_small(const uint8_t* values, size_t n, uint16_t limit, uint16_t* kept,
                           uint16_t* indices) {
  return HPTIO_IN_ACTIVE_ISA(filter_small(values, n, limit, kept, indices));
}

size_t hptio::filter_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set,
                           uint8_t* kept) {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx2)) return avx2::filter_bytes(bytes, n, set, kept);
#endif
  return scalar::filter_bytes(bytes, n, set, kept);
}
