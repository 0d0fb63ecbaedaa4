// The inner loops of modelled chunks. A 16-bit residual is a token, which says roughly how large it
// is and is entropy-coded, and extra bits, which are noise and are stored as they are.
#pragma once

#include "kernels/bands.h"
#include "kernels/magnitudes.h"

namespace hptio {

// Some neighbours in a row. The scale of each is `row_term` plus the term of its column.
struct Run {
  uint16_t row_term;
  const uint8_t* column_terms;
  size_t n;
};

// Tables are named by multiples of 2^stride_bits.
struct TableChoice {
  int mantissa_bits, last_table, stride_bits;
};

constexpr size_t kTopsAhead = 4096;

constexpr size_t kLanes = 32;
constexpr uint32_t kLeastState = 1 << 16;
constexpr int kMostPrecision = 11;

// For eight marks, the byte shuffle that deals consecutive 16-bit words to the marked lanes.
alignas(32) inline constexpr auto kDealWords = [] {
  std::array<std::array<uint32_t, 8>, 256> shuffles{};
  for (unsigned marks = 0; marks < 256; ++marks) {
    for (unsigned lane = 0, dealt = 0; lane < 8; ++lane)
      shuffles[marks][lane] = marks >> lane & 1 ? 0x80800100 + 0x0202 * dealt++ : 0x80808080;
  }
  return shuffles;
}();

using States = std::array<uint32_t, kLanes>;

// What an encoder needs to know about a token, whose slots begin at `start`.
constexpr uint32_t make_step(uint32_t start, uint32_t frequency) { return start << 16 | frequency; }

// What a decoder needs to know about one of a table's 2^precision slots.
constexpr uint32_t make_slot(uint32_t token, uint32_t frequency, uint32_t place) {
  return place << 20 | token << 12 | frequency;
}

// Both of these read zeros past their end, and go on counting, so that the caller checks only once.
struct Lanes {
  States states;
  Bytes words;
  size_t used_bytes = 0;
};

struct ExtraBits {
  const Bands& bands;
  Bytes bytes;
  size_t used_bits = 0;
};

// How an encoder chooses a residual's band: the finest that holds it, but for a value of table t
// none after `last_band` + t.
struct BandChoice {
  const Bands& bands;
  std::array<uint8_t, 16> finest;
  uint8_t last_band;
};

// Writes up to 8 bytes past the last bit.
struct BitWriter {
  uint8_t* next;
  uint64_t pending = 0, held = 0;

  // At most 56 bits.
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

// `bases`, `predicted` and `tops` are 16-bit words at any alignment.
struct TokenKernels {
  // `magnitudes_of` into `row`, and then `add_to_columns`.
  float (*measure)(Relative relative, const uint8_t* tops, const uint8_t* bases, size_t n,
                   float* row, float* columns);
  // The whole octaves of a scale are the prediction, and its quarters choose the table.
  void (*predict)(const Run& run, const TableChoice& choice, uint16_t* tables, uint8_t* predicted);
  // A change of one size is more steps where the base is small, so the table is chosen by the
  // base's exponent less the scale.
  void (*classify)(const Run& run, const TableChoice& choice, const uint8_t* bases,
                   uint16_t* tables);
  // For tokens that are stored less their table, which must fit a byte: `classify`, and add that.
  void (*restore_tokens)(const Run& run, const TableChoice& choice, const uint8_t* bases,
                         const uint8_t* symbols, uint8_t* tokens);
  // Each symbol is its table times kTokens at first, and gains the token of top less prediction.
  void (*tokenise)(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted,
                   size_t n, uint16_t* symbols, BitWriter& extra);
  // Writes words backwards from `end`, at most 2n + 16 bytes, and returns where they begin.
  // `precision` is at least 11.
  uint8_t* (*encode)(States& states, const uint32_t* steps, int precision, const uint16_t* symbols,
                     size_t n, uint8_t* end);
  // Token i comes from lane i % kLanes, and from the table that starts at slot `tables[i]`.
  void (*decode)(Lanes& lanes, const uint32_t* slots, int precision, const uint16_t* tables,
                 size_t n, uint8_t* tokens);
  // Adds each residual to its prediction. `tops` may be `predicted`. What follows them is
  // prefetched, kTopsAhead bytes on, since the arithmetic here hides the wait.
  void (*expand)(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
                 uint8_t* tops);
};

// Those of the active instruction set.
const TokenKernels& token_kernels();

namespace scalar {
extern const TokenKernels kTokenKernels;
}
namespace neon {
extern const TokenKernels kTokenKernels;
}
namespace avx2 {
extern const TokenKernels kTokenKernels, kGatheringTokenKernels;
}
namespace avx512 {
TokenKernels token_kernels_over(TokenKernels narrower);
}

}  // namespace hptio
