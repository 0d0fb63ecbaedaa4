#include "kernels/pick.h"

#include <array>

#include "kernels/isa.h"

namespace hptio {
namespace {

constexpr auto kTable = [] {
  std::array<Picking, 256> table{};
  for (unsigned marks = 0; marks < 256; ++marks) {
    for (uint16_t lane = 0, found = 0; lane < 8; ++lane) {
      if (!(marks >> lane & 1)) continue;
      table[marks].shuffle[found] = static_cast<uint16_t>(0x0100 + 0x0202 * lane);
      table[marks].places[found++] = lane;
    }
  }
  return table;
}();

}  // namespace

constinit const std::span<const Picking, 256> kPickings = kTable;

size_t scalar::pick_small(const uint8_t* words, size_t first, size_t n, uint16_t limit,
                          uint16_t* picked, uint16_t* places) {
  size_t found = 0;
  for (size_t i = first; i < n; ++i) {
    const auto word = load<uint16_t>(words + 2 * i);
    picked[found] = word;
    places[found] = static_cast<uint16_t>(i);
    found += (word & 0x7FFF) < limit;
  }
  return found;
}

size_t pick_small(const uint8_t* words, size_t n, uint16_t limit, uint16_t* picked,
                  uint16_t* places) {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx512)) return avx512::pick_small(words, n, limit, picked, places);
  if (may_use(Isa::kAvx2)) return avx2::pick_small(words, n, limit, picked, places);
#elif defined(__aarch64__)
  if (may_use(Isa::kNeon)) return neon::pick_small(words, n, limit, picked, places);
#endif
  return scalar::pick_small(words, 0, n, limit, picked, places);
}

size_t scalar::pick_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set,
                          uint8_t* picked) {
  size_t found = 0;
  for (size_t i = 0; i < n; ++i) {
    picked[found] = bytes[i];
    found += set[bytes[i]];
  }
  return found;
}

size_t pick_bytes(const uint8_t* bytes, size_t n, const std::bitset<256>& set, uint8_t* picked) {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx2)) return avx2::pick_bytes(bytes, n, set, picked);
#endif
  return scalar::pick_bytes(bytes, n, set, picked);
}

}  // namespace hptio
