// Picks the 16-bit floats of small magnitude out of a run, or the bytes of a set.
#pragma once

#include <bitset>

#include "kernels/bytes.h"

namespace hptio {

// A kernel may write this many entries past those that it picks.
constexpr size_t kPickSlack = 32;

// Of `n` words at any alignment, at most 65,536, lists those that without their top bit are below
// `limit`, and their places. `limit` is below 32,768. Returns their number.
size_t pick_small(const uint8_t* words, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places);

// Lists those of `n` bytes that are in the set, and returns their number.
size_t pick_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set, uint8_t* picked);

// The portable one starts at word `first`, so that it can finish for the others.
namespace scalar {
size_t pick_small(const uint8_t* words, size_t first, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places);
decltype(hptio::pick_bytes) pick_bytes;
}  // namespace scalar
namespace neon {
decltype(hptio::pick_small) pick_small;
}
namespace avx2 {
decltype(hptio::pick_bytes) pick_bytes;
decltype(hptio::pick_small) pick_small;
}  // namespace avx2
namespace avx512 {
decltype(hptio::pick_small) pick_small;
}

// For eight marks, the byte shuffle that brings the marked words to the front, and their numbers.
struct alignas(32) Picking {
  uint16_t shuffle[8], places[8];
};
extern const std::span<const Picking, 256> kPickings;

}  // namespace hptio
