// An input of the fuzzer is this header, a chunk to decode or values to encode, and their base.
#pragma once

#include <cstdint>

namespace hptio {

struct FuzzHeader {
  uint32_t raw_bytes;
  uint16_t columns, first;
  // Of each flag, only the lowest bit counts.
  uint8_t encodes, over_base, thorough, width;
  uint16_t mantissa_bits;
  uint8_t is_sparse;
  // Then `columns` is the type of block, `width` that of the values, and `first` the lead.
  uint8_t is_quantised = false;
};

}  // namespace hptio
