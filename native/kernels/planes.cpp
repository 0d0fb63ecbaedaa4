// The portable plane kernels, which the others must match byte for byte.
#include "kernels/planes.h"

#include <algorithm>

#include "kernels/isa.h"

namespace hptio {
namespace scalar {
namespace {

bool bit_at(const uint8_t* bitmap, size_t i) { return (bitmap[i / 8] >> (i % 8)) & 1; }

void exchange_top_bits(uint8_t& a, uint8_t& b) {
  const uint8_t difference = (a ^ b) & 0x80;
  a ^= difference;
  b ^= difference;
}

void split(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes) {
  const size_t width = layout.width;
  for (size_t k = 0; k < width; ++k) {
    uint8_t* plane = planes[k];
    for (size_t i = 0; i < n; ++i) plane[i] = values[i * width + k];
  }
  if (!layout.move_sign) return;
  uint8_t *low = planes[width - 2], *high = planes[width - 1];
  for (size_t i = 0; i < n; ++i) exchange_top_bits(low[i], high[i]);
}

void join(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values) {
  const size_t width = layout.width;
  for (size_t k = 0; k < width; ++k) {
    const uint8_t* plane = planes[k];
    for (size_t i = 0; i < n; ++i) values[i * width + k] = plane[i];
  }
  if (!layout.move_sign) return;
  for (size_t end = width; end <= n * width; end += width)
    exchange_top_bits(values[end - 2], values[end - 1]);
}

size_t sift(const uint8_t* symbols, size_t groups, CommonSymbols common, uint8_t* digits,
            uint8_t* rare) {
  ByteMap digit_of;
  digit_of.fill(3);
  for (uint8_t digit = 0; digit < 3; ++digit) digit_of[common[digit]] = digit;
  std::fill_n(digits, digit_bytes(groups * kDigitGroup), 0);
  size_t moved = 0;
  for (size_t i = 0; i < groups * kDigitGroup; ++i) {
    const uint8_t digit = digit_of[symbols[i]];
    digits[digit_byte(i)] |= static_cast<uint8_t>(digit << digit_shift(i));
    rare[moved] = symbols[i];
    moved += digit == 3;
  }
  return moved;
}

size_t unsift(const uint8_t* digits, size_t groups, CommonSymbols common, const uint8_t* rare,
              uint8_t* out) {
  uint8_t choices[] = {common[0], common[1], common[2], 0};
  size_t taken = 0;
  for (size_t i = 0; i < groups * kDigitGroup; ++i) {
    const int digit = digit_at(digits, i);
    choices[3] = rare[taken];
    out[i] = choices[digit];
    taken += digit == 3;
  }
  return taken;
}

void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts) {
  const Histogram before = counts;
  for (size_t i = 0; i < n; ++i) {
    if (before[symbols[i]] == 0) ++counts[symbols[i]];
  }
}

void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out) {
  for (size_t i = 0; i < n; ++i) out[i] = map[symbols[i]];
}

size_t partition(uint8_t* ranks, size_t n, uint8_t pivot, bool, uint8_t* right, uint8_t* bitmap) {
  std::fill_n(bitmap, bitmap_bytes(n), 0);
  size_t moved = 0;
  for (size_t i = 0; i < n; ++i) {
    const uint8_t rank = ranks[i];
    ranks[i - moved] = right[moved] = rank;
    bitmap[i / 8] |= static_cast<uint8_t>((rank >= pivot) << (i % 8));
    moved += rank >= pivot;
  }
  return moved;
}

size_t count_ones(const uint8_t* bitmap, size_t n) {
  size_t ones = 0, i = 0;
  for (; i + 64 <= n; i += 64) ones += std::popcount(load<uint64_t>(bitmap + i / 8));
  for (; i < n; ++i) ones += bit_at(bitmap, i);
  return ones;
}

void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out) {
  size_t taken = 0;
  for (size_t i = 0; i < n; ++i) {
    const uint8_t sides[] = {left ? left[i - taken] : left_symbol, right[taken]};
    const bool side = bit_at(bitmap, i);
    out[i] = sides[side];
    taken += side;
  }
}

void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps) {
  for (int bit = 0; bit < bits; ++bit, bitmaps += bitmap_bytes(n)) {
    std::fill_n(bitmaps, bitmap_bytes(n), 0);
    for (size_t i = 0; i < n; ++i) {
      bitmaps[i / 8] |= static_cast<uint8_t>((((ranks[i] - first) >> bit) & 1) << (i % 8));
    }
  }
}

void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out) {
  for (size_t i = 0; i < n; ++i) {
    int digit = 0;
    for (int bit = 0; bit < bits; ++bit) digit |= bit_at(bitmaps + bit * bitmap_bytes(n), i) << bit;
    out[i] = table[digit];
  }
}

}  // namespace

const PlaneKernels kPlaneKernels = {split,     join,       sift,  unsift, count_unseen, translate,
                                    partition, count_ones, merge, pack,   unpack};

}  // namespace scalar

const PlaneKernels& plane_kernels() { return HPTIO_IN_ACTIVE_ISA(kPlaneKernels); }

}  // namespace hptio
