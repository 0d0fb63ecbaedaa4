// Byte-shuffle controls, looked up by eight bits of a bitmap. An index with its top bit set gives
// 0.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace hptio {

struct alignas(16) Shuffle {
  uint8_t index[16];
};
using ShuffleTable = std::array<Shuffle, 256>;

// Of 8 symbols, gathers the unmarked ones in the low half and the marked ones in the high half.
inline constexpr ShuffleTable kPartitionShuffles = [] {
  ShuffleTable table{};
  for (unsigned marks = 0; marks < 256; ++marks) {
    int next[] = {0, 8};
    for (uint8_t i = 0; i < 8; ++i) table[marks].index[next[(marks >> i) & 1]++] = i;
  }
  return table;
}();

// kMergeShuffles[0][low byte] + kMergeShuffles[1][high byte] merges 16 symbols: it holds j for the
// j-th from the right run and ~j for the j-th from the left. In the high half both kinds of index
// grow by the number of marks in the low byte, which is why one addition serves.
inline constexpr std::array<ShuffleTable, 2> kMergeShuffles = [] {
  std::array<ShuffleTable, 2> tables{};
  for (unsigned marks = 0; marks < 256; ++marks) {
    int left = 0, right = 0;
    for (int i = 0; i < 8; ++i) {
      const bool marked = (marks >> i) & 1;
      tables[0][marks].index[i] = static_cast<uint8_t>(marked ? right : ~left);
      tables[0][marks].index[i + 8] = static_cast<uint8_t>(std::popcount(marks));
      tables[1][marks].index[i + 8] = static_cast<uint8_t>(marked ? right : ~(left + 8));
      ++(marked ? right : left);
    }
  }
  return tables;
}();

}  // namespace hptio
