#pragma once

#include "kernels/bytes.h"

namespace hptio {

// `before` is the checksum of the bytes that `data` follows.
uint32_t crc32c(Bytes data, uint32_t before = 0);

// Reflected: the top bit is the coefficient of x^0.
constexpr uint32_t crc_times_x(uint32_t remainder) {
  return (remainder >> 1) ^ (remainder & 1 ? 0x82F63B78u : 0);
}

// The factor that moves a value past `bytes` more input. A product gains x^33 on its way.
template <size_t bytes>
constexpr uint32_t kCrcShift = [] {
  uint32_t power = 1u << 31;
  for (size_t i = 33; i < 8 * bytes; ++i) power = crc_times_x(power);
  return power;
}();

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
namespace avx512 {
uint32_t crc32c_update(uint32_t crc, Bytes data);
}

}  // namespace hptio
