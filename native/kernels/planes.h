// The inner loops of the weights codec, which works on planes: byte k of every value in a block.
#pragma once

#include <array>

#include "kernels/bytes.h"

namespace hptio {

// Kernels may read and write this far past the end of a run of symbols. They never overrun a
// bitmap that they read, the values, or a plane that they join.
constexpr size_t kPlaneSlack = 128;
constexpr size_t kMaxWidth = 8;
constexpr int kMaxDigitBits = 4;

using Histogram = std::array<uint32_t, 256>;
using ByteMap = std::array<uint8_t, 256>;

struct ValueLayout {
  size_t width;  // 1, 2, 4 or 8 bytes
  // Exchange the top bits of the top two bytes: the sign leaves, and the exponent fills a plane.
  bool move_sign;
};

// Bit i of a bitmap is bit i % 8 of its byte i / 8. Spare bits are 0.
constexpr size_t bitmap_bytes(size_t bits) { return ceil_div(bits, 8); }

// Two-bit digits come in groups of 128 in 32 bytes: digit i is in byte i % 32, at bit i / 32 * 2.
// The digits 0 to 2 stand for the three commonest symbols, and 3 for the next of the others.
constexpr size_t kDigitGroup = 128;
using Commonest = std::array<uint8_t, 3>;
constexpr size_t digit_bytes(size_t n) { return ceil_div(n, kDigitGroup) * kDigitGroup / 4; }
constexpr size_t digit_byte(size_t i) { return i / kDigitGroup * 32 + i % 32; }
constexpr size_t digit_shift(size_t i) { return i % kDigitGroup / 32 * 2; }
constexpr int digit_at(const uint8_t* digits, size_t i) {
  return digits[digit_byte(i)] >> digit_shift(i) & 3;
}

// For eight marks, the byte shuffle that brings the marked bytes to the front.
inline constexpr auto kMarkedFirst = [] {
  std::array<uint64_t, 256> orders{};
  for (unsigned marks = 0; marks < 256; ++marks) {
    for (int i = 7; i >= 0; --i) {
      if ((marks >> i) & 1) orders[marks] = orders[marks] << 8 | i;
    }
  }
  return orders;
}();

struct PlaneKernels {
  void (*split)(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes);
  void (*join)(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values);

  // Both take whole groups, and return the number of other symbols.
  size_t (*sift)(const uint8_t* symbols, size_t groups, Commonest commonest, uint8_t* digits,
                 uint8_t* others);
  size_t (*unsift)(const uint8_t* digits, size_t groups, Commonest commonest, const uint8_t* others,
                   uint8_t* out);

  // Counts every occurrence of the symbols whose count is still 0.
  void (*count_unseen)(const uint8_t* symbols, size_t n, Histogram& counts);
  void (*translate)(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out);

  // Moves the ranks of at least `pivot` to `right`, marks them in `bitmap` and returns their
  // number. If `keep_left`, the others close up in place.
  size_t (*partition)(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                      uint8_t* bitmap);
  size_t (*count_ones)(const uint8_t* bitmap, size_t n);
  // The inverse of `partition`. Without `left`, every symbol on that side is `left_symbol`.
  void (*merge)(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
                const uint8_t* right, uint8_t* out);

  // Writes `bits` bitmaps one after another, which hold `rank - first` from its lowest bit up.
  void (*pack)(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps);
  // The inverse of `pack`, through a table of 16 symbols.
  void (*unpack)(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out);

  // Optional: `unsift` of the last plane and `join` in one pass, for floats of 2 or 4 bytes. The
  // last of `planes` holds the other symbols.
  size_t (*unsift_floats)(const uint8_t* digits, size_t groups, Commonest commonest,
                          const uint8_t* const* planes, size_t width, uint8_t* values) = nullptr;
};

// Those of the active instruction set.
const PlaneKernels& plane_kernels();

namespace scalar {
extern const PlaneKernels kPlaneKernels;
}
namespace neon {
extern const PlaneKernels kPlaneKernels;
}
namespace avx2 {
extern const PlaneKernels kPlaneKernels;
}
namespace avx512 {
extern const PlaneKernels kPlaneKernels;
}

}  // namespace hptio
