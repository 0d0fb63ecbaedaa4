// Between symbols and the bitmaps of their tree.
#if defined(__x86_64__)
#include "kernels/planes_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

// Ones for those of the next 64 positions that exist.
Marks live_lanes(size_t remaining) { return remaining >= kStep ? ~0ull : (1ull << remaining) - 1; }

// The last, partial word of a bitmap of n bits.
Marks last_word(const uint8_t* bitmap, size_t n) {
  const auto bytes = static_cast<__mmask16>(live_lanes(bitmap_bytes(n % kStep)));
  const Marks word = _mm_cvtsi128_si64(_mm_maskz_loadu_epi8(bytes, bitmap + n / kStep * 8));
  return word & live_lanes(n % kStep);
}

// A ByteMap in registers.
class Table {
 public:
  explicit Table(const ByteMap& map) {
    for (size_t k = 0; k < 4; ++k) quarters_[k] = load64(&map[k * kStep]);
  }

  Vector operator[](Vector bytes) const {
    return _mm512_mask_blend_epi8(_mm512_movepi8_mask(bytes),
                                  _mm512_permutex2var_epi8(quarters_[0], bytes, quarters_[1]),
                                  _mm512_permutex2var_epi8(quarters_[2], bytes, quarters_[3]));
  }

 private:
  Vector quarters_[4];
};

template <bool has_left>
void merge_as(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
              const uint8_t* right, uint8_t* out) {
  const Vector constant = splat(left_symbol);
  const size_t whole = n - n % kStep;
  for (size_t i = 0; i < n; i += kStep) {
    const Marks marks = i < whole ? load<Marks>(bitmap + i / 8) : last_word(bitmap, n);
    const Vector lefts = has_left ? take_marked(constant, ~marks, left) : constant;
    store64(out + i, take_marked(lefts, marks, right));
  }
}

}  // namespace

void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts) {
  ByteMap map;
  for (size_t s = 0; s < 256; ++s) map[s] = counts[s] ? 0 : 255;
  const Table is_unseen(map);
  for (size_t i = 0; i < n; i += kStep) {
    Marks unseen = _mm512_movepi8_mask(is_unseen[load64(symbols + i)]);
    if (unseen == 0) continue;
    for (unseen &= live_lanes(n - i); unseen; unseen &= unseen - 1) {
      ++counts[symbols[i + _tzcnt_u64(unseen)]];
    }
  }
}

void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out) {
  const Table table(map);
  for (size_t i = 0; i < n; i += kStep) store64(out + i, table[load64(symbols + i)]);
}

size_t partition(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                 uint8_t* bitmap) {
  const Vector pivots = splat(pivot);
  uint8_t *left_end = ranks, *right_end = right;
  for (size_t i = 0; i < n; i += kStep) {
    const Vector v = load64(ranks + i);
    Marks marks = _mm512_cmpge_epu8_mask(v, pivots);
    if (n - i < kStep) [[unlikely]]
      marks &= live_lanes(n - i);
    store(bitmap + i / 8, marks);
    right_end = append_marked(v, marks, right_end);
    if (keep_left) left_end = append_marked(v, ~marks, left_end);
  }
  return right_end - right;
}

size_t count_ones(const uint8_t* bitmap, size_t n) {
  size_t ones = _mm_popcnt_u64(last_word(bitmap, n));
  // The compiler counts eight words at a time.
  for (size_t i = 0; i < n / 64; ++i) ones += __builtin_popcountll(load<uint64_t>(bitmap + 8 * i));
  return ones;
}

void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out) {
  (left ? merge_as<true> : merge_as<false>)(bitmap, n, left, left_symbol, right, out);
}

void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps) {
  const Vector firsts = splat(first);
  for (int bit = 0; bit < bits; ++bit, bitmaps += bitmap_bytes(n)) {
    for (size_t i = 0; i < n; i += kStep) {
      const Vector digits = _mm512_sub_epi8(load64(ranks + i), firsts);
      store(bitmaps + i / 8, _mm512_test_epi8_mask(digits, splat(1 << bit)) & live_lanes(n - i));
    }
  }
}

void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out) {
  const Vector symbols = _mm512_maskz_loadu_epi8(0xFFFF, table);
  const size_t whole = n - n % kStep;
  for (size_t i = 0; i < n; i += kStep) {
    Vector digits{};
    for (int bit = 0; bit < bits; ++bit) {
      const uint8_t* bitmap = bitmaps + bit * bitmap_bytes(n);
      const Marks marks = i < whole ? load<Marks>(bitmap + i / 8) : last_word(bitmap, n);
      digits = _mm512_mask_add_epi8(digits, marks, digits, splat(1 << bit));
    }
    store64(out + i, _mm512_permutex2var_epi8(symbols, digits, symbols));
  }
}

}  // namespace hptio::avx512
HPTIO_END_AVX512
#endif
