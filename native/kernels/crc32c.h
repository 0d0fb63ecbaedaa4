#pragma once

#include "kernels/bytes.h"

namespace hptio {

uint32_t crc32c(Bytes data);

// Reflected: the top bit is the coefficient of x^0.
constexpr uint32_t crc_times_x(uint32_t remainder) {
  return (remainder >> 1) ^ (remainder & 1 ? 0x82F63B78u : 0);
}

// These advance the register, without the inversions before and after.
namespace scalar {
uint32_t crc32c_update(uint32_t crc, Bytes data);
}
namespace neon {
uint32_t crc32c_update(uint32_t crc, Bytes data);
}
namespace avx2 {
uint32_t crc32c_update(uint32_t crc, Bytes data);
}

}  // namespace hptio
