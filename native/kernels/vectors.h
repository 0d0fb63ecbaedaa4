// Vector types and basic operations for each instruction set. What they all have has the same name
// in each namespace, so that a loop in an .inc file can be compiled once for each.
#pragma once

#include <array>

#include "kernels/bytes.h"
#include "kernels/isa.h"

namespace hptio {

// The portable kernels, which use no vectors.
namespace scalar {}

// For each mask of eight bits, the byte shuffle that moves the selected bytes to the front.
inline constexpr auto kCompressShuffles = [] {
  std::array<uint64_t, 256> orders{};
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (int i = 7; i >= 0; --i) {
      if ((mask >> i) & 1) orders[mask] = orders[mask] << 8 | i;
    }
  }
  return orders;
}();

// Prefetches `bytes` some way after `at`. The processor's own prefetching stops at each page's end.
template <size_t bytes>
[[gnu::always_inline]] inline void prefetch_ahead(const uint8_t* at) {
  for (size_t i = 0; i < bytes; i += 64) __builtin_prefetch(at + 2048 + i);
}

}  // namespace hptio

#if defined(__x86_64__)
#include <immintrin.h>

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {

namespace narrower = scalar;  // Whose kernels take the input that does not fill a vector.

using Vector = __m256i;
using Mask = uint32_t;  // A bit for each byte of a vector.
constexpr size_t kVectorBytes = sizeof(Vector);

inline __m128i load_128_bits(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline Vector load_vector(const void* from) {
  return _mm256_loadu_si256(static_cast<const Vector*>(from));
}
inline void store_vector(void* to, Vector value) {
  _mm256_storeu_si256(static_cast<Vector*>(to), value);
}
inline Vector load_halves(const void* low, const void* high) {
  return _mm256_set_m128i(load_128_bits(high), load_128_bits(low));
}
// Loads a table of 16 bytes into both 128-bit halves, where shuffles look it up.
inline Vector load_table(const void* from) {
  return _mm256_broadcastsi128_si256(load_128_bits(from));
}
// These two fill a vector with copies of a 16-bit value, or of a byte.
inline Vector splat16(int value) { return _mm256_set1_epi16(static_cast<short>(value)); }
inline Vector splat(int byte) { return _mm256_set1_epi8(static_cast<char>(byte)); }

// Computes running sums within each four bytes. The sums must fit a byte.
inline Vector sums_in_fours(Vector bytes) {
  Vector ones = splat(1);
  // Hides the constant, or the compiler would multiply by shifts, which compete with shuffles.
  asm("" : "+x"(ones));
  return _mm256_mullo_epi32(bytes, ones);
}

// Collects the top bit of each byte.
inline Mask top_bits(Vector bytes) { return static_cast<Mask>(_mm256_movemask_epi8(bytes)); }

// Appends those of 32 symbols that the mask selects, and returns the new end.
inline uint8_t* compress_store(const uint8_t* symbols, uint32_t mask, uint8_t* end) {
  for (size_t k = 0; k < 4; ++k, mask >>= 8) {
    const __m128i order = _mm_loadu_si64(&kCompressShuffles[mask & 255]);
    _mm_storeu_si64(end, _mm_shuffle_epi8(_mm_loadu_si64(symbols + 8 * k), order));
    end += _mm_popcnt_u32(mask & 255);
  }
  return end;
}

// A set of byte values, as 256 bits. The low nibble and the top bit of a value choose a byte of the
// set, and its other three bits choose a bit of that.
class ByteSet {
 public:
  template <class Members>
  explicit ByteSet(const Members& members) {
    uint8_t rows[2][16] = {};
    for (int s = 0; s < 256; ++s) {
      if (members[s]) rows[s >> 7][s & 15] |= static_cast<uint8_t>(1 << ((s >> 4) & 7));
    }
    below_128_ = load_table(rows[0]);
    from_128_ = load_table(rows[1]);
  }

  // Returns the mask of the bytes that are not in the set.
  uint32_t lacks(Vector v) const {
    const Vector single_bits = _mm256_set1_epi64x(0x8040201008040201);
    const Vector byte =
        _mm256_shuffle_epi8(below_128_, v) | _mm256_shuffle_epi8(from_128_, v ^ splat(0x80));
    const Vector bit = _mm256_shuffle_epi8(single_bits, _mm256_srli_epi16(v, 4) & splat(7));
    return top_bits(_mm256_cmpeq_epi8(byte & bit, Vector{}));
  }

 private:
  Vector below_128_, from_128_;
};

}  // namespace hptio::avx2
HPTIO_END_TARGET

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {

namespace narrower = avx2;

using Vector = __m512i;
using Mask = __mmask64;
constexpr size_t kVectorBytes = sizeof(Vector);

inline Vector load_vector(const void* from) { return _mm512_loadu_si512(from); }
inline void store_vector(void* to, Vector value) { _mm512_storeu_si512(to, value); }
inline Vector splat(int byte) { return _mm512_set1_epi8(static_cast<char>(byte)); }

// These load 32 bytes into both halves, and extract one half. The masks do nothing, but GCC 12
// warns about its own header without them.
inline Vector load_twice(const void* from) {
  return _mm512_maskz_broadcast_i64x4(255, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
template <int which>
__m256i half(Vector value) {
  return _mm512_maskz_extracti64x4_epi64(255, value, which);
}

}  // namespace hptio::avx512
HPTIO_END_TARGET

#elif defined(__aarch64__)
#include <arm_neon.h>

namespace hptio::neon {

namespace narrower = scalar;

using Vector = uint8x16_t;
using Mask = uint16_t;
constexpr size_t kVectorBytes = sizeof(Vector);

inline Vector load_vector(const uint8_t* from) { return vld1q_u8(from); }
inline void store_vector(uint8_t* to, Vector value) { vst1q_u8(to, value); }
inline Vector load_table(const uint8_t* from) { return vld1q_u8(from); }
inline Vector splat(int byte) { return vdupq_n_u8(static_cast<uint8_t>(byte)); }

}  // namespace hptio::neon
#endif
