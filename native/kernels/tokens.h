// The inner loops of modelled chunks. The top 16 bits of each float (its "top") are a prediction
// plus a residual. A residual is split into a token, which says roughly how large it is and is
// coded with rANS, and extra bits, which are noise and are stored as they are. Each value has one
// of several frequency tables, chosen by the scale of its row and column.
//
// The high nibble of a token names a band of residuals, and its low nibble one of the band's 16
// equal parts. The extra bits say where in that part the residual lies.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/bytes.h"

namespace hptio {

constexpr size_t kTokens = 256;
// How far from their middle the finer bands reach.
constexpr unsigned kNear = 1024;

// A table of 16 values of 16 bits, laid out for byte shuffles: the low bytes and the high bytes
// apart, and twice each.
struct WordTable {
  uint8_t low[32], high[32];

  constexpr explicit WordTable(auto entry) {
    for (size_t i = 0; i < 32; ++i) {
      low[i] = static_cast<uint8_t>(entry(i % 16));
      high[i] = static_cast<uint8_t>(entry(i % 16) >> 8);
    }
  }
};

// A range of residuals: 16 parts of 2^extra_bits each, around `middle`.
struct Band {
  int middle, extra_bits;
};

// The 16 bands that tokens can name. The first eight cover all residuals. Each later one refines
// those before it, around 0 or, for a change of sign, around 0x8000. No part has over 9 extra bits,
// so those always lie within two bytes.
class Bands {
 public:
  constexpr explicit Bands(std::array<Band, 8> finer)
      : bits([=](size_t b) { return band(finer, b).extra_bits; }),
        units([=](size_t b) { return 1 << band(finer, b).extra_bits; }),
        starts([=](size_t b) { return band(finer, b).middle - (8 << band(finer, b).extra_bits); }) {
  }

  unsigned extra_bits(uint8_t token) const { return bits.low[token >> 4]; }

  // Returns the token's residual if its extra bits are all zero.
  uint16_t lowest_residual(uint8_t token) const {
    const int start = starts.high[token >> 4] << 8 | starts.low[token >> 4];
    return static_cast<uint16_t>(start + ((token & 15) << extra_bits(token)));
  }

  // Lists, among the first `count` bands, the finest that holds a residual within kNear of 0 or of
  // 0x8000. The index is the bit width of an eighth of that distance, plus 8 for 0x8000.
  constexpr std::array<uint8_t, 16> finest(size_t count) const {
    std::array<uint8_t, 16> original_choice{};
    for (size_t index = 0; index < original_choice.size(); ++index) {
      const size_t farthest = index / 8 * 0x8000 + (8 << index % 8) - 1;
      for (uint8_t b = 0; b < count; ++b) {
        const size_t start = starts.high[b] << 8 | starts.low[b];
        if ((farthest - start) % 0x10000 < size_t{16} << bits.low[b]) original_choice[index] = b;
      }
    }
    return original_choice;
  }

  // For each band: its number of extra bits, the width of a part, and its lowest residual.
  WordTable bits, units, starts;

 private:
  static constexpr Band band(std::array<Band, 8> finer, size_t number) {
    return number < 8 ? Band{static_cast<int>(0x2000 * number), 9} : finer[number - 8];
  }
};

// The bands of tokens that are coded with rANS, and of those that are stored as planes.
inline constexpr Bands kRansBands(
    {{{0, 7}, {0x8000, 7}, {0, 5}, {0x8000, 5}, {0, 4}, {0, 3}, {0, 2}, {0, 0}}});
inline constexpr Bands kPlaneBands(
    {{{0x8000, 7}, {0, 7}, {0, 6}, {0, 5}, {0, 4}, {0, 3}, {0, 2}, {0, 0}}});

// Converts the tops of floats of any format to float32 magnitudes, as multiples of 2^exponent. They
// are clamped, so that none is zero or infinite.
struct MagnitudeRange {
  static constexpr int kReachInOctaves = 24;

  MagnitudeRange(int exponent, int mantissa_bits)
      : least(static_cast<int16_t>(std::max((exponent - kReachInOctaves) << mantissa_bits, 0))),
        most(static_cast<int16_t>(std::min((exponent + kReachInOctaves) << mantissa_bits, 0x7FFF))),
        shift(23 - mantissa_bits),
        bias(static_cast<uint32_t>(127 - exponent) << 23) {}

  // Returns the bits of the magnitude. Clamps in 16 bits, which every instruction set can
  // vectorise.
  [[gnu::always_inline]] uint32_t bits(int16_t top) const {
    const auto code = static_cast<int16_t>(top & 0x7FFF);
    const int16_t raised = code < least ? least : code;
    return (uint32_t{static_cast<uint16_t>(raised > most ? most : raised)} << shift) + bias;
  }

  int16_t least, most;
  int shift;
  uint32_t bias;
};

constexpr float kMinChange = 1.0f / (1 << MagnitudeRange::kReachInOctaves);

// Fills `row` with the magnitudes of `n` tops, or with those of their changes from `bases`.
[[gnu::always_inline]] inline void magnitudes_of(const MagnitudeRange range, const uint8_t* tops,
                                                 const uint8_t* bases, size_t n,
                                                 float* __restrict row) {
  if (bases) {
    for (size_t i = 0; i < n; ++i) {
      const auto top = load<int16_t>(tops + 2 * i), base = load<int16_t>(bases + 2 * i);
      const uint32_t sign_change =
          static_cast<uint32_t>(static_cast<int16_t>(top ^ base)) & 1u << 31;
      row[i] = kMinChange + std::abs(std::bit_cast<float>(range.bits(top)) -
                                     std::bit_cast<float>(range.bits(base) | sign_change));
    }
  } else {
    for (size_t i = 0; i < n; ++i)
      row[i] = std::bit_cast<float>(range.bits(load<int16_t>(tops + 2 * i)));
  }
}

// Returns the mean of a row's magnitudes, and adds each, divided by that mean, to its column. The
// order of operations is fixed, so that all instruction sets round alike.
[[gnu::always_inline]] inline float add_to_columns(const float* __restrict row, size_t n,
                                                   float* __restrict columns) {
  constexpr size_t kSums = 32;
  float sums[kSums] = {}, total = 0;
  const size_t whole = n - n % kSums;
  for (size_t i = 0; i < whole; i += kSums) {
    for (size_t k = 0; k < kSums; ++k) sums[k] += row[i + k];
  }
  for (size_t i = whole; i < n; ++i) total += row[i];
  for (size_t k = 0; k < 8; ++k) total += (sums[k] + sums[k + 8]) + (sums[k + 16] + sums[k + 24]);
  const float mean = total / static_cast<float>(n), weight = 1 / mean;
  for (size_t i = 0; i < n; ++i) columns[i] += row[i] * weight;
  return mean;
}

// Consecutive values of one row. The scale of each is `row_term` plus the term of its column, in
// quarters of an octave.
struct RowSegment {
  uint16_t row_term;
  const uint8_t* column_terms;
  size_t n;
};

// How a value's frequency table is chosen. Table t is given as `t << stride_bits`.
struct TableChoice {
  int mantissa_bits, last_table, stride_bits;
};

// How many bytes ahead `expand` prefetches its output.
constexpr size_t kPrefetchBytes = 4096;

// rANS runs this many states side by side, each on every 32nd token. A table has 2^precision slots.
constexpr size_t kLanes = 32;
constexpr uint32_t kMinState = 1 << 16;
constexpr int kMaxPrecision = 11;

// For each mask of eight bits, the byte shuffle that hands consecutive 16-bit words to the selected
// lanes.
alignas(32) inline constexpr auto kRefillShuffles = [] {
  std::array<std::array<uint32_t, 8>, 256> shuffles{};
  for (unsigned mask = 0; mask < 256; ++mask) {
    for (unsigned lane = 0, dealt = 0; lane < 8; ++lane)
      shuffles[mask][lane] = mask >> lane & 1 ? 0x80800100 + 0x0202 * dealt++ : 0x80808080;
  }
  return shuffles;
}();

using RansStates = std::array<uint32_t, kLanes>;

// Packs what an encoder needs to know about a token, whose slots begin at `start`.
constexpr uint32_t make_encoder_entry(uint32_t start, uint32_t frequency) {
  return start << 16 | frequency;
}

// Packs what a decoder needs to know about a slot: its token, and its place among that token's.
constexpr uint32_t make_slot(uint32_t token, uint32_t frequency, uint32_t place) {
  return place << 20 | token << 12 | frequency;
}

// A decoder's position in a stream of rANS words. Past the end it reads zeros and goes on counting,
// so that the caller checks only once.
struct RansStream {
  RansStates states;
  Bytes words;
  size_t used_bytes = 0;
};

// The same for a stream of extra bits.
struct ExtraBits {
  const Bands& bands;
  Bytes bytes;
  size_t used_bits = 0;
};

// How an encoder chooses a residual's band: the finest that holds it, but for a value of table t at
// most `last_band` + t.
struct BandChoice {
  const Bands& bands;
  std::array<uint8_t, 16> finest;
  uint8_t last_band;
};

// Appends bits to memory. It may overwrite 8 bytes past the last bit.
struct BitWriter {
  uint8_t* next;
  uint64_t pending = 0, held = 0;

  // Appends at most 56 bits.
  void put(uint64_t bits, uint64_t count) {
    pending |= bits << held;
    held += count;
    store(next, pending);
    next += held / 8;
    pending >>= held & 56;
    held %= 8;
  }
  uint8_t* end() const { return next + (held > 0); }
};

// The kernels of one instruction set. `bases`, `predicted` and `tops` are 16-bit values at any
// alignment.
struct TokenKernels {
  // Runs `magnitudes_of` into `row`, and then `add_to_columns`.
  float (*measure)(MagnitudeRange range, const uint8_t* tops, const uint8_t* bases, size_t n,
                   float* row, float* columns);
  // Predicts values without a base. The whole octaves of a scale are the prediction, and its
  // quarters choose the table.
  void (*predict)(const RowSegment& segment, const TableChoice& choice, uint16_t* tables,
                  uint8_t* predicted);
  // Chooses the tables of values with a base, by the base's exponent less the scale. A change of a
  // given size makes a larger residual where the base is small.
  void (*classify)(const RowSegment& segment, const TableChoice& choice, const uint8_t* bases,
                   uint16_t* tables);
  // Runs `classify`, and adds each table to its symbol. This is for tokens that are stored as
  // planes, less their table.
  void (*restore_tokens)(const RowSegment& segment, const TableChoice& choice, const uint8_t* bases,
                         const uint8_t* symbols, uint8_t* tokens);
  // Splits each top less its prediction into a token and extra bits. Each symbol comes in as its
  // table times kTokens, and the token is added to it.
  void (*tokenise)(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted,
                   size_t n, uint16_t* symbols, BitWriter& extra);
  // Codes symbols with rANS. Writes at most 2n + 16 bytes backwards from `end`, and returns where
  // they begin. `precision` is at least 11.
  uint8_t* (*encode)(RansStates& states, const uint32_t* entries, int precision,
                     const uint16_t* symbols, size_t n, uint8_t* end);
  // Decodes tokens with rANS. Token i uses lane i % kLanes, and the table that starts at slot
  // `tables[i]`.
  void (*decode)(RansStream& stream, const uint32_t* slots, int precision, const uint16_t* tables,
                 size_t n, uint8_t* tokens);
  // Undoes `tokenise`: adds each residual to its prediction. `tops` may be `predicted`.
  void (*expand)(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
                 uint8_t* tops);
};

// Returns the kernels of the active instruction set.
const TokenKernels& token_kernels();

namespace scalar {
extern const TokenKernels kTokenKernels;
}

namespace avx2 {
extern const TokenKernels kTokenKernels, kGatheringTokenKernels;
}

// NEON has only some kernels of its own, which it puts into the portable table.
namespace neon {
TokenKernels with_own_kernels(TokenKernels kernels);
}

}  // namespace hptio
