// The CRC32C checksum, which guards each chunk and index of an .hpt file.
#pragma once

#include "kernels/bytes.h"

namespace hptio {

// Computes the checksum of `data`. To continue a checksum, pass that of the earlier bytes.
uint32_t crc32c(Bytes data, uint32_t before = 0);

}  // namespace hptio
