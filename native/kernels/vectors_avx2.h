// What the AVX2 kernels share.
#pragma once

#include <immintrin.h>

#include "kernels/isa.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {

using Vector = __m256i;

inline __m128i load16(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
inline Vector load32(const void* from) {
  return _mm256_loadu_si256(static_cast<const Vector*>(from));
}
inline void store32(void* to, Vector value) {
  _mm256_storeu_si256(static_cast<Vector*>(to), value);
}
inline Vector load_halves(const void* low, const void* high) {
  return _mm256_set_m128i(load16(high), load16(low));
}
inline Vector load_table(const void* from) { return _mm256_broadcastsi128_si256(load16(from)); }
inline Vector words(int value) { return _mm256_set1_epi16(static_cast<short>(value)); }
inline Vector splat(int byte) { return _mm256_set1_epi8(static_cast<char>(byte)); }

// For each byte, the sum of it and those before it in its 32 bits, which must fit a byte.
inline Vector sums_in_fours(Vector bytes) {
  Vector ones = splat(1);
  // Hidden, or the compiler would multiply by shifts, which compete with shuffles for their units.
  asm("" : "+x"(ones));
  return _mm256_mullo_epi32(bytes, ones);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
