// What the two files of AVX-512 kernels for planes share.
#pragma once

#include "kernels/planes.h"
#include "kernels/vectors_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {

// Appends the marked symbols, and returns the new end. Zen 4 is very slow to compress straight to
// memory, and with a zeroing mask it waits for the old value of the register.
inline uint8_t* append_marked(Vector symbols, Marks marks, uint8_t* end) {
  store64(end, _mm512_mask_compress_epi8(symbols, marks, symbols));
  return end + _mm_popcnt_u64(marks);
}

// Fills the marked places of `symbols` from `next` on, and moves `next` past what it took.
inline Vector take_marked(Vector symbols, Marks marks, const uint8_t*& next) {
  const Vector source = load64(next);
  next += _mm_popcnt_u64(marks);
  return _mm512_mask_expand_epi8(symbols, marks, source);
}

// The members of PlaneKernels that serve trees.
void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts);
void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out);
size_t partition(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                 uint8_t* bitmap);
size_t count_ones(const uint8_t* bitmap, size_t n);
void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out);
void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps);
void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out);

}  // namespace hptio::avx512
HPTIO_END_AVX512
