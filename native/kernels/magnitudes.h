// How large the values of a row are, or their changes. The order of operations is fixed, so that
// all instruction sets round alike.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/bytes.h"

namespace hptio {

// The top 16 bits of floats of any format as float32, relative to 2^exponent and never zero or
// infinite.
struct Relative {
  static constexpr int kReachInOctaves = 24;

  Relative(int exponent, int mantissa_bits)
      : least(static_cast<int16_t>(std::max((exponent - kReachInOctaves) << mantissa_bits, 0))),
        most(static_cast<int16_t>(std::min((exponent + kReachInOctaves) << mantissa_bits, 0x7FFF))),
        shift(23 - mantissa_bits),
        bias(static_cast<uint32_t>(127 - exponent) << 23) {}

  // Without its sign. Clamped in 16 bits, which every instruction set can do as vectors.
  [[gnu::always_inline]] uint32_t bits(int16_t top) const {
    const auto code = static_cast<int16_t>(top & 0x7FFF);
    const int16_t raised = code < least ? least : code;
    return (uint32_t{static_cast<uint16_t>(raised > most ? most : raised)} << shift) + bias;
  }

  int16_t least, most;
  int shift;
  uint32_t bias;
};

constexpr float kLeastChange = 1.0f / (1 << Relative::kReachInOctaves);

// Of `n` tops, or of their changes if there are `bases`.
[[gnu::always_inline]] inline void magnitudes_of(const Relative relative, const uint8_t* tops,
                                                 const uint8_t* bases, size_t n,
                                                 float* __restrict row) {
  if (bases) {
    for (size_t i = 0; i < n; ++i) {
      const auto top = load<int16_t>(tops + 2 * i), base = load<int16_t>(bases + 2 * i);
      const uint32_t turned = static_cast<uint32_t>(static_cast<int16_t>(top ^ base)) & 1u << 31;
      row[i] = kLeastChange + std::abs(std::bit_cast<float>(relative.bits(top)) -
                                       std::bit_cast<float>(relative.bits(base) | turned));
    }
  } else {
    for (size_t i = 0; i < n; ++i)
      row[i] = std::bit_cast<float>(relative.bits(load<int16_t>(tops + 2 * i)));
  }
}

// Returns the mean of the magnitudes, and adds each, as a multiple of that, to its column.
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

}  // namespace hptio
