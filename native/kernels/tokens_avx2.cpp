// The token kernels for AVX2: first scales and tables, then rANS, then tokens and extra bits.
#if defined(__x86_64__)
#include <algorithm>

#include "kernels/tokens.h"
#include "kernels/vectors.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

// Loads 16 values of 16 bits, in the order that `widened` puts right.
Vector load_for_widening(const uint8_t* from) {
  return _mm256_permute4x64_epi64(load_vector(from), 0xD8);
}

// Interleaves one half of two vectors of 16-bit values, to make 32-bit values.
Vector widened(Vector low, Vector high, size_t half) {
  return half ? _mm256_unpackhi_epi16(low, high) : _mm256_unpacklo_epi16(low, high);
}

// Measures changes by hand, since the compiler's own vectors for them cross halves at every step.
float measure(MagnitudeRange range, const uint8_t* tops, const uint8_t* bases, size_t n, float* row,
              float* columns) {
  const Vector least = splat16(range.least), most = splat16(range.most);
  const Vector shift = _mm256_set1_epi32(range.shift);
  const Vector bias = _mm256_set1_epi32(static_cast<int>(range.bias));
  const auto bits = [=](Vector top, size_t half) {
    const Vector code = _mm256_min_epi16(_mm256_max_epi16(top & splat16(0x7FFF), least), most);
    return _mm256_add_epi32(_mm256_sllv_epi32(widened(code, Vector{}, half), shift), bias);
  };
  size_t i = 0;
  for (; bases && i + 16 <= n; i += 16) {
    const Vector top = load_for_widening(tops + 2 * i), base = load_for_widening(bases + 2 * i);
    const Vector sign_change = (top ^ base) & splat16(0x8000);
#pragma GCC unroll 2
    for (size_t half = 0; half < 2; ++half) {
      const __m256 change =
          _mm256_castsi256_ps(bits(top, half)) -
          _mm256_castsi256_ps(bits(base, half) | widened(Vector{}, sign_change, half));
      _mm256_storeu_ps(row + i + 8 * half,
                       _mm256_andnot_ps(_mm256_set1_ps(-0.0f), change) + kMinChange);
    }
  }
  magnitudes_of(range, tops + 2 * i, bases ? bases + 2 * i : nullptr, n - i, row + i);
  return add_to_columns(row, n, columns);
}

// AVX2 shifts 16-bit lanes fastest by multiplying.
Vector shift_left16(Vector v, int by) { return _mm256_mullo_epi16(v, splat16(1 << by)); }
Vector shift_right16(Vector v, int by) { return _mm256_mulhi_epu16(v, splat16(1 << (16 - by))); }

Vector load_widened(const uint8_t* bytes) { return _mm256_cvtepu8_epi16(load_128_bits(bytes)); }
Vector whole_octaves(Vector scale) { return _mm256_srai_epi16(scale, 2); }

// Calls `work(index, scales)` for each vector of values. The last call overlaps the one before it.
template <class Work>
void for_scales(const RowSegment& segment, Work work) {
  const Vector row = splat16(segment.row_term);
  const auto at = [=, terms = segment.column_terms](size_t i) {
    work(i, _mm256_add_epi16(row, load_widened(terms + i)));
  };
  const size_t last = segment.n - 16;
#pragma GCC unroll 2
  for (size_t i = 0; i < last; i += 16) at(i);
  at(last);
}

void predict(const RowSegment& segment, const TableChoice& choice, uint16_t* tables,
             uint8_t* predicted) {
  if (segment.n < 16) return scalar::kTokenKernels.predict(segment, choice, tables, predicted);
  const Vector last = splat16(choice.last_table);
  for_scales(segment, [=, how = choice](size_t i, Vector scale) {
    const Vector table = _mm256_min_epi16(scale & splat16(3), last);
    store_vector(tables + i, shift_left16(table, how.stride_bits));
    store_vector(predicted + 2 * i, shift_left16(whole_octaves(scale), how.mantissa_bits));
  });
}

void classify(const RowSegment& segment, const TableChoice& choice, const uint8_t* bases,
              uint16_t* tables) {
  if (segment.n < 16) return scalar::kTokenKernels.classify(segment, choice, bases, tables);
  const Vector last = splat16(choice.last_table);
  for_scales(segment, [=, how = choice](size_t i, Vector scale) {
    const Vector magnitude = load_vector(bases + 2 * i) & splat16(0x7FFF);
    const Vector above =
        _mm256_sub_epi16(shift_right16(magnitude, how.mantissa_bits), whole_octaves(scale));
    const Vector table = _mm256_min_epi16(_mm256_max_epi16(above, Vector{}), last);
    store_vector(tables + i, shift_left16(table, how.stride_bits));
  });
}

void restore_tokens(const RowSegment& segment, const TableChoice& choice, const uint8_t* bases,
                    const uint8_t* symbols, uint8_t* tokens) {
  if (segment.n < 32)
    return scalar::kTokenKernels.restore_tokens(segment, choice, bases, symbols, tokens);
  const Vector row = splat16(segment.row_term), last = splat(choice.last_table);

  const Vector stride = splat16(1 << choice.stride_bits);
  const auto above = [=, terms = segment.column_terms, bits = choice.mantissa_bits](size_t i) {
    const Vector exponent = shift_right16(load_vector(bases + 2 * i) & splat16(0x7FFF), bits);
    return _mm256_sub_epi16(exponent,
                            whole_octaves(_mm256_add_epi16(row, load_widened(terms + i))));
  };
  const auto at = [=](size_t i) {
    const Vector table = _mm256_min_epu8(_mm256_packus_epi16(above(i), above(i + 16)), last);
    const Vector added = _mm256_permute4x64_epi64(_mm256_mullo_epi16(table, stride), 0xD8);
    store_vector(tokens + i, _mm256_add_epi8(load_vector(symbols + i), added));
  };
  const size_t end = segment.n - 32;
  for (size_t i = 0; i < end; i += 32) at(i);
  at(end);
}

constexpr size_t kVectors = kLanes / 8;

// Eight indices into a table, two in each element.
using Indices = uint64_t[4];

// Looks up eight entries one by one, which beats the gather instruction on many processors.
[[gnu::always_inline]] inline Vector load_each(const uint32_t* slots, const Indices& indices) {
  // Forces loads from memory. Extracting the indices from registers is slower.
  const volatile uint64_t* pairs = indices;
  const auto pair = [slots](uint64_t both) {
    return _mm256_blend_epi32(_mm256_set1_epi32(static_cast<int>(slots[both & 0xFFFFFFFF])),
                              _mm256_set1_epi32(static_cast<int>(slots[both >> 32])), 0xAA);
  };
  const Vector low = _mm256_blend_epi32(pair(pairs[0]), pair(pairs[1]), 0x0C);
  const Vector high = _mm256_blend_epi32(pair(pairs[2]), pair(pairs[3]), 0xC0);
  return _mm256_blend_epi32(low, high, 0xF0);
}

[[gnu::always_inline]] inline Vector gather(const uint32_t* slots, const Indices& indices) {
  return _mm256_i32gather_epi32(reinterpret_cast<const int*>(slots), load_vector(indices),
                                sizeof *slots);
}

// For each mask of eight bits, the byte shuffle that moves the selected 16-bit words to the end.
constexpr auto kCompressToEnd = [] {
  std::array<std::array<uint16_t, 8>, 256> shuffles{};
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (unsigned lane = 0, place = 8 - std::popcount(mask); lane < 8; ++lane) {
      if (mask >> lane & 1) shuffles[mask][place++] = static_cast<uint16_t>(0x0100 + 0x0202 * lane);
    }
  }
  return shuffles;
}();

// Divides 32-bit integers, exactly for quotients up to 2^21. Floats give a quotient that is off by
// at most 1, which is then corrected.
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
uint8_t* encode(RansStates& states, const uint32_t* entries, int precision, const uint16_t* symbols,
                size_t n, uint8_t* end) {
  size_t i = n - n % kLanes;
  end = scalar::kTokenKernels.encode(states, entries, precision, symbols + i, n - i, end);
  const Vector low_half = _mm256_set1_epi32(0xFFFF), slots = _mm256_set1_epi32(1 << precision);
  const Vector shift = _mm256_set1_epi32(32 - precision);
  Vector held[kVectors];
  for (size_t k = 0; k < kVectors; ++k) held[k] = load_vector(&states[8 * k]);
  for (; i > 0; i -= kLanes) {
    alignas(32) Indices indices[kVectors];
    for (size_t k = 0; k < kVectors; ++k)
      store_vector(indices[k], _mm256_cvtepu16_epi32(load_128_bits(symbols + i - kLanes + 8 * k)));
    Vector entry[kVectors];
#pragma GCC unroll 4
    for (size_t k = 0; k < kVectors; ++k) entry[k] = look_up(entries, indices[k]);
#pragma GCC unroll 4
    for (size_t done = 1; done <= kVectors; ++done) {
      const size_t k = kVectors - done;
      Vector state = held[k];
      const Vector frequency = entry[k] & low_half, low = state & low_half;
      const Vector has_room = _mm256_cmpgt_epi32(frequency, _mm256_srlv_epi32(state, shift));
      const unsigned mask = _mm256_movemask_ps(_mm256_castsi256_ps(has_room)) ^ 255;
      const __m128i lows =
          _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(end) - 1,
                       _mm_shuffle_epi8(lows, load_128_bits(&kCompressToEnd[mask])));
      end -= 2 * _mm_popcnt_u64(mask);
      state = _mm256_blendv_epi8(_mm256_srli_epi32(state, 16), state, has_room);
      const Vector growth =
          _mm256_mullo_epi32(divide(state, frequency), _mm256_sub_epi32(slots, frequency));
      held[k] = _mm256_add_epi32(_mm256_add_epi32(state, _mm256_srli_epi32(entry[k], 16)), growth);
    }
  }
  for (size_t k = 0; k < kVectors; ++k) store_vector(&states[8 * k], held[k]);
  return end;
}

// Decodes with four vectors of states, out of step, so that the loads of one overlap the arithmetic
// of another.
template <auto look_up>
void decode(RansStream& stream, const uint32_t* slots, int precision, const uint16_t* tables,
            size_t n, uint8_t* tokens) {
  if (n < kLanes) return scalar::kTokenKernels.decode(stream, slots, precision, tables, n, tokens);
  const Vector shift = _mm256_set1_epi32(precision),
               slot_bits = _mm256_set1_epi32((1 << precision) - 1);
  Vector states[kVectors];
  alignas(32) Indices indices[kVectors];
  const auto locate = [&](size_t i, size_t k) {
    store_vector(indices[k], _mm256_cvtepu16_epi32(load_128_bits(tables + i + 8 * k)) |
                                 (states[k] & slot_bits));
  };
#pragma GCC unroll 4
  for (size_t k = 0; k < kVectors; ++k) {
    states[k] = load_vector(&stream.states[8 * k]);
    locate(0, k);
  }
  Vector slot = look_up(slots, indices[0]);
  const Bytes input = stream.words;
  size_t i = 0, used = stream.used_bytes;
  for (; i + kLanes <= n && used + 2 * kLanes <= input.size(); i += kLanes) {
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
      const unsigned mask = _mm256_movemask_ps(_mm256_castsi256_ps(is_low));
      const Vector next = _mm256_broadcastsi128_si256(load_128_bits(&input[used]));
      states[k] = _mm256_sllv_epi32(state, is_low & _mm256_set1_epi32(16)) |
                  _mm256_shuffle_epi8(next, load_vector(&kRefillShuffles[mask]));
      used += 2 * _mm_popcnt_u64(mask);
      locate(next_round, k);
      slot = look_up(slots, indices[(k + 1) % kVectors]);
    }
    const Vector packed = _mm256_packus_epi16(_mm256_packus_epi32(found[0], found[1]),
                                              _mm256_packus_epi32(found[2], found[3]));
    store_vector(tokens + i,
                 _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
  for (size_t k = 0; k < kVectors; ++k) store_vector(&stream.states[8 * k], states[k]);
  stream.used_bytes = used;
  scalar::kTokenKernels.decode(stream, slots, precision, tables + i, n - i, tokens + i);
}

constexpr WordTable kBitToTop([](size_t bit) { return 0x8000 >> bit; });

// 32 values of 16 bits, and the functions that make them from their low and high bytes.
struct Words {
  Vector half[2];
};
Words widen(Vector low, Vector high) {
  return {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
}
Words look_up(const WordTable& table, Vector index) {
  return widen(_mm256_shuffle_epi8(load_vector(table.low), index),
               _mm256_shuffle_epi8(load_vector(table.high), index));
}

// Loads 32 tokens as four groups of eight, in the order 0, 2, 1, 3, which widening puts right. The
// extra bits of a group lie within 16 bytes.
Vector load_groups(const uint8_t* tokens) {
  return _mm256_permute4x64_epi64(load_vector(tokens), 0xD8);
}
Vector band_of(Vector token) { return _mm256_srli_epi16(token, 4) & splat(15); }

constexpr size_t kBatchValues = 1024;

// Does `expand` for a multiple of 32 tokens whose loads stay in bounds. It has three short loops,
// since in one loop each step would wait for the one before.
void expand_in_bounds(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
                      uint8_t* tops) {
  const Bands bands = extra.bands;
  const uint8_t* const bytes = extra.bytes.data();
  const Vector fourth_byte =
      _mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B);
  // For each token, where its bits end within its group.
  alignas(32) uint8_t ends[kBatchValues];
  for (size_t i = 0; i < n; i += 32) {
    const Vector count =
        _mm256_shuffle_epi8(load_vector(bands.bits.low), band_of(load_groups(tokens + i)));
    const Vector sums = sums_in_fours(count);
    store_vector(ends + i, _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, fourth_byte)));
  }
  alignas(32) uint64_t begins[kBatchValues / 8];
  uint64_t used = extra.used_bits;
  for (size_t group = 0; group < n / 8; group += 4) {
    for (const size_t k : {0, 2, 1, 3}) {
      begins[group + k] = used;
      used += ends[8 * (group + k) + 7];
    }
  }
  extra.used_bits = used;

  const Vector first_byte = _mm256_setr_epi64x(0, 0x0808080808080808, 0, 0x0808080808080808);
  const Vector bit_to_top = _mm256_set1_epi64x(0x0102040810204080);
  for (size_t i = 0; i < n; i += 32) {
    __builtin_prefetch(tops + 2 * i + kPrefetchBytes);
    const uint64_t* begin = begins + i / 8;
    const Vector token = load_groups(tokens + i), band = band_of(token);
    const Vector phase = _mm256_shuffle_epi8(load_vector(begin), first_byte) & splat(7);
    // A token's window is the byte of its last bit and the one before.
    const Vector last_bit =
        _mm256_add_epi8(_mm256_add_epi8(load_vector(ends + i), splat(-1)), phase);
    const Vector byte = _mm256_srli_epi16(last_bit, 3) & splat(15);
    const Words window = widen(_mm256_add_epi8(byte, splat(-1)), byte);
    const Words to_top = widen(_mm256_shuffle_epi8(bit_to_top, last_bit), Vector{});
    const Words unit = look_up(bands.units, band);
    const Words least = look_up(bands.starts, band), part = widen(token & splat(15), Vector{});
#pragma GCC unroll 2
    for (size_t k = 0; k < 2; ++k) {
      const Vector source = load_halves(bytes + begin[k] / 8, bytes + begin[k + 2] / 8);
      const Vector raised =
          _mm256_mullo_epi16(_mm256_shuffle_epi8(source, window.half[k]), to_top.half[k]);
      const Vector within =
          _mm256_mullo_epi16(part.half[k], unit.half[k]) | _mm256_mulhi_epu16(raised, unit.half[k]);
      const size_t offset = 2 * i + 32 * k;
      store_vector(tops + offset,
                   _mm256_add_epi16(
                       _mm256_add_epi16(load_vector(predicted + offset), least.half[k]), within));
    }
  }
}

// Shifts 32 values right and saturates them to bytes, in the order that `widen` puts right.
Vector narrow(const Words& from, int shift) {
  return _mm256_packus_epi16(_mm256_srli_epi16(from.half[0], shift),
                             _mm256_srli_epi16(from.half[1], shift));
}

// Finds the finest band that holds each of 32 residuals.
Vector finest_bands(const Words& residual, Vector finest) {
  static constexpr WordTable kWidths([](size_t nibble) {
    return std::bit_width(nibble) | (nibble ? std::bit_width(nibble) + 4 : 0) << 8;
  });
  Words centred, distance;
  for (size_t k = 0; k < 2; ++k) {
    const Vector twice = _mm256_add_epi16(residual.half[k], residual.half[k]);
    centred.half[k] = _mm256_add_epi16(residual.half[k], splat16(0x1000));
    distance.half[k] = twice ^ _mm256_srai_epi16(twice, 15);
  }
  // The top bit of an eighth of the distance says that it is not near.
  static_assert(kNear / 8 == 128);
  const Vector coarse = narrow(centred, 13), eighth = narrow(distance, 4);
  const Vector width =
      _mm256_max_epu8(_mm256_shuffle_epi8(load_vector(kWidths.low), eighth),
                      _mm256_shuffle_epi8(load_vector(kWidths.high), band_of(eighth)));
  const Vector index = _mm256_add_epi8(_mm256_add_epi8(coarse, coarse), width);
  return _mm256_blendv_epi8(_mm256_shuffle_epi8(finest, index), coarse, eighth);
}

// Packs the extra bits of each four residuals into 64 bits.
Vector pack_extra_bits(Vector residual, Vector unit, Vector count) {
  const Vector bits = residual & _mm256_sub_epi16(unit, splat16(1));
  const Vector pairs = _mm256_madd_epi16(bits, _mm256_slli_epi32(unit, 16) | _mm256_set1_epi32(1));
  const Vector first_count = _mm256_madd_epi16(count, _mm256_set1_epi64x(0x10001));
  return (pairs & _mm256_set1_epi64x(0xFFFFFFFF)) |
         _mm256_sllv_epi64(_mm256_srli_epi64(pairs, 32), first_count);
}

// Does `tokenise` for a multiple of 32 values, up to kBatchValues.
void tokenise_whole(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted,
                    size_t n, uint16_t* symbols, BitWriter& original) {
  const Bands bands = choice.bands;
  const Vector finest = load_table(choice.finest.data()), last_band = splat(choice.last_band);
  alignas(32) uint64_t fours[kBatchValues / 4], counts[kBatchValues / 4];
  for (size_t i = 0; i < n; i += 32) {
    Words residual, symbol;
    for (size_t k = 0, at = i; k < 2; ++k, at += 16) {
      residual.half[k] =
          _mm256_sub_epi16(load_vector(tops + 2 * at), load_vector(predicted + 2 * at));
      symbol.half[k] = load_vector(symbols + at);
    }
    const Vector table = narrow(symbol, 8);
    const Vector band =
        _mm256_min_epu8(finest_bands(residual, finest), _mm256_add_epi8(last_band, table));
    const Vector bits = _mm256_shuffle_epi8(load_vector(bands.bits.low), band);
    const Words count = widen(bits, Vector{}), unit = look_up(bands.units, band);
    const Words part_to_top = look_up(kBitToTop, _mm256_add_epi8(bits, splat(3)));
    const Words middle = widen(_mm256_slli_epi16(band, 4) | splat(8), table);
#pragma GCC unroll 2
    for (size_t k = 0; k < 2; ++k) {
      const Vector part =
          _mm256_srli_epi16(_mm256_mullo_epi16(residual.half[k], part_to_top.half[k]), 12);
      store_vector(symbols + i + 16 * k, middle.half[k] ^ part);
      store_vector(fours + i / 4 + 4 * k,
                   pack_extra_bits(residual.half[k], unit.half[k], count.half[k]));
      store_vector(counts + i / 4 + 4 * k, _mm256_sad_epu8(count.half[k], Vector{}));
    }
  }
  BitWriter extra = original;
#pragma GCC unroll 2
  for (size_t k = 0; k < n / 4; k += 2) {
    if (counts[k] + counts[k + 1] <= 56) [[likely]] {
      extra.put(fours[k] | fours[k + 1] << counts[k], counts[k] + counts[k + 1]);
    } else {
      extra.put(fours[k], counts[k]);
      extra.put(fours[k + 1], counts[k + 1]);
    }
  }
  original = extra;
}

void tokenise(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted, size_t n,
              uint16_t* symbols, BitWriter& extra) {
  const size_t whole = n - n % 32;
  for (size_t i = 0; i < whole; i += kBatchValues) {
    const size_t count = std::min(whole - i, kBatchValues);
    tokenise_whole(choice, tops + 2 * i, predicted + 2 * i, count, symbols + i, extra);
  }
  scalar::kTokenKernels.tokenise(choice, tops + 2 * whole, predicted + 2 * whole, n - whole,
                                 symbols + whole, extra);
}

void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  size_t i = 0;
  // 32 tokens take at most 36 bytes, and the last group's load goes a little further.
  while (extra.used_bits / 8 + 16 <= extra.bytes.size()) {
    const size_t safe = (extra.bytes.size() - extra.used_bits / 8 - 16) / 36 * 32;
    const size_t count = std::min({(n - i) / 32 * 32, safe, kBatchValues});
    if (count == 0) break;
    expand_in_bounds(tokens + i, count, extra, predicted + 2 * i, tops + 2 * i);
    i += count;
  }
  scalar::kTokenKernels.expand(tokens + i, n - i, extra, predicted + 2 * i, tops + 2 * i);
}

}  // namespace

const TokenKernels kTokenKernels = {measure,  predict,           classify,          restore_tokens,
                                    tokenise, encode<load_each>, decode<load_each>, expand};
const TokenKernels kGatheringTokenKernels = {
    measure, predict, classify, restore_tokens, tokenise, encode<gather>, decode<gather>, expand};

}  // namespace hptio::avx2
HPTIO_END_TARGET
#endif
