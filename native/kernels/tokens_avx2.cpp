// Scales, tables and rANS.
#if defined(__x86_64__)
#include <algorithm>

#include "kernels/tokens_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

// In the order that `widened` puts right.
Vector words_at(const uint8_t* from) { return _mm256_permute4x64_epi64(load32(from), 0xD8); }

Vector widened(Vector low, Vector high, size_t half) {
  return half ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high);
}

// The compiler's own vectors for changes cross lanes at every step.
float measure(Relative relative, const uint8_t* tops, const uint8_t* bases, size_t n, float* row,
              float* columns) {
  const Vector least = words(relative.least), most = words(relative.most);
  const Vector shift = _mm256_set1_epi32(relative.shift);
  const Vector bias = _mm256_set1_epi32(static_cast<int>(relative.bias));
  const auto bits = [=](Vector top, size_t half) {
    const Vector code = _mm256_min_epi16(_mm256_max_epi16(top & words(0x7FFF), least), most);
    return _mm256_add_epi32(_mm256_sllv_epi32(widened(code, Vector{}, half), shift), bias);
  };
  size_t i = 0;
  for (; bases && i + 16 <= n; i += 16) {
    const Vector top = words_at(tops + 2 * i), base = words_at(bases + 2 * i);
    const Vector turned = (top ^ base) & words(0x8000);
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      const __m256 change = _mm256_castsi256_ps(bits(top, half)) -
                            _mm256_castsi256_ps(bits(base, half) | widened(Vector{}, turned, half));
      _mm256_storeu_ps(row + i + 8 * half,
                       _mm256_andnot_ps(_mm256_set1_ps(-0.0f), change) + kLeastChange);
    }
  }
  magnitudes_of(relative, tops + 2 * i, bases ? bases + 2 * i : nullptr, n - i, row + i);
  return add_to_columns(row, n, columns);
}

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

void restore_tokens(const Run& run, const TableChoice& choice, const uint8_t* bases,
                    const uint8_t* symbols, uint8_t* tokens) {
  if (run.n < 32) return scalar::kTokenKernels.restore_tokens(run, choice, bases, symbols, tokens);
  const Vector row = words(run.row_term), last = splat(choice.last_table);
  const Vector per_octave = words(1 << (16 - choice.mantissa_bits));
  const Vector stride = words(1 << choice.stride_bits);
  const auto above = [=, terms = run.column_terms](size_t i) {
    const Vector scale = _mm256_add_epi16(row, _mm256_cvtepu8_epi16(load16(terms + i)));
    const Vector exponent = _mm256_mulhi_epu16(load32(bases + 2 * i) & words(0x7FFF), per_octave);
    return _mm256_sub_epi16(exponent, _mm256_srai_epi16(scale, 2));
  };
  const auto at = [=](size_t i) {
    const Vector table = _mm256_min_epu8(_mm256_packus_epi16(above(i), above(i + 16)), last);
    const Vector added = _mm256_permute4x64_epi64(_mm256_mullo_epi16(table, stride), 0xD8);
    store32(tokens + i, _mm256_add_epi8(load32(symbols + i), added));
  };
  const size_t end = run.n - 32;
  for (size_t i = 0; i < end; i += 32) at(i);
  at(end);
}

constexpr size_t kVectors = kLanes / 8;

// The numbers of eight slots, two in each.
using Places = uint64_t[4];

// On many processors, loading the slots one by one beats the gather instruction.
[[gnu::always_inline]] inline Vector load_each(const uint32_t* slots, const Places& places) {
  // Otherwise the compiler would extract them from the registers, which is slower.
  const volatile uint64_t* pairs = places;
  const auto pair = [slots](uint64_t both) {
    return _mm256_blend_epi32(_mm256_set1_epi32(static_cast<int>(slots[both & 0xFFFFFFFF])),
                              _mm256_set1_epi32(static_cast<int>(slots[both >> 32])), 0xAA);
  };
  const Vector low = _mm256_blend_epi32(pair(pairs[0]), pair(pairs[1]), 0x0C);
  const Vector high = _mm256_blend_epi32(pair(pairs[2]), pair(pairs[3]), 0xC0);
  return _mm256_blend_epi32(low, high, 0xF0);
}

[[gnu::always_inline]] inline Vector gather(const uint32_t* slots, const Places& places) {
  return _mm256_i32gather_epi32(reinterpret_cast<const int*>(slots), load32(places), sizeof *slots);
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

// Exact for quotients up to 2^21, of which floats give one that is off by at most 1.
Vector divide(Vector dividend, Vector divisor) {
  // The slow division does not wait for the dividend.
  const __m256 by = _mm256_set1_ps(2) / _mm256_cvtepi32_ps(divisor),
               half = _mm256_cvtepi32_ps(_mm256_srli_epi32(dividend, 1));
  const Vector nearly = _mm256_cvttps_epi32(half * by);
  const Vector left = _mm256_sub_epi32(dividend, _mm256_mullo_epi32(nearly, divisor));
  const Vector too_low = _mm256_cmpgt_epi32(left, _mm256_sub_epi32(divisor, _mm256_set1_epi32(1)));
  return _mm256_add_epi32(_mm256_sub_epi32(nearly, too_low), _mm256_srai_epi32(left, 31));
}

template <auto look_up>
uint8_t* encode(States& states, const uint32_t* steps, int precision, const uint16_t* symbols,
                size_t n, uint8_t* end) {
  size_t i = n - n % kLanes;
  end = scalar::kTokenKernels.encode(states, steps, precision, symbols + i, n - i, end);
  const Vector low_half = _mm256_set1_epi32(0xFFFF), slots = _mm256_set1_epi32(1 << precision);
  const Vector shift = _mm256_set1_epi32(32 - precision);
  Vector held[kVectors];
  for (size_t k = 0; k < kVectors; ++k) held[k] = load32(&states[8 * k]);
  for (; i > 0; i -= kLanes) {
    alignas(32) Places places[kVectors];
    for (size_t k = 0; k < kVectors; ++k)
      store32(places[k], _mm256_cvtepu16_epi32(load16(symbols + i - kLanes + 8 * k)));
    Vector step[kVectors];
#pragma GCC unroll 4
    for (size_t k = 0; k < kVectors; ++k) step[k] = look_up(steps, places[k]);
#pragma GCC unroll 4
    for (size_t done = 1; done <= kVectors; ++done) {
      const size_t k = kVectors - done;
      Vector state = held[k];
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
      held[k] = _mm256_add_epi32(_mm256_add_epi32(state, _mm256_srli_epi32(step[k], 16)), growth);
    }
  }
  for (size_t k = 0; k < kVectors; ++k) store32(&states[8 * k], held[k]);
  return end;
}

// The four vectors go round out of step, so that the loads of one overlap the arithmetic of
// another.
template <auto look_up>
void decode(Lanes& lanes, const uint32_t* slots, int precision, const uint16_t* tables, size_t n,
            uint8_t* tokens) {
  if (n < kLanes) return scalar::kTokenKernels.decode(lanes, slots, precision, tables, n, tokens);
  const Vector shift = _mm256_set1_epi32(precision), mask = _mm256_set1_epi32((1 << precision) - 1);
  Vector states[kVectors];
  alignas(32) Places places[kVectors];
  const auto locate = [&](size_t i, size_t k) {
    store32(places[k], _mm256_cvtepu16_epi32(load16(tables + i + 8 * k)) | (states[k] & mask));
  };
#pragma GCC unroll 4
  for (size_t k = 0; k < kVectors; ++k) {
    states[k] = load32(&lanes.states[8 * k]);
    locate(0, k);
  }
  Vector slot = look_up(slots, places[0]);
  const Bytes stream = lanes.words;
  size_t i = 0, used = lanes.used_bytes;
  for (; i + kLanes <= n && used + 2 * kLanes <= stream.size(); i += kLanes) {
    // After the last round, any tables will do.
    const size_t next_round = std::min(i + kLanes, n - kLanes);
    Vector found[kVectors];
#pragma GCC unroll 4
    for (size_t k = 0; k < kVectors; ++k) {
      const Vector state = _mm256_add_epi32(
          _mm256_mullo_epi32(slot & _mm256_set1_epi32(0xFFF), _mm256_srlv_epi32(states[k], shift)),
          _mm256_srli_epi32(slot, 20));
      const Vector is_low = _mm256_cmpeq_epi32(_mm256_srli_epi32(state, 16), Vector{});
      found[k] = _mm256_srli_epi32(slot, 12) & _mm256_set1_epi32(0xFF);
      const unsigned marks = _mm256_movemask_ps(_mm256_castsi256_ps(is_low));
      const Vector next = _mm256_broadcastsi128_si256(load16(&stream[used]));
      states[k] = _mm256_sllv_epi32(state, is_low & _mm256_set1_epi32(16)) |
                  _mm256_shuffle_epi8(next, load32(&kDealWords[marks]));
      used += 2 * _mm_popcnt_u64(marks);
      locate(next_round, k);
      slot = look_up(slots, places[(k + 1) % kVectors]);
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

}  // namespace

const TokenKernels kTokenKernels = {measure,  predict,           classify,          restore_tokens,
                                    tokenise, encode<load_each>, decode<load_each>, expand};
const TokenKernels kGatheringTokenKernels = {
    measure, predict, classify, restore_tokens, tokenise, encode<gather>, decode<gather>, expand};

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
