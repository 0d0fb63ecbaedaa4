// What the two files of AVX2 kernels for planes share.
#pragma once

#include "kernels/planes.h"
#include "kernels/vectors_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {

constexpr size_t kStep = sizeof(Vector);

inline uint32_t top_bits(Vector bytes) {
  return static_cast<uint32_t>(_mm256_movemask_epi8(bytes));
}

// Masking instead would give a 16-bit POPCNT, which waits for the old value of its register.
inline size_t ones_in_low_half(uint32_t marks) { return _mm_popcnt_u32(marks << 16); }

// For each byte, the sum of those before it in its 128-bit lane. Four of them must fit a byte.
inline Vector sums_before(Vector bytes) {
  const Vector previous_four =
      _mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B);
  const Vector previous_eight = _mm256_setr_epi64x(-1, 0x0707070707070707, -1, 0x0707070707070707);
  Vector sums = sums_in_fours(bytes);
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, previous_four));
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, previous_eight));
  return _mm256_sub_epi8(sums, bytes);
}

// Appends those of 32 symbols that are marked, and returns the new end.
inline uint8_t* append_marked(const uint8_t* symbols, uint32_t marks, uint8_t* end) {
  for (size_t k = 0; k < 4; ++k, marks >>= 8) {
    const __m128i order = _mm_loadu_si64(&kMarkedFirst[marks & 255]);
    _mm_storeu_si64(end, _mm_shuffle_epi8(_mm_loadu_si64(symbols + 8 * k), order));
    end += _mm_popcnt_u32(marks & 255);
  }
  return end;
}

// A set of 256 bits: the low nibble and the top bit choose a byte, the other three a bit of it.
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

  // Marks the bytes that are not members.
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

}  // namespace hptio::avx2
HPTIO_END_AVX2
