// Copies between arrays of any layout.
#pragma once

#include <vector>

#include "kernels/bytes.h"

namespace hptio {

// One axis of a copy.
struct CopyAxis {
  ptrdiff_t length, to_stride, from_stride;  // Strides are in bytes.
};

// Copies items of 1, 2, 4, 8 or 16 bytes, reversing the bytes of each if `swap` (up to 8 bytes).
// The arrays are either disjoint or the very same.
void copy_strided(uint8_t* to, const uint8_t* from, std::vector<CopyAxis> axes, size_t item_bytes,
                  bool swap);

}  // namespace hptio
