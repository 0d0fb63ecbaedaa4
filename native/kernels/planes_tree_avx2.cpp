// Between symbols and the bitmaps of their tree.
#if defined(__x86_64__)
#include "kernels/planes_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

// Ones for those of the next 32 positions that exist.
uint32_t live_lanes(size_t remaining) { return remaining >= kStep ? ~0u : (1u << remaining) - 1; }

// The last, partial word of a bitmap of n bits.
uint32_t last_word(const uint8_t* bitmap, size_t n) {
  uint32_t word = 0;
  for (size_t i = n / kStep * 4; i < bitmap_bytes(n); ++i)
    word |= uint32_t{bitmap[i]} << (i % 4 * 8);
  return word & live_lanes(n % kStep);
}

// -1 in byte i where bit i is set, else 0.
Vector spread(uint32_t word) {
  const Vector byte_of_lane =
      _mm256_setr_epi64x(0, 0x0101010101010101, 0x0202020202020202, 0x0303030303030303);
  const Vector bit_of_lane = _mm256_set1_epi64x(0x8040201008040201);
  const Vector bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(word)), byte_of_lane);
  return _mm256_cmpeq_epi8(bytes & bit_of_lane, bit_of_lane);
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

// For eight marks, the byte shuffles that bring the marked bytes and the others to the front.
alignas(16) constexpr auto kApart = [] {
  std::array<std::array<uint64_t, 2>, 256> orders{};
  for (size_t marks = 0; marks < 256; ++marks)
    orders[marks] = {kMarkedFirst[marks], kMarkedFirst[255 - marks]};
  return orders;
}();

template <bool keep_left>
size_t partition_as(uint8_t* ranks, size_t n, uint8_t pivot, uint8_t* right, uint8_t* bitmap) {
  const Vector pivots = splat(pivot);
  size_t moved = 0;
  const auto partition32 = [&](uint8_t* at, uint32_t live) {
    const Vector v = load32(at);
    size_t marks = top_bits(_mm256_cmpeq_epi8(_mm256_max_epu8(v, pivots), v)) & live;
    store(bitmap, static_cast<uint32_t>(marks));
    bitmap += sizeof(uint32_t);
    for (size_t k = 0; k < kStep; k += 8, marks >>= 8) {
      const __m128i both = _mm_shuffle_epi8(_mm_loadu_si64(at + k), load16(&kApart[marks & 255]));
      _mm_storeu_si64(right + moved, both);
      if (keep_left)
        _mm_storeh_pi(reinterpret_cast<__m64*>(at - moved + k), _mm_castsi128_ps(both));
      moved += _mm_popcnt_u64(marks & 255);
    }
  };
  uint8_t* const end = ranks + n - n % kStep;
  for (; ranks < end; ranks += kStep) partition32(ranks, ~0u);
  if (n % kStep) partition32(end, live_lanes(n % kStep));
  return moved;
}

template <int bits>
void pack_as(const uint8_t* ranks, size_t n, uint8_t first, uint8_t* bitmaps) {
  const Vector firsts = splat(first);
  const size_t size = bitmap_bytes(n), whole = n - n % kStep;
  const auto word = [&](size_t i, int bit) {
    return top_bits(_mm256_slli_epi16(_mm256_sub_epi8(load32(ranks + i), firsts), 7 - bit));
  };
  // The last words go first, since each may reach into the next bitmap.
  for (int bit = 0; bit < bits && whole < n; ++bit)
    store(bitmaps + bit * size + whole / 8, word(whole, bit) & live_lanes(n - whole));
  for (size_t i = 0; i < whole; i += kStep) {
    uint32_t words[kMaxDigitBits];
    for (int bit = 0; bit < bits; ++bit) words[bit] = word(i, bit);
    for (int bit = 0; bit < bits; ++bit) store(bitmaps + bit * size + i / 8, words[bit]);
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

}  // namespace

void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts) {
  const ByteSet seen(counts);
  for (size_t i = 0; i < n; i += kStep) {
    uint32_t unseen = seen.lacks(load32(symbols + i));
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
  return (keep_left ? partition_as<true> : partition_as<false>)(ranks, n, pivot, right, bitmap);
}

size_t count_ones(const uint8_t* bitmap, size_t n) {
  size_t ones = _mm_popcnt_u32(last_word(bitmap, n));
#pragma GCC unroll 4
  for (size_t i = 0; i < n / 64; ++i) ones += _mm_popcnt_u64(load<uint64_t>(bitmap + 8 * i));
  if (n & 32) ones += _mm_popcnt_u32(load<uint32_t>(bitmap + n / 64 * 8));
  return ones;
}

void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out) {
  (left ? merge_as<true> : merge_as<false>)(bitmap, n, left, left_symbol, right, out);
}

void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps) {
  constexpr std::array kByBits = {pack_as<0>, pack_as<1>, pack_as<2>, pack_as<3>, pack_as<4>};
  kByBits[bits](ranks, n, first, bitmaps);
}

void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out) {
  constexpr std::array kByBits = {unpack_as<0>, unpack_as<1>, unpack_as<2>, unpack_as<3>,
                                  unpack_as<4>};
  kByBits[bits](bitmaps, n, table, out);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
