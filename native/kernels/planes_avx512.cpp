// The plane kernels for AVX-512. Each operation does what its namesake in planes_avx2.cpp does.
#if defined(__x86_64__)
#include <algorithm>

#include "kernels/planes.h"
#include "kernels/vectors.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

constexpr size_t kWidestValue = 4;

// Two orders for the 128 bytes of a pair of vectors, each the inverse of the other.
using Order = std::array<uint8_t, 2 * kVectorBytes>;
constexpr Order order_of(int rotation) {
  Order order{};
  for (int i = 0; i < 128; ++i) order[i] = (i << rotation | i >> (7 - rotation)) & 127;
  return order;
}
constexpr Order kEvenThenOdd = order_of(1), kInterleaved = order_of(6);

Vector reordered(Vector a, Vector b, const Order& order, size_t which) {
  return _mm512_permutex2var_epi8(a, load_vector(&order[which * kVectorBytes]), b);
}

template <size_t width>
[[gnu::always_inline]] inline void load_deinterleaved(const uint8_t* values, Vector (&v)[width]) {
  for (size_t k = 0; k < width; ++k) v[k] = load_vector(values + k * kVectorBytes);
  prefetch_ahead<kVectorBytes * width>(values);
  for (size_t round = 1; round < width; round *= 2) {
    Vector sorted[width];
    for (size_t k = 0; k < width; ++k) {
      const size_t pair = 2 * k % width;
      sorted[k] = reordered(v[pair], v[pair + 1], kEvenThenOdd, 2 * k / width);
    }
    for (size_t k = 0; k < width; ++k) v[k] = sorted[k];
  }
}

template <size_t width>
[[gnu::always_inline]] inline void store_interleaved(uint8_t* values, Vector (&v)[width]) {
  for (size_t round = 1; round < width; round *= 2) {
    Vector mixed[width];
    for (size_t k = 0; k < width; ++k)
      mixed[k] = reordered(v[k / 2], v[(k + width) / 2], kInterleaved, k % 2);
    for (size_t k = 0; k < width; ++k) v[k] = mixed[k];
  }
  prefetch_ahead<kVectorBytes * width>(values);
  for (size_t k = 0; k < width; ++k) store_vector(values + k * kVectorBytes, v[k]);
}

void exchange_top_bits(Vector& a, Vector& b) {
  const Vector difference = (a ^ b) & splat(0x80);
  a ^= difference;
  b ^= difference;
}

// Appends the symbols that the mask selects, and returns the new end. Zen 4 is very slow to
// compress straight to memory, and with a zeroing mask it waits for the old value of the register.
inline uint8_t* compress_store(Vector symbols, Mask mask, uint8_t* end) {
  store_vector(end, _mm512_mask_compress_epi8(symbols, mask, symbols));
  return end + _mm_popcnt_u64(mask);
}

// Fills the selected bytes of `symbols` from `next`, and advances `next` past what it took.
inline Vector expand_load(Vector symbols, Mask mask, const uint8_t*& next) {
  const Vector source = load_vector(next);
  next += _mm_popcnt_u64(mask);
  return _mm512_mask_expand_epi8(symbols, mask, source);
}

size_t sift(const uint8_t* symbols, size_t groups, CommonSymbols common, uint8_t* digits,
            uint8_t* rare) {
  const Vector wanted[] = {splat(common[0]), splat(common[1]), splat(common[2])};
  uint8_t* end = rare;
  for (; groups; --groups, digits += kDigitGroup / 4) {
    Vector packed{};
    for (int k = 0; k < 2; ++k, symbols += kVectorBytes) {
      const Vector v = load_vector(symbols), other = splat(3 << 4 * k);
      Vector found = other;
      for (int digit = 0; digit < 3; ++digit) {
        found = _mm512_mask_mov_epi8(found, _mm512_cmpeq_epi8_mask(v, wanted[digit]),
                                     splat(digit << 4 * k));
      }
      packed |= found;
      end = compress_store(v, _mm512_cmpeq_epi8_mask(found, other), end);
    }
    _mm256_storeu_epi8(digits, half<0>(packed) | half<1>(packed) << 2);
  }
  return end - rare;
}

template <class Use>
size_t for_unsifted(const uint8_t* digits, size_t groups, CommonSymbols common, const uint8_t* rare,
                    Use use) {
  const Vector by_digit = _mm512_set1_epi32(common[0] | common[1] << 8 | common[2] << 16);
  const Vector shifts = _mm512_setr_epi64(0, 0, 0, 0, 2, 2, 2, 2);
  const uint8_t* next = rare;
  for (size_t i = 0; groups; --groups, digits += kDigitGroup / 4) {
    const Vector packed = load_twice(digits) >> shifts;
    for (int k = 0; k < 2; ++k, i += kVectorBytes) {
      const Vector found = packed >> 4 * k & splat(3);
      use(i, expand_load(_mm512_shuffle_epi8(by_digit, found),
                         _mm512_cmpeq_epi8_mask(found, splat(3)), next));
    }
  }
  return next - rare;
}

// A ByteMap in registers.
class ByteTable {
 public:
  explicit ByteTable(const ByteMap& map) {
    for (size_t k = 0; k < 4; ++k) quarters_[k] = load_vector(&map[k * kVectorBytes]);
  }

  Vector operator[](Vector bytes) const {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes),
                                  _mm512_permutex2var_epi8(quarters_[0], bytes, quarters_[1]),
                                  _mm512_permutex2var_epi8(quarters_[2], bytes, quarters_[3]));
  }

 private:
  Vector quarters_[4];
};

void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out) {
  const ByteTable table(map);
  for (size_t i = 0; i < n; i += kVectorBytes)
    store_vector(out + i, table[load_vector(symbols + i)]);
}

class ByteSet {
 public:
  explicit ByteSet(const Histogram& counts) : is_absent_(absent_bytes(counts)) {}
  Mask lacks(Vector v) const { return _mm512_movepi8_mask(is_absent_[v]); }

 private:
  ByteTable is_absent_;
};

Mask load_short_mask(const uint8_t* from, size_t bytes) {
  return _mm_cvtsi128_si64(_mm_maskz_loadu_epi8(static_cast<__mmask16>((1u << bytes) - 1), from));
}

size_t count_whole_masks(const uint8_t* bitmap, size_t n) {
  size_t ones = 0;
  // The compiler counts eight masks at a time.
  for (size_t i = 0; i < n / 64; ++i) ones += __builtin_popcountll(load<uint64_t>(bitmap + 8 * i));
  return ones;
}

Mask at_least(Vector a, Vector b) { return _mm512_cmpge_epu8_mask(a, b); }

template <bool keep_left>
[[gnu::always_inline]] inline void partition_vector(uint8_t* at, Vector v, Mask mask,
                                                    uint8_t* right, size_t& moved) {
  compress_store(v, mask, right + moved);
  if (keep_left) compress_store(v, ~mask, at - moved);
  moved += _mm_popcnt_u64(mask);
}

template <bool has_left>
[[gnu::always_inline]] inline Vector merge_vector(Mask mask, Vector constant, const uint8_t*& left,
                                                  const uint8_t*& right) {
  return expand_load(has_left ? expand_load(constant, ~mask, left) : constant, mask, right);
}

Mask bit_of_difference(Vector a, Vector b, int bit) {
  return _mm512_test_epi8_mask(_mm512_sub_epi8(a, b), splat(1 << bit));
}

Vector load_table(const uint8_t* from) { return _mm512_maskz_loadu_epi8(0xFFFF, from); }

template <int bits>
[[gnu::always_inline]] inline Vector unpack_vector(Vector table, auto mask_of_bit) {
  Vector numbers{};
  for (int bit = 0; bit < bits; ++bit)
    numbers = _mm512_mask_add_epi8(numbers, mask_of_bit(bit), numbers, splat(1 << bit));
  return _mm512_permutex2var_epi8(table, numbers, table);
}

}  // namespace

#include "kernels/planes.inc"

}  // namespace hptio::avx512
HPTIO_END_TARGET
#endif
