// Between residuals, and their tokens and extra bits.
#if defined(__x86_64__)
#include "kernels/tokens_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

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

constexpr size_t kMostAtOnce = 1024;

// Three short loops, since in one each step would wait for the one before.
void expand_in_bounds(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
                      uint8_t* tops) {
  const Bands bands = extra.bands;
  const uint8_t* const bytes = extra.bytes.data();
  const Vector fourth_byte =
      _mm256_setr_epi32(-1, 0x03030303, -1, 0x0B0B0B0B, -1, 0x03030303, -1, 0x0B0B0B0B);
  // For each token, where its bits end within its group.
  alignas(32) uint8_t ends[kMostAtOnce];
  for (size_t i = 0; i < n; i += 32) {
    const Vector count =
        _mm256_shuffle_epi8(load32(bands.bits.low), band_of(load_groups(tokens + i)));
    const Vector sums = sums_in_fours(count);
    store32(ends + i, _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, fourth_byte)));
  }
  alignas(32) uint64_t begins[kMostAtOnce / 8];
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
    __builtin_prefetch(tops + 2 * i + kTopsAhead);
    const uint64_t* begin = begins + i / 8;
    const Vector token = load_groups(tokens + i), band = band_of(token);
    const Vector phase = _mm256_shuffle_epi8(load32(begin), first_byte) & splat(7);
    // A token's window is the byte of its last bit and the one before.
    const Vector last_bit = _mm256_add_epi8(_mm256_add_epi8(load32(ends + i), splat(-1)), phase);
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
      store32(
          tops + offset,
          _mm256_add_epi16(_mm256_add_epi16(load32(predicted + offset), least.half[k]), within));
    }
  }
}

// 32 words, shifted down, as bytes of at most 255, in the order that `widen` puts right.
Vector narrow(const Words& from, int shift) {
  return _mm256_packus_epi16(_mm256_srli_epi16(from.half[0], shift),
                             _mm256_srli_epi16(from.half[1], shift));
}

Vector finest_bands(const Words& residual, Vector finest) {
  static constexpr WordTable kWidths([](size_t nibble) {
    return std::bit_width(nibble) | (nibble ? std::bit_width(nibble) + 4 : 0) << 8;
  });
  Words centred, distance;
  for (size_t k = 0; k < 2; ++k) {
    const Vector twice = _mm256_add_epi16(residual.half[k], residual.half[k]);
    centred.half[k] = _mm256_add_epi16(residual.half[k], words(0x1000));
    distance.half[k] = twice ^ _mm256_srai_epi16(twice, 15);
  }
  // The top bit of an eighth of the distance says that it is not near.
  static_assert(kNear / 8 == 128);
  const Vector coarse = narrow(centred, 13), eighth = narrow(distance, 4);
  const Vector width = _mm256_max_epu8(_mm256_shuffle_epi8(load32(kWidths.low), eighth),
                                       _mm256_shuffle_epi8(load32(kWidths.high), band_of(eighth)));
  const Vector index = _mm256_add_epi8(_mm256_add_epi8(coarse, coarse), width);
  return _mm256_blendv_epi8(_mm256_shuffle_epi8(finest, index), coarse, eighth);
}

// The extra bits of each four residuals, closed up in 64 bits.
Vector close_up(Vector residual, Vector unit, Vector count) {
  const Vector bits = residual & _mm256_sub_epi16(unit, words(1));
  const Vector pairs = _mm256_madd_epi16(bits, _mm256_slli_epi32(unit, 16) | _mm256_set1_epi32(1));
  const Vector first_count = _mm256_madd_epi16(count, _mm256_set1_epi64x(0x10001));
  return (pairs & _mm256_set1_epi64x(0xFFFFFFFF)) |
         _mm256_sllv_epi64(_mm256_srli_epi64(pairs, 32), first_count);
}

void tokenise_whole(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted,
                    size_t n, uint16_t* symbols, BitWriter& given) {
  const Bands bands = choice.bands;
  const Vector finest = load_table(choice.finest.data()), last_band = splat(choice.last_band);
  alignas(32) uint64_t fours[kMostAtOnce / 4], counts[kMostAtOnce / 4];
  for (size_t i = 0; i < n; i += 32) {
    Words residual, symbol;
    for (size_t k = 0, at = i; k < 2; ++k, at += 16) {
      residual.half[k] = _mm256_sub_epi16(load32(tops + 2 * at), load32(predicted + 2 * at));
      symbol.half[k] = load32(symbols + at);
    }
    const Vector table = narrow(symbol, 8);
    const Vector band =
        _mm256_min_epu8(finest_bands(residual, finest), _mm256_add_epi8(last_band, table));
    const Vector bits = _mm256_shuffle_epi8(load32(bands.bits.low), band);
    const Words count = widen(bits, Vector{}), unit = look_up(bands.units, band);
    const Words part_to_top = look_up(kBitToTop, _mm256_add_epi8(bits, splat(3)));
    const Words middle = widen(_mm256_slli_epi16(band, 4) | splat(8), table);
#pragma GCC unroll 2
    for (size_t k = 0; k < 2; ++k) {
      const Vector part =
          _mm256_srli_epi16(_mm256_mullo_epi16(residual.half[k], part_to_top.half[k]), 12);
      store32(symbols + i + 16 * k, middle.half[k] ^ part);
      store32(fours + i / 4 + 4 * k, close_up(residual.half[k], unit.half[k], count.half[k]));
      store32(counts + i / 4 + 4 * k, _mm256_sad_epu8(count.half[k], Vector{}));
    }
  }
  BitWriter extra = given;
#pragma GCC unroll 2
  for (size_t k = 0; k < n / 4; k += 2) {
    if (counts[k] + counts[k + 1] <= 56) [[likely]] {
      extra.put(fours[k] | fours[k + 1] << counts[k], counts[k] + counts[k + 1]);
    } else {
      extra.put(fours[k], counts[k]);
      extra.put(fours[k + 1], counts[k + 1]);
    }
  }
  given = extra;
}

}  // namespace

void tokenise(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted, size_t n,
              uint16_t* symbols, BitWriter& extra) {
  size_t i = 0;
  for (size_t count; (count = std::min((n - i) / 32 * 32, kMostAtOnce)) > 0; i += count)
    tokenise_whole(choice, tops + 2 * i, predicted + 2 * i, count, symbols + i, extra);
  scalar::kTokenKernels.tokenise(choice, tops + 2 * i, predicted + 2 * i, n - i, symbols + i,
                                 extra);
}

void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  size_t i = 0;
  // 32 tokens take at most 36 bytes, and the last group's load goes a little further.
  while (extra.used_bits / 8 + 16 <= extra.bytes.size()) {
    const size_t safe = (extra.bytes.size() - extra.used_bits / 8 - 16) / 36 * 32;
    const size_t count = std::min({(n - i) / 32 * 32, safe, kMostAtOnce});
    if (count == 0) break;
    expand_in_bounds(tokens + i, count, extra, predicted + 2 * i, tops + 2 * i);
    i += count;
  }
  scalar::kTokenKernels.expand(tokens + i, n - i, extra, predicted + 2 * i, tops + 2 * i);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
