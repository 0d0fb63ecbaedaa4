#if defined(__x86_64__)
#include <algorithm>

#include "kernels/tokens.h"
#include "kernels/vectors_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

// Calls `work` for every 16 values. The last call overlaps the one before it.
template <class Work>
void for_scales(const Run& run, Work work) {
  const Vector row = words(run.row_term);
  const auto at = [=, terms = run.column_terms](size_t i) {
    work(i, _mm256_add_epi16(row, _mm256_cvtepu8_epi16(load16(terms + i))));
  };
  const size_t last = run.n - 16;
#pragma GCC unroll 2
  for (size_t i = 0; i < last; i += 16) at(i);
  at(last);
}

void predict(const Run& run, const TableChoice& choice, uint16_t* tables, uint8_t* predicted) {
  if (run.n < 16) return scalar::kTokenKernels.predict(run, choice, tables, predicted);
  const Vector last = words(choice.last_table), stride = words(1 << choice.stride_bits);
  const Vector octave = words(1 << choice.mantissa_bits);
  for_scales(run, [=](size_t i, Vector scale) {
    store32(tables + i, _mm256_mullo_epi16(_mm256_min_epi16(scale & words(3), last), stride));
    store32(predicted + 2 * i, _mm256_mullo_epi16(_mm256_srai_epi16(scale, 2), octave));
  });
}

void classify(const Run& run, const TableChoice& choice, const uint8_t* bases, uint16_t* tables) {
  if (run.n < 16) return scalar::kTokenKernels.classify(run, choice, bases, tables);
  const Vector last = words(choice.last_table), stride = words(1 << choice.stride_bits);
  const Vector per_octave = words(1 << (16 - choice.mantissa_bits));
  for_scales(run, [=](size_t i, Vector scale) {
    const Vector exponent = _mm256_mulhi_epu16(load32(bases + 2 * i) & words(0x7FFF), per_octave);
    const Vector above = _mm256_sub_epi16(exponent, _mm256_srai_epi16(scale, 2));
    const Vector table = _mm256_min_epi16(_mm256_max_epi16(above, Vector{}), last);
    store32(tables + i, _mm256_mullo_epi16(table, stride));
  });
}

constexpr size_t kVectors = kLanes / 8;

// On many processors, loading the slots one by one beats the gather instruction.
[[gnu::always_inline]] inline void load_each(const uint32_t* slots, Vector (&places)[kVectors]) {
  alignas(32) uint64_t stored[kLanes / 2];
  for (size_t k = 0; k < kVectors; ++k) store32(stored + 4 * k, places[k]);
  // Otherwise the compiler would extract them from the registers, which is slower.
  const volatile uint64_t* pairs = stored;
  const auto pair = [slots](uint64_t both) {
    return _mm256_blend_epi32(_mm256_set1_epi32(static_cast<int>(slots[both & 0xFFFFFFFF])),
                              _mm256_set1_epi32(static_cast<int>(slots[both >> 32])), 0xAA);
  };
#pragma GCC unroll 4
  for (size_t k = 0; k < kVectors; ++k, pairs += 4) {
    const Vector low = _mm256_blend_epi32(pair(pairs[0]), pair(pairs[1]), 0x0C);
    const Vector high = _mm256_blend_epi32(pair(pairs[2]), pair(pairs[3]), 0xC0);
    places[k] = _mm256_blend_epi32(low, high, 0xF0);
  }
}

[[gnu::always_inline]] inline void gather(const uint32_t* slots, Vector (&places)[kVectors]) {
  for (Vector& place : places)
    place = _mm256_i32gather_epi32(reinterpret_cast<const int*>(slots), place, sizeof *slots);
}

// For eight marks, the byte shuffle that brings the marked 16-bit words to the end.
constexpr auto kMarkedLast = [] {
  std::array<std::array<uint16_t, 8>, 256> shuffles{};
  for (unsigned marks = 0; marks < 256; ++marks) {
    for (unsigned lane = 0, place = 8 - std::popcount(marks); lane < 8; ++lane) {
      if (marks >> lane & 1)
        shuffles[marks][place++] = static_cast<uint16_t>(0x0100 + 0x0202 * lane);
    }
  }
  return shuffles;
}();

// Exact for quotients below 2^23: a float gives nearly the right one, and a second corrects it.
Vector divide(Vector dividend, Vector divisor) {
  const __m256 by = _mm256_cvtepi32_ps(divisor),
               half = _mm256_cvtepi32_ps(_mm256_srli_epi32(dividend, 1));
  const Vector nearly = _mm256_cvttps_epi32((half + half) / by);
  const Vector left = _mm256_sub_epi32(dividend, _mm256_mullo_epi32(nearly, divisor));
  return _mm256_add_epi32(nearly,
                          _mm256_cvttps_epi32(_mm256_floor_ps(_mm256_cvtepi32_ps(left) / by)));
}

template <auto look_up>
uint8_t* encode(States& states, const uint32_t* steps, int precision, const uint16_t* symbols,
                size_t n, uint8_t* end) {
  size_t i = n - n % kLanes;
  end = scalar::kTokenKernels.encode(states, steps, precision, symbols + i, n - i, end);
  const Vector low_half = _mm256_set1_epi32(0xFFFF), slots = _mm256_set1_epi32(1 << precision);
  const Vector shift = _mm256_set1_epi32(32 - precision);
  for (; i > 0; i -= kLanes) {
    Vector step[kVectors];
    for (size_t k = 0; k < kVectors; ++k)
      step[k] = _mm256_cvtepu16_epi32(load16(symbols + i - kLanes + 8 * k));
    look_up(steps, step);
#pragma GCC unroll 4
    for (size_t done = 1; done <= kVectors; ++done) {
      const size_t k = kVectors - done;
      Vector state = load32(&states[8 * k]);
      const Vector frequency = step[k] & low_half, low = state & low_half;
      const Vector has_room = _mm256_cmpgt_epi32(frequency, _mm256_srlv_epi32(state, shift));
      const unsigned marks = _mm256_movemask_ps(_mm256_castsi256_ps(has_room)) ^ 255;
      const __m128i lows =
          _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(end) - 1,
                       _mm_shuffle_epi8(lows, load16(&kMarkedLast[marks])));
      end -= 2 * _mm_popcnt_u64(marks);
      state = _mm256_blendv_epi8(_mm256_srli_epi32(state, 16), state, has_room);
      const Vector growth =
          _mm256_mullo_epi32(divide(state, frequency), _mm256_sub_epi32(slots, frequency));
      store32(&states[8 * k],
              _mm256_add_epi32(_mm256_add_epi32(state, _mm256_srli_epi32(step[k], 16)), growth));
    }
  }
  return end;
}

// Each stage is done for all four vectors before the next, so that their latencies overlap.
template <auto look_up>
void decode(Lanes& lanes, const uint32_t* slots, int precision, const uint16_t* tables, size_t n,
            uint8_t* tokens) {
  const Vector shift = _mm256_set1_epi32(precision), mask = _mm256_set1_epi32((1 << precision) - 1);
  Vector states[kVectors];
  for (size_t k = 0; k < kVectors; ++k) states[k] = load32(&lanes.states[8 * k]);
  const Bytes stream = lanes.words;
  size_t i = 0, used = lanes.used_bytes;
  for (; i + kLanes <= n && used + 2 * kLanes <= stream.size(); i += kLanes) {
    Vector found[kVectors], is_low[kVectors];
    for (size_t k = 0; k < kVectors; ++k)
      found[k] = _mm256_cvtepu16_epi32(load16(tables + i + 8 * k)) | (states[k] & mask);
    look_up(slots, found);
#pragma GCC unroll 4
    for (size_t k = 0; k < kVectors; ++k) {
      states[k] = _mm256_add_epi32(_mm256_mullo_epi32(found[k] & _mm256_set1_epi32(0xFFF),
                                                      _mm256_srlv_epi32(states[k], shift)),
                                   _mm256_srli_epi32(found[k], 20));
      is_low[k] = _mm256_cmpeq_epi32(states[k] & _mm256_set1_epi32(-0x10000), Vector{});
      found[k] = _mm256_srli_epi32(found[k], 12) & _mm256_set1_epi32(0xFF);
    }
#pragma GCC unroll 4
    for (size_t k = 0; k < kVectors; ++k) {
      const unsigned marks = _mm256_movemask_ps(_mm256_castsi256_ps(is_low[k]));
      const Vector next = _mm256_broadcastsi128_si256(load16(&stream[used]));
      states[k] = _mm256_sllv_epi32(states[k], is_low[k] & _mm256_set1_epi32(16)) |
                  _mm256_shuffle_epi8(next, load32(&kDealWords[marks]));
      used += 2 * _mm_popcnt_u64(marks);
    }
    const Vector packed = _mm256_packus_epi16(_mm256_packus_epi32(found[0], found[1]),
                                              _mm256_packus_epi32(found[2], found[3]));
    store32(tokens + i,
            _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
  for (size_t k = 0; k < kVectors; ++k) store32(&lanes.states[8 * k], states[k]);
  lanes.used_bytes = used;
  scalar::kTokenKernels.decode(lanes, slots, precision, tables + i, n - i, tokens + i);
}

constexpr WordTable kBitToTop([](size_t bit) { return 0x8000 >> bit; });

struct Words {
  Vector half[2];
};
Words widen(Vector low, Vector high) {
  return {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
}
Words look_up(const WordTable& table, Vector index) {
  return widen(_mm256_shuffle_epi8(load32(table.low), index),
               _mm256_shuffle_epi8(load32(table.high), index));
}

// 32 tokens are four groups of eight, and the extra bits of a group lie within 16 bytes. Groups are
// held in the order 0, 2, 1, 3, which widening puts right.
Vector load_groups(const uint8_t* tokens) { return _mm256_permute4x64_epi64(load32(tokens), 0xD8); }
Vector band_of(Vector token) { return _mm256_srli_epi16(token, 4) & splat(15); }

constexpr size_t kMostExpanded = 1024;

// Three short loops, since in one each step would wait for the one before.
void expand_in_bounds(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
                      uint8_t* tops) {
  const Bands bands = extra.bands;
  const uint8_t* const bytes = extra.bytes.data();
  const Vector fourth_byte =
      _mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B);
  // For each token, where its bits end within its group.
  alignas(32) uint8_t ends[kMostExpanded];
  for (size_t i = 0; i < n; i += 32) {
    const Vector count =
        _mm256_shuffle_epi8(load32(bands.bits.low), band_of(load_groups(tokens + i)));
    const Vector sums = _mm256_mullo_epi32(count, splat(1));
    store32(ends + i, _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, fourth_byte)));
  }
  alignas(32) uint64_t begins[kMostExpanded / 8];
  uint64_t used = extra.used_bits;
  for (size_t group = 0; group < n / 8; group += 4) {
    for (const size_t k : {0, 2, 1, 3}) {
      begins[group + k] = used;
      used += ends[8 * (group + k) + 7];
    }
  }
  extra.used_bits = used;

  const Vector first_byte = _mm256_setr_epi64x(0, 0x0808080808080808, 0, 0x0808080808080808);
  for (size_t i = 0; i < n; i += 32) {
    const uint64_t* begin = begins + i / 8;
    const Vector token = load_groups(tokens + i), band = band_of(token);
    const Vector count = _mm256_shuffle_epi8(load32(bands.bits.low), band);
    const Vector phase = _mm256_shuffle_epi8(load32(begin), first_byte) & splat(7);
    const Vector start = _mm256_add_epi8(_mm256_sub_epi8(load32(ends + i), count), phase);
    const Vector byte = _mm256_srli_epi16(start, 3) & splat(15);
    const Vector last_bit = _mm256_add_epi8(start & splat(7), _mm256_sub_epi8(count, splat(1)));
    const Words window = widen(byte, _mm256_add_epi8(byte, splat(1)));
    const Words to_top = look_up(kBitToTop, last_bit), unit = look_up(bands.units, band);
    const Words least = look_up(bands.starts, band), part = widen(token & splat(15), Vector{});
#pragma GCC unroll 2
    for (size_t k = 0; k < 2; ++k) {
      const Vector source = load_halves(bytes + begin[k] / 8, bytes + begin[k + 2] / 8);
      const Vector raised =
          _mm256_mullo_epi16(_mm256_shuffle_epi8(source, window.half[k]), to_top.half[k]);
      const Vector within =
          _mm256_mullo_epi16(part.half[k], unit.half[k]) | _mm256_mulhi_epu16(raised, unit.half[k]);
      const size_t offset = 2 * i + 32 * k;
      store32(
          tops + offset,
          _mm256_add_epi16(_mm256_add_epi16(load32(predicted + offset), least.half[k]), within));
    }
  }
}

void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  size_t i = 0;
  // 32 tokens take at most 36 bytes, and the last group's load goes a little further.
  while (extra.used_bits / 8 + 16 <= extra.bytes.size()) {
    const size_t safe = (extra.bytes.size() - extra.used_bits / 8 - 16) / 36 * 32;
    const size_t count = std::min({(n - i) / 32 * 32, safe, kMostExpanded});
    if (count == 0) break;
    expand_in_bounds(tokens + i, count, extra, predicted + 2 * i, tops + 2 * i);
    i += count;
  }
  scalar::kTokenKernels.expand(tokens + i, n - i, extra, predicted + 2 * i, tops + 2 * i);
}

}  // namespace

const TokenKernels kTokenKernels = {predict, classify, encode<load_each>, decode<load_each>,
                                    expand};
const TokenKernels kGatheringTokenKernels = {predict, classify, encode<gather>, decode<gather>,
                                             expand};

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
