// The inner loops of the weights codec. It splits a block of values into planes, where plane k
// holds byte k of every value, and codes each plane by itself. The bytes of a plane are its
// symbols.
#pragma once

#include <array>

#include "kernels/bytes.h"

namespace hptio {

// Kernels may read and write this far past the end of an array of symbols. They never overrun a
// bitmap that they read, the values, or a plane that they join.
constexpr size_t kPlaneSlack = 128;
constexpr size_t kMaxWidth = 8;
constexpr int kMaxDigitBits = 4;

using Histogram = std::array<uint32_t, 256>;
using ByteMap = std::array<uint8_t, 256>;

// Maps each byte that has no count to 255, and the others to 0.
inline ByteMap absent_bytes(const Histogram& counts) {
  ByteMap map;
  for (size_t byte = 0; byte < 256; ++byte) map[byte] = counts[byte] ? 0 : 255;
  return map;
}

// How values are split into planes.
struct ValueLayout {
  size_t width;  // 1, 2, 4 or 8 bytes
  // Whether the top bits of the top two bytes are exchanged, so that the exponent fills one plane.
  bool move_sign;
};

// Returns the size of a bitmap. Bit i is bit i % 8 of byte i / 8, and padding bits are 0.
constexpr size_t bitmap_bytes(size_t bits) { return ceil_div(bits, 8); }

// Sifting gives each symbol a digit of two bits: 0 to 2 for the three most common symbols, and 3
// for a rare one, which goes to a separate list. Digits come in groups of 128 in 32 bytes: digit i
// is in byte i % 32, at bit i / 32 * 2.
constexpr size_t kDigitGroup = 128;
using CommonSymbols = std::array<uint8_t, 3>;
constexpr size_t digit_bytes(size_t n) { return ceil_div(n, kDigitGroup) * kDigitGroup / 4; }
constexpr size_t digit_byte(size_t i) { return i / kDigitGroup * 32 + i % 32; }
constexpr size_t digit_shift(size_t i) { return i % kDigitGroup / 32 * 2; }
constexpr int digit_at(const uint8_t* digits, size_t i) {
  return digits[digit_byte(i)] >> digit_shift(i) & 3;
}

// The kernels of one instruction set.
struct PlaneKernels {
  // These turn `n` values into planes, and back.
  void (*split)(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes);
  void (*join)(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values);

  // These turn whole groups of symbols into digits and rare symbols, and back. Both return the
  // number of rare symbols.
  size_t (*sift)(const uint8_t* symbols, size_t groups, CommonSymbols common, uint8_t* digits,
                 uint8_t* rare);
  size_t (*unsift)(const uint8_t* digits, size_t groups, CommonSymbols common, const uint8_t* rare,
                   uint8_t* out);

  // Counts every occurrence of the symbols whose count is still 0.
  void (*count_unseen)(const uint8_t* symbols, size_t n, Histogram& counts);
  // Replaces each symbol by its entry in `map`.
  void (*translate)(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out);

  // Splits the symbols at a node of a Huffman tree, given their ranks in the code. Moves those of
  // at least `pivot` to `right`, sets their bits in `bitmap` and returns their number. If
  // `keep_left`, the others close up in place.
  size_t (*partition)(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                      uint8_t* bitmap);
  size_t (*count_ones)(const uint8_t* bitmap, size_t n);
  // Undoes `partition`. Without `left`, every symbol on that side is `left_symbol`.
  void (*merge)(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
                const uint8_t* right, uint8_t* out);

  // Writes `bits` bitmaps one after another, which hold `rank - first` from its lowest bit up.
  void (*pack)(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps);
  // Undoes `pack`, and looks each number up in a table of 16 symbols.
  void (*unpack)(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out);

  // Does `unsift` of the last plane and `join` in one pass, for floats of 2 or 4 bytes. The last of
  // `planes` holds the rare symbols. Null among the portable kernels.
  size_t (*unsift_floats)(const uint8_t* digits, size_t groups, CommonSymbols common,
                          const uint8_t* const* planes, size_t width, uint8_t* values) = nullptr;
};

// Returns the kernels of the active instruction set.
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
