// GGUF's block types: what the numbers in a block mean, and how they are packed into bytes.
//
// A block has a small integer, its code, for each value, and a float16 scale. Some types also have
// a float16 minimum. In a K-quant, the values form groups, whose scales and minimums are integer
// factors times those of the block.
#pragma once

#include <string_view>

#include "kernels/bytes.h"

namespace hptio {

// A range of integers, from `min` to `max`. Each is stored plus `zero`, modulo `mask() + 1`.
struct Levels {
  int min = 0, max = 0, zero = 0;

  constexpr int mask() const { return (max - min) | 1; }
  constexpr int integer(int stored) const { return ((stored - zero - min) & mask()) + min; }
};

// The unpacked numbers of a strip of blocks, each kind side by side.
struct BlockNumbers {
  static constexpr size_t kValues = 4096;

  // The scale of each block, and then its minimum if it has one, as the bits of a float16.
  uint16_t float16s[2][kValues / 32];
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
  constexpr bool has_minimum() const { return codes.min == 0; }
  constexpr size_t float16_count() const { return 1 + has_minimum(); }
  constexpr size_t factor_count() const { return groups() > 1 ? groups() * float16_count() : 0; }
};

// Lists the types that the quantised codec supports.
std::span<const BlockType> block_types();

}  // namespace hptio
