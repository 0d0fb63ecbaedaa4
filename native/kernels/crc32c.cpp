#include "kernels/crc32c.h"

#include <array>

#include "kernels/isa.h"

namespace hptio {
namespace {

// kTables[k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = crc_times_x(remainder);
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

uint32_t scalar::crc32c_update(uint32_t crc, Bytes data) {
  for (; data.size() >= 8; data = data.subspan(8)) {
    const uint64_t word = load<uint64_t>(data.data()) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) crc ^= kTables[7 - i][(word >> (8 * i)) & 255];
  }
  for (uint8_t byte : data) crc = (crc >> 8) ^ kTables[0][(crc ^ byte) & 255];
  return crc;
}

uint32_t crc32c(Bytes data, uint32_t before) {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx512)) return ~avx512::crc32c_update(~before, data);
  if (may_use(Isa::kAvx2)) return ~avx2::crc32c_update(~before, data);
#elif defined(__aarch64__)
  if (may_use(Isa::kNeon)) return ~neon::crc32c_update(~before, data);
#endif
  return ~scalar::crc32c_update(~before, data);
}

}  // namespace hptio
