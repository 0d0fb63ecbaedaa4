// The plane kernels for AVX2: what the loops of planes.inc do to one vector.
#if defined(__x86_64__)
#include <algorithm>

#include "kernels/planes.h"
#include "kernels/vectors.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

// Wider values are split and joined by the next narrower instruction set.
constexpr size_t kWidestValue = 8;

// Loads values as one vector for each plane, in log2(width) rounds of separating even bytes from
// odd ones. Each 128-bit half works on 16 consecutive values, so that no round crosses halves.
template <size_t width>
[[gnu::always_inline]] inline void load_deinterleaved(const uint8_t* values, Vector (&v)[width]) {
  for (size_t k = 0; k < width; ++k) v[k] = load_halves(values + 16 * k, values + 16 * (k + width));
  prefetch_ahead<kVectorBytes * width>(values);
  const Vector even_then_odd = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  for (size_t round = 1; round < width; round *= 2) {
    Vector sorted[width];
    for (size_t k = 0; k < width; ++k) sorted[k] = _mm256_shuffle_epi8(v[k], even_then_odd);
    for (size_t k = 0; k < width / 2; ++k) {
      v[k] = _mm256_unpacklo_epi64(sorted[2 * k], sorted[2 * k + 1]);
      v[k + width / 2] = _mm256_unpackhi_epi64(sorted[2 * k], sorted[2 * k + 1]);
    }
  }
}

// Stores one vector of each plane as values.
template <size_t width>
[[gnu::always_inline]] inline void store_interleaved(uint8_t* values, Vector (&v)[width]) {
  for (size_t round = 1; round < width; round *= 2) {
    Vector mixed[width];
    for (size_t k = 0; k < width / 2; ++k) {
      mixed[2 * k] = _mm256_unpacklo_epi8(v[k], v[k + width / 2]);
      mixed[2 * k + 1] = _mm256_unpackhi_epi8(v[k], v[k + width / 2]);
    }
    for (size_t k = 0; k < width; ++k) v[k] = mixed[k];
  }
  prefetch_ahead<kVectorBytes * width>(values);
  for (size_t k = 0; k < width; k += 2) {
    store_vector(values + 16 * k, _mm256_permute2x128_si256(v[k], v[k + 1], 0x20));
    store_vector(values + 16 * (k + width), _mm256_permute2x128_si256(v[k], v[k + 1], 0x31));
  }
}

void exchange_top_bits(Vector& a, Vector& b) {
  const Vector difference = (a ^ b) & splat(0x80);
  a ^= difference;
  b ^= difference;
}

// Counts the low 16 bits. Masking would give a 16-bit POPCNT, which waits for its old register.
size_t ones_in_low_half(Mask mask) { return _mm_popcnt_u32(mask << 16); }

// Computes for each byte the sum of those before it in its 128-bit half. Four must fit a byte.
inline Vector sums_before(Vector bytes) {
  const Vector previous_four =
      _mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B);
  const Vector previous_eight = _mm256_setr_epi64x(-1, 0x0707070707070707, -1, 0x0707070707070707);
  Vector sums = sums_in_fours(bytes);
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, previous_four));
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, previous_eight));
  return _mm256_sub_epi8(sums, bytes);
}

size_t sift(const uint8_t* symbols, size_t groups, CommonSymbols common, uint8_t* digits,
            uint8_t* rare) {
  const Vector first = splat(common[0]), second = splat(common[1]), third = splat(common[2]);
  uint8_t* end = rare;
  for (; groups; --groups, digits += kVectorBytes) {
    Vector inverted{};
    for (int k = 0; k < 4; ++k, symbols += kVectorBytes) {
      const Vector v = load_vector(symbols), is_first = _mm256_cmpeq_epi8(v, first);
      const Vector high_zero = is_first | _mm256_cmpeq_epi8(v, second);
      const Vector low_zero = is_first | _mm256_cmpeq_epi8(v, third);
      inverted |= (high_zero & splat(2 << (2 * k))) | (low_zero & splat(1 << (2 * k)));
      end = compress_store(symbols, ~top_bits(high_zero | low_zero), end);
    }
    store_vector(digits, ~inverted);
  }
  return end - rare;
}

Vector nibble(Vector bytes, bool upper) {
  return (upper ? _mm256_srli_epi16(bytes, 4) : bytes) & splat(15);
}

// Restores the symbols of a sifted plane, and calls `use(index, vector)` for each vector of them.
// Returns the number of rare symbols.
template <class Use>
size_t for_unsifted(const uint8_t* digits, size_t groups, CommonSymbols common, const uint8_t* rare,
                    Use use) {
  // A nibble holds two digits: one table looks at the lower, one at the upper.
  uint8_t tables[2][16];
  for (size_t nibble = 0; nibble < 16; ++nibble) {
    tables[0][nibble] = common[nibble % 4 % 3];
    tables[1][nibble] = common[nibble / 4 % 3];
  }
  const Vector by_digit[] = {load_table(tables[0]), load_table(tables[1])};
  const uint8_t* next = rare;
  for (size_t i = 0; groups; --groups, digits += kVectorBytes) {
    const Vector packed = load_vector(digits), is_rare = packed & _mm256_srli_epi16(packed, 1);
    // No sum exceeds 15, so each of these counts for two vectors at once.
    const Vector before[] = {sums_before(is_rare & splat(0x11)),
                             sums_before(_mm256_srli_epi16(is_rare, 2) & splat(0x11))};
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k, i += kVectorBytes) {
      const Vector selected = _mm256_slli_epi16(is_rare, 7 - 2 * k);
      const uint32_t mask = top_bits(selected);
      const Vector taken = _mm256_shuffle_epi8(load_halves(next, next + ones_in_low_half(mask)),
                                               nibble(before[k % 2], k / 2));
      next += _mm_popcnt_u32(mask);
      use(i, _mm256_blendv_epi8(_mm256_shuffle_epi8(by_digit[k % 2], nibble(packed, k / 2)), taken,
                                selected));
    }
  }
  return next - rare;
}

void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out) {
  // One shuffle covers a row of 16 entries, and exponents fill only two or three rows.
  Vector tables[16], starts[16];
  size_t rows = 0;
  for (int start = 0; start < 256; start += 16) {
    tables[rows] = load_table(&map[start]);
    starts[rows] = splat(start);
    rows += !_mm256_testz_si256(tables[rows], tables[rows]);
  }
  for (size_t i = 0; i < n; i += 2 * kVectorBytes) {
    const Vector v[] = {load_vector(symbols + i), load_vector(symbols + i + kVectorBytes)};
    Vector mapped[2] = {};
    for (size_t row = 0; row < rows; ++row) {
      for (size_t k = 0; k < 2; ++k) {
        mapped[k] |=
            _mm256_shuffle_epi8(tables[row], _mm256_adds_epu8(v[k] ^ starts[row], splat(0x70)));
      }
    }
    for (size_t k = 0; k < 2; ++k) store_vector(out + i + k * kVectorBytes, mapped[k]);
  }
}

// Loads a mask of which only the first `bytes` may be read.
Mask load_short_mask(const uint8_t* from, size_t bytes) {
  Mask mask = 0;
  for (size_t i = 0; i < bytes; ++i) mask |= Mask{from[i]} << 8 * i;
  return mask;
}

// Counts the ones in the whole masks of a bitmap of `n` bits.
size_t count_whole_masks(const uint8_t* bitmap, size_t n) {
  size_t ones = 0;
#pragma GCC unroll 4
  for (size_t i = 0; i < n / 64; ++i) ones += _mm_popcnt_u64(load<uint64_t>(bitmap + 8 * i));
  if (n & 32) ones += _mm_popcnt_u32(load<uint32_t>(bitmap + n / 64 * 8));
  return ones;
}

// Returns the mask of the bytes of `a` that are at least those of `b`.
Mask at_least(Vector a, Vector b) { return top_bits(_mm256_cmpeq_epi8(_mm256_max_epu8(a, b), a)); }

// For each mask of eight bits, the shuffles that move the selected bytes, and the rest, to the
// front.
alignas(16) constexpr auto kPartitionShuffles = [] {
  std::array<std::array<uint64_t, 2>, 256> orders{};
  for (size_t mask = 0; mask < 256; ++mask)
    orders[mask] = {kCompressShuffles[mask], kCompressShuffles[255 - mask]};
  return orders;
}();

// Appends the selected bytes of the vector at `at` to the `moved` bytes in `right`, and adds their
// number to `moved`. If `keep_left`, the other bytes move back to close the gaps.
template <bool keep_left>
[[gnu::always_inline]] inline void partition_vector(uint8_t* at, Vector, size_t mask,
                                                    uint8_t* right, size_t& moved) {
  for (size_t k = 0; k < kVectorBytes; k += 8, mask >>= 8) {
    const __m128i both =
        _mm_shuffle_epi8(_mm_loadu_si64(at + k), load_128_bits(&kPartitionShuffles[mask & 255]));
    _mm_storeu_si64(right + moved, both);
    if (keep_left) _mm_storeh_pi(reinterpret_cast<__m64*>(at - moved + k), _mm_castsi128_ps(both));
    moved += _mm_popcnt_u64(mask & 255);
  }
}

// Turns a mask into a vector whose selected bytes are -1, and whose others are 0.
Vector mask_to_vector(uint32_t mask) {
  const Vector byte_of_lane =
      _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const Vector bit_of_lane = _mm256_set1_epi64x(0x8040201008040201);
  const Vector bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(mask)), byte_of_lane);
  return _mm256_cmpeq_epi8(bytes & bit_of_lane, bit_of_lane);
}

// Fills the selected bytes of a vector from `right`, and the others from `left` or with `constant`.
// Advances both pointers past what it took.
template <bool has_left>
[[gnu::always_inline]] inline Vector merge_vector(Mask mask, Vector constant, const uint8_t*& left,
                                                  const uint8_t*& right) {
  const Vector selected = mask_to_vector(mask), before = sums_before(_mm256_abs_epi8(selected));
  const size_t in_low = ones_in_low_half(mask), in_both = _mm_popcnt_u32(mask);
  const Vector rights = _mm256_shuffle_epi8(load_halves(right, right + in_low), before);
  right += in_both;
  Vector lefts = constant;
  if constexpr (has_left) {
    const Vector index = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
    lefts =
        _mm256_shuffle_epi8(load_halves(left, left + 16 - in_low), _mm256_sub_epi8(index, before));
    left += kVectorBytes - in_both;
  }
  return _mm256_blendv_epi8(lefts, rights, selected);
}

// Collects one bit of each byte of `a - b`.
Mask bit_of_difference(Vector a, Vector b, int bit) {
  return top_bits(_mm256_slli_epi16(_mm256_sub_epi8(a, b), 7 - bit));
}

// Builds a number in each byte from one mask for each of its bits, and looks it up in `table`.
template <int bits>
[[gnu::always_inline]] inline Vector unpack_vector(Vector table, auto mask_of_bit) {
  Vector numbers{};
  for (int bit = bits - 1; bit >= 0; --bit)
    numbers = _mm256_sub_epi8(_mm256_add_epi8(numbers, numbers), mask_to_vector(mask_of_bit(bit)));
  return _mm256_shuffle_epi8(table, numbers);
}

}  // namespace

#include "kernels/planes.inc"

}  // namespace hptio::avx2
HPTIO_END_TARGET
#endif
