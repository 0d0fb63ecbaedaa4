#if defined(__aarch64__)
#include "kernels/crc32c.h"

namespace hptio::neon {
namespace {

// In assembly, since compilers disagree on how the intrinsic is enabled for one function.
uint32_t step(uint32_t crc, uint64_t word) {
  asm(".arch_extension crc\n crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  return crc;
}

}  // namespace

uint32_t crc32c_update(uint32_t crc, Bytes data) {
  for (; data.size() >= 8; data = data.subspan(8)) crc = step(crc, load<uint64_t>(data.data()));
  return scalar::crc32c_update(crc, data);
}

}  // namespace hptio::neon
#endif
