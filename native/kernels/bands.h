// What a token stands for. Its high half names a band of residuals, and its low half one of the
// band's 16 equal parts. Extra bits say where in that part the residual lies.
#pragma once

#include <array>

#include "kernels/bytes.h"

namespace hptio {

constexpr size_t kTokens = 256;
// How far the finer bands reach.
constexpr unsigned kNear = 1024;

// A table of 16 words, as their low bytes and their high bytes, twice each.
struct WordTable {
  uint8_t low[32], high[32];

  constexpr explicit WordTable(auto entry) {
    for (size_t i = 0; i < 32; ++i) {
      low[i] = static_cast<uint8_t>(entry(i % 16));
      high[i] = static_cast<uint8_t>(entry(i % 16) >> 8);
    }
  }
};

struct Band {
  int middle, extra_bits;
};

// The first eight cover everything. Each later one refines those before it, around 0 or, for a
// change of sign, around 0x8000. No part has over 9 bits, which always lie within two bytes.
class Bands {
 public:
  constexpr explicit Bands(std::array<Band, 8> finer)
      : bits([=](size_t b) { return band(finer, b).extra_bits; }),
        units([=](size_t b) { return 1 << band(finer, b).extra_bits; }),
        starts([=](size_t b) { return band(finer, b).middle - (8 << band(finer, b).extra_bits); }) {
  }

  unsigned extra_bits(uint8_t token) const { return bits.low[token >> 4]; }

  // The residual whose extra bits are all zero.
  uint16_t least_residual(uint8_t token) const {
    const int start = starts.high[token >> 4] << 8 | starts.low[token >> 4];
    return static_cast<uint16_t>(start + ((token & 15) << extra_bits(token)));
  }

  // Of the first `count` bands, the finest that holds a residual within kNear of 0 or of 0x8000.
  // The index is the bit width of an eighth of that distance, plus 8 for 0x8000.
  constexpr std::array<uint8_t, 16> finest(size_t count) const {
    std::array<uint8_t, 16> chosen{};
    for (size_t index = 0; index < chosen.size(); ++index) {
      const size_t farthest = index / 8 * 0x8000 + (8 << index % 8) - 1;
      for (uint8_t b = 0; b < count; ++b) {
        const size_t start = starts.high[b] << 8 | starts.low[b];
        if ((farthest - start) % 0x10000 < size_t{16} << bits.low[b]) chosen[index] = b;
      }
    }
    return chosen;
  }

  WordTable bits, units, starts;

 private:
  static constexpr Band band(std::array<Band, 8> finer, size_t number) {
    return number < 8 ? Band{static_cast<int>(0x2000 * number), 9} : finer[number - 8];
  }
};

// For tokens that are coded with rANS, and for those that are stored as planes.
inline constexpr Bands kRansBands(
    {{{0, 7}, {0x8000, 7}, {0, 5}, {0x8000, 5}, {0, 4}, {0, 3}, {0, 2}, {0, 0}}});
inline constexpr Bands kPlaneBands(
    {{{0x8000, 7}, {0, 7}, {0, 6}, {0, 5}, {0, 4}, {0, 3}, {0, 2}, {0, 0}}});

}  // namespace hptio
