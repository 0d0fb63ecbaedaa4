#if defined(__x86_64__)
#include <algorithm>

#include "kernels/planes.h"
#include "kernels/vectors_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

constexpr size_t kStep = sizeof(Vector);

Vector load_table(const void* from) { return _mm256_broadcastsi128_si256(load16(from)); }
uint32_t top_bits(Vector bytes) { return static_cast<uint32_t>(_mm256_movemask_epi8(bytes)); }

// Masking instead would give a 16-bit POPCNT, which waits for the old value of its register.
size_t ones_in_low_half(uint32_t marks) { return _mm_popcnt_u32(marks << 16); }

// Ones for those of the next 32 positions that exist.
uint32_t live_lanes(size_t remaining) { return remaining >= kStep ? ~0u : (1u << remaining) - 1; }

// The last, partial word of a bitmap of n bits.
uint32_t last_word(const uint8_t* bitmap, size_t n) {
  uint32_t word = 0;
  for (size_t i = n / kStep * 4; i < bitmap_bytes(n); ++i)
    word |= uint32_t{bitmap[i]} << (i % 4 * 8);
  return word & live_lanes(n % kStep);
}

// The processor's own prefetching stops at the end of each small page.
template <size_t width>
void prefetch(const uint8_t* values) {
  for (size_t at = 0; at < kStep * width; at += 64) __builtin_prefetch(values + 2048 + at);
}

// Splitting is log2(width) rounds of separating even bytes from odd ones; joining undoes them. Each
// 128-bit lane works on 16 consecutive values, so that no round crosses lanes.
template <size_t width>
void separate(Vector (&v)[width]) {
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

template <size_t width>
void interleave(Vector (&v)[width]) {
  for (size_t round = 1; round < width; round *= 2) {
    Vector mixed[width];
    for (size_t k = 0; k < width / 2; ++k) {
      mixed[2 * k] = _mm256_unpacklo_epi8(v[k], v[k + width / 2]);
      mixed[2 * k + 1] = _mm256_unpackhi_epi8(v[k], v[k + width / 2]);
    }
    for (size_t k = 0; k < width; ++k) v[k] = mixed[k];
  }
}

void exchange_top_bits(Vector& a, Vector& b) {
  const Vector difference = (a ^ b) & splat(0x80);
  a ^= difference;
  b ^= difference;
}

template <size_t width>
void split_as(const uint8_t* values, size_t n, bool move_sign, uint8_t* const* planes) {
  uint8_t* to[width];
  std::copy_n(planes, width, to);
  for (; n >= kStep; n -= kStep, values += kStep * width) {
    Vector v[width];
    for (size_t k = 0; k < width; ++k)
      v[k] = load_halves(values + 16 * k, values + 16 * (k + width));
    prefetch<width>(values);
    separate(v);
    if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
    for (size_t k = 0; k < width; to[k++] += kStep) store32(to[k], v[k]);
  }
  scalar::kPlaneKernels.split(values, n, {width, move_sign}, to);
}

// Joins 32 values from one vector of each plane.
template <size_t width>
[[gnu::always_inline]] inline void store_joined(Vector (&v)[width], bool move_sign,
                                                uint8_t* values) {
  if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
  interleave(v);
  prefetch<width>(values);
  for (size_t k = 0; k < width; k += 2) {
    store32(values + 16 * k, _mm256_permute2x128_si256(v[k], v[k + 1], 0x20));
    store32(values + 16 * (k + width), _mm256_permute2x128_si256(v[k], v[k + 1], 0x31));
  }
}

template <size_t width>
void join_as(const uint8_t* const* planes, size_t n, bool move_sign, uint8_t* values) {
  const uint8_t* from[width];
  std::copy_n(planes, width, from);
  size_t i = 0;
  for (; i + kStep <= n; i += kStep) {
    Vector v[width];
    for (size_t k = 0; k < width; ++k) v[k] = load32(from[k] + i);
    store_joined(v, move_sign, values + i * width);
  }
  const uint8_t* rest[width];
  for (size_t k = 0; k < width; ++k) rest[k] = from[k] + i;
  scalar::kPlaneKernels.join(rest, n - i, {width, move_sign}, values + i * width);
}

void split(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes) {
  if (layout.width == 2) return split_as<2>(values, n, layout.move_sign, planes);
  if (layout.width == 4) return split_as<4>(values, n, layout.move_sign, planes);
  if (layout.width == 8) return split_as<8>(values, n, layout.move_sign, planes);
  std::memcpy(planes[0], values, n);
}

void join(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values) {
  if (layout.width == 2) return join_as<2>(planes, n, layout.move_sign, values);
  if (layout.width == 4) return join_as<4>(planes, n, layout.move_sign, values);
  if (layout.width == 8) return join_as<8>(planes, n, layout.move_sign, values);
  std::memcpy(values, planes[0], n);
}

// -1 in byte i where bit i is set, else 0.
Vector spread(uint32_t word) {
  const Vector byte_of_lane =
      _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const Vector bit_of_lane = _mm256_set1_epi64x(0x8040201008040201);
  const Vector bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(word)), byte_of_lane);
  return _mm256_cmpeq_epi8(bytes & bit_of_lane, bit_of_lane);
}

// For each byte, the sum of those before it in its 128-bit lane. Four of them must fit a byte.
Vector sums_before(Vector bytes) {
  const Vector previous_four =
      _mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B);
  const Vector previous_eight = _mm256_setr_epi64x(-1, 0x0707070707070707, -1, 0x0707070707070707);
  Vector sums = _mm256_mullo_epi32(bytes, splat(1));
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, previous_four));
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, previous_eight));
  return _mm256_sub_epi8(sums, bytes);
}

// Appends those of 32 symbols that are marked, and returns the new end.
uint8_t* append_marked(const uint8_t* symbols, uint32_t marks, uint8_t* end) {
  for (size_t k = 0; k < 4; ++k, marks >>= 8) {
    const __m128i order = _mm_loadu_si64(&kMarkedFirst[marks & 255]);
    _mm_storeu_si64(end, _mm_shuffle_epi8(_mm_loadu_si64(symbols + 8 * k), order));
    end += _mm_popcnt_u32(marks & 255);
  }
  return end;
}

size_t sift(const uint8_t* symbols, size_t groups, Commonest commonest, uint8_t* digits,
            uint8_t* others) {
  const Vector first = splat(commonest[0]), second = splat(commonest[1]),
               third = splat(commonest[2]);
  uint8_t* end = others;
  for (; groups; --groups, digits += kStep) {
    Vector inverted{};
    for (int k = 0; k < 4; ++k, symbols += kStep) {
      const Vector v = load32(symbols), is_first = _mm256_cmpeq_epi8(v, first);
      const Vector high_zero = is_first | _mm256_cmpeq_epi8(v, second);
      const Vector low_zero = is_first | _mm256_cmpeq_epi8(v, third);
      inverted |= (high_zero & splat(2 << (2 * k))) | (low_zero & splat(1 << (2 * k)));
      end = append_marked(symbols, ~top_bits(high_zero | low_zero), end);
    }
    store32(digits, ~inverted);
  }
  return end - others;
}

Vector nibble(Vector bytes, bool upper) {
  return (upper ? _mm256_srli_epi16(bytes, 4) : bytes) & splat(15);
}

// Hands each 32 symbols to `use`, with their place.
template <class Use>
size_t for_unsifted(const uint8_t* digits, size_t groups, Commonest commonest,
                    const uint8_t* others, Use use) {
  // A nibble holds two digits: one table looks at the lower, one at the upper.
  uint8_t tables[2][16];
  for (size_t nibble = 0; nibble < 16; ++nibble) {
    tables[0][nibble] = commonest[nibble % 4 % 3];
    tables[1][nibble] = commonest[nibble / 4 % 3];
  }
  const Vector by_digit[] = {load_table(tables[0]), load_table(tables[1])};
  const uint8_t* next = others;
  for (size_t i = 0; groups; --groups, digits += kStep) {
    const Vector packed = load32(digits), is_other = packed & _mm256_srli_epi16(packed, 1);
    // No sum exceeds 15, so each of these counts for two vectors at once.
    const Vector before[] = {sums_before(is_other & splat(0x11)),
                             sums_before(_mm256_srli_epi16(is_other, 2) & splat(0x11))};
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k, i += kStep) {
      const Vector marked = _mm256_slli_epi16(is_other, 7 - 2 * k);
      const uint32_t marks = top_bits(marked);
      const Vector rare = _mm256_shuffle_epi8(load_halves(next, next + ones_in_low_half(marks)),
                                              nibble(before[k % 2], k / 2));
      next += _mm_popcnt_u32(marks);
      use(i, _mm256_blendv_epi8(_mm256_shuffle_epi8(by_digit[k % 2], nibble(packed, k / 2)), rare,
                                marked));
    }
  }
  return next - others;
}

size_t unsift(const uint8_t* digits, size_t groups, Commonest commonest, const uint8_t* others,
              uint8_t* out) {
  return for_unsifted(digits, groups, commonest, others,
                      [out](size_t i, Vector v) { store32(out + i, v); });
}

template <size_t width>
size_t unsift_floats_as(const uint8_t* digits, size_t groups, Commonest commonest,
                        const uint8_t* const* planes, uint8_t* values) {
  std::array<const uint8_t*, width> from;
  std::copy_n(planes, width, from.begin());
  return for_unsifted(digits, groups, commonest, from.back(), [from, values](size_t i, Vector top) {
    Vector v[width];
    for (size_t k = 0; k + 1 < width; ++k) {
      __builtin_prefetch(from[k] + i + 1024);
      v[k] = load32(from[k] + i);
    }
    v[width - 1] = top;
    store_joined(v, true, values + i * width);
  });
}

size_t unsift_floats(const uint8_t* digits, size_t groups, Commonest commonest,
                     const uint8_t* const* planes, size_t width, uint8_t* values) {
  return (width == 2 ? unsift_floats_as<2> : unsift_floats_as<4>)(digits, groups, commonest, planes,
                                                                  values);
}

void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts) {
  // A set of 256 bits: the low nibble and the top bit choose a byte, the other three a bit of it.
  uint8_t seen[2][16] = {};
  for (int s = 0; s < 256; ++s) {
    if (counts[s]) seen[s >> 7][s & 15] |= static_cast<uint8_t>(1 << ((s >> 4) & 7));
  }
  const Vector below_128 = load_table(seen[0]), from_128 = load_table(seen[1]);
  const Vector single_bits = _mm256_set1_epi64x(0x8040201008040201);
  for (size_t i = 0; i < n; i += kStep) {
    const Vector v = load32(symbols + i);
    const Vector byte =
        _mm256_shuffle_epi8(below_128, v) | _mm256_shuffle_epi8(from_128, v ^ splat(0x80));
    const Vector bit = _mm256_shuffle_epi8(single_bits, _mm256_srli_epi16(v, 4) & splat(7));
    uint32_t unseen = top_bits(_mm256_cmpeq_epi8(byte & bit, Vector{}));
    if (unseen == 0) continue;
    for (unseen &= live_lanes(n - i); unseen; unseen &= unseen - 1) {
      ++counts[symbols[i + _tzcnt_u32(unseen)]];
    }
  }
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
  for (size_t i = 0; i < n; i += 2 * kStep) {
    const Vector v[] = {load32(symbols + i), load32(symbols + i + kStep)};
    Vector mapped[2] = {};
    for (size_t row = 0; row < rows; ++row) {
      for (size_t k = 0; k < 2; ++k) {
        mapped[k] |=
            _mm256_shuffle_epi8(tables[row], _mm256_adds_epu8(v[k] ^ starts[row], splat(0x70)));
      }
    }
    for (size_t k = 0; k < 2; ++k) store32(out + i + k * kStep, mapped[k]);
  }
}

size_t partition(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                 uint8_t* bitmap) {
  const Vector pivots = splat(pivot);
  uint8_t *left_end = ranks, *right_end = right;
  for (size_t i = 0; i < n; i += kStep) {
    const Vector v = load32(ranks + i);
    const uint32_t marks =
        top_bits(_mm256_cmpeq_epi8(_mm256_max_epu8(v, pivots), v)) & live_lanes(n - i);
    store(bitmap + i / 8, marks);
    right_end = append_marked(ranks + i, marks, right_end);
    if (keep_left) left_end = append_marked(ranks + i, ~marks, left_end);
  }
  return right_end - right;
}

size_t count_ones(const uint8_t* bitmap, size_t n) {
  size_t ones = _mm_popcnt_u32(last_word(bitmap, n));
#pragma GCC unroll 4
  for (size_t i = 0; i < n / 64; ++i) ones += _mm_popcnt_u64(load<uint64_t>(bitmap + 8 * i));
  if (n & 32) ones += _mm_popcnt_u32(load<uint32_t>(bitmap + n / 64 * 8));
  return ones;
}

template <bool has_left>
void merge_as(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
              const uint8_t* right, uint8_t* out) {
  const Vector constant = splat(left_symbol);
  const Vector place = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15));
  const auto merge32 = [&](size_t i, uint32_t marks) {
    const Vector marked = spread(marks), before = sums_before(_mm256_abs_epi8(marked));
    const size_t in_low = ones_in_low_half(marks), in_both = _mm_popcnt_u32(marks);
    const Vector rights = _mm256_shuffle_epi8(load_halves(right, right + in_low), before);
    right += in_both;
    Vector lefts = constant;
    if constexpr (has_left) {
      lefts = _mm256_shuffle_epi8(load_halves(left, left + 16 - in_low),
                                  _mm256_sub_epi8(place, before));
      left += kStep - in_both;
    }
    store32(out + i, _mm256_blendv_epi8(lefts, rights, marked));
  };
  const size_t whole = n - n % kStep;
#pragma GCC unroll 2
  for (size_t i = 0; i < whole; i += kStep) merge32(i, load<uint32_t>(bitmap + i / 8));
  merge32(whole, last_word(bitmap, n));
}

void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out) {
  (left ? merge_as<true> : merge_as<false>)(bitmap, n, left, left_symbol, right, out);
}

void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps) {
  const Vector firsts = splat(first);
  for (int bit = 0; bit < bits; ++bit, bitmaps += bitmap_bytes(n)) {
    for (size_t i = 0; i < n; i += kStep) {
      const Vector digits = _mm256_sub_epi8(load32(ranks + i), firsts);
      store(bitmaps + i / 8, top_bits(_mm256_slli_epi16(digits, 7 - bit)) & live_lanes(n - i));
    }
  }
}

template <int bits>
void unpack_as(const uint8_t* bitmaps, size_t n, const uint8_t* table, uint8_t* out) {
  const Vector symbols = load_table(table);
  const auto unpack32 = [&](size_t i, bool partial) {
    Vector digits{};
    for (int bit = bits - 1; bit >= 0; --bit) {
      const uint8_t* bitmap = bitmaps + bit * bitmap_bytes(n);
      const uint32_t word = partial ? last_word(bitmap, n) : load<uint32_t>(bitmap + i / 8);
      digits = _mm256_sub_epi8(_mm256_add_epi8(digits, digits), spread(word));
    }
    store32(out + i, _mm256_shuffle_epi8(symbols, digits));
  };
  const size_t whole = n - n % kStep;
#pragma GCC unroll 2
  for (size_t i = 0; i < whole; i += kStep) unpack32(i, false);
  unpack32(whole, true);
}

void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out) {
  constexpr std::array kByBits = {unpack_as<0>, unpack_as<1>, unpack_as<2>, unpack_as<3>,
                                  unpack_as<4>};
  kByBits[bits](bitmaps, n, table, out);
}

}  // namespace

const PlaneKernels kPlaneKernels = {split,        join,      sift,      unsift,
                                    count_unseen, translate, partition, count_ones,
                                    merge,        pack,      unpack,    unsift_floats};

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
