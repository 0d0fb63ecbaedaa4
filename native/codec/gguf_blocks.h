// GGUF's types of block: what their numbers mean, and how they are packed into bytes.
#pragma once

#include <string_view>

#include "kernels/bytes.h"

namespace hptio {

// The integers from `least` to `most`. Each is stored plus `zero`, modulo `mask() + 1`.
struct Levels {
  int least = 0, most = 0, zero = 0;

  constexpr int mask() const { return (most - least) | 1; }
  constexpr int integer(int stored) const { return ((stored - zero - least) & mask()) + least; }
};

// The numbers of the blocks in a strip, each kind side by side.
struct BlockNumbers {
  static constexpr size_t kValues = 4096;

  // The scale of each block, and then its minimum if it has one, as the bits of a float16.
  uint16_t halves[2][kValues / 32];
  // In a K-quant: for each block the factors of its groups' scales, then those of their minimums.
  uint8_t factors[kValues / 8];
  alignas(64) uint8_t codes[kValues];
};

struct BlockType {
  std::string_view name;
  size_t values, bytes, group;
  Levels codes, factors = {};
  void (*unpack)(const uint8_t* blocks, size_t count, BlockNumbers& numbers) = nullptr;
  void (*pack)(const BlockNumbers& numbers, size_t count, uint8_t* blocks) = nullptr;

  constexpr size_t groups() const { return values / group; }
  constexpr bool has_minimum() const { return codes.least == 0; }
  constexpr size_t halves() const { return 1 + has_minimum(); }
  constexpr size_t factor_count() const { return groups() > 1 ? groups() * halves() : 0; }
};

std::span<const BlockType> block_types();

}  // namespace hptio
