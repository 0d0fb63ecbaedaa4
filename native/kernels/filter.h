// Kernels that copy out those elements of an array that meet a condition.
#pragma once

#include <bitset>

#include "kernels/bytes.h"

namespace hptio {

// A kernel may write this many entries past the last one that it keeps.
constexpr size_t kFilterSlack = 32;

// Lists the 16-bit floats whose bits without the sign are below `limit`, and their indices. Returns
// how many there are. `values` may have any alignment, `n` is at most 65,536, and `limit` is below
// 32,768.
size_t filter_small(const uint8_t* values, size_t n, uint16_t limit, uint16_t* kept,
                    uint16_t* indices);

// Lists the bytes that are in `set`, and returns how many there are.
size_t filter_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set, uint8_t* kept);

}  // namespace hptio
