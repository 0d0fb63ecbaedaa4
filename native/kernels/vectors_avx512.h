// What the AVX-512 kernels share.
#pragma once

#include <immintrin.h>

#include "kernels/bytes.h"
#include "kernels/isa.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {

using Vector = __m512i;
using Marks = __mmask64;  // A bit for each byte of a vector.

constexpr size_t kStep = sizeof(Vector);

inline Vector load64(const void* from) { return _mm512_loadu_si512(from); }
inline void store64(void* to, Vector value) { _mm512_storeu_si512(to, value); }
inline Vector splat(int byte) { return _mm512_set1_epi8(static_cast<char>(byte)); }

// The masks of these two do nothing: GCC 12 warns of its own header at the forms without one.
inline Vector load_twice(const void* from) {
  return _mm512_maskz_broadcast_i64x4(255, _mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
template <int which>
__m256i half(Vector value) {
  return _mm512_maskz_extracti64x4_epi64(255, value, which);
}

}  // namespace hptio::avx512
HPTIO_END_AVX512
