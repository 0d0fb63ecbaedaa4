#if defined(__aarch64__)
#include <arm_neon.h>

#include <algorithm>

#include "kernels/planes.h"

namespace hptio::neon {
namespace {

using Vector = uint8x16_t;
constexpr size_t kStep = sizeof(Vector);

Vector splat(int byte) { return vdupq_n_u8(static_cast<uint8_t>(byte)); }
Vector bit_of_lane() { return vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)); }

// Ones for those of the next 16 positions that exist.
uint32_t live_lanes(size_t remaining) { return (1u << std::min(remaining, kStep)) - 1; }

// The 16 bits from i on, of a bitmap of n bits.
uint32_t marks_at(const uint8_t* bitmap, size_t i, size_t n) {
  if (i + kStep <= n) return load<uint16_t>(bitmap + i / 8);
  return (bitmap[i / 8] | (n - i > 8 ? bitmap[i / 8 + 1] << 8 : 0)) & live_lanes(n - i);
}

// Between 16 bits, and 16 bytes that are each all ones or all zeros.
Vector spread(uint32_t marks) {
  const Vector bytes = vcombine_u8(vdup_n_u8(static_cast<uint8_t>(marks)),
                                   vdup_n_u8(static_cast<uint8_t>(marks >> 8)));
  return vtstq_u8(bytes, bit_of_lane());
}
uint32_t marks_of(Vector marked) {
  const Vector bits = marked & bit_of_lane();
  return vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
}

// For each byte, the number of marked ones up to and including it.
Vector counts_through(Vector marked) {
  Vector sums = vshrq_n_u8(marked, 7);
  sums += vextq_u8(Vector{}, sums, 15);
  sums += vextq_u8(Vector{}, sums, 14);
  sums += vextq_u8(Vector{}, sums, 12);
  return sums + vextq_u8(Vector{}, sums, 8);
}

// Takes the next symbols of a run for the marked bytes, and `others` for the rest.
Vector expand(Vector marked, const uint8_t*& run, Vector others) {
  const Vector counts = counts_through(marked), taken = vqtbl1q_u8(vld1q_u8(run), counts + marked);
  run += vgetq_lane_u8(counts, 15);
  return vbslq_u8(marked, taken, others);
}

uint8_t* append_marked(Vector symbols, uint32_t marks, uint8_t* end) {
  for (uint8x8_t half : {vget_low_u8(symbols), vget_high_u8(symbols)}) {
    vst1_u8(end, vtbl1_u8(half, vcreate_u8(kMarkedFirst[marks & 255])));
    end += std::popcount(marks & 255);
    marks >>= 8;
  }
  return end;
}

void exchange_top_bits(Vector& a, Vector& b) {
  const Vector old = a;
  a = vbslq_u8(splat(0x80), b, a);
  b = vbslq_u8(splat(0x80), old, b);
}

void load_apart(const uint8_t* from, uint8x16x2_t& v) { v = vld2q_u8(from); }
void load_apart(const uint8_t* from, uint8x16x4_t& v) { v = vld4q_u8(from); }
void store_together(uint8_t* to, uint8x16x2_t v) { vst2q_u8(to, v); }
void store_together(uint8_t* to, uint8x16x4_t v) { vst4q_u8(to, v); }

// Both return the number of values that they have done.
template <class Vectors, size_t width = sizeof(Vectors) / kStep>
size_t split_as(const uint8_t* values, size_t n, bool move_sign, uint8_t* const* planes) {
  size_t i = 0;
  for (Vectors v; i + kStep <= n; i += kStep) {
    load_apart(values + i * width, v);
    if (move_sign) exchange_top_bits(v.val[width - 2], v.val[width - 1]);
    for (size_t k = 0; k < width; ++k) vst1q_u8(planes[k] + i, v.val[k]);
  }
  return i;
}

template <class Vectors, size_t width = sizeof(Vectors) / kStep>
size_t join_as(const uint8_t* const* planes, size_t n, bool move_sign, uint8_t* values) {
  size_t i = 0;
  for (Vectors v; i + kStep <= n; i += kStep) {
    for (size_t k = 0; k < width; ++k) v.val[k] = vld1q_u8(planes[k] + i);
    if (move_sign) exchange_top_bits(v.val[width - 2], v.val[width - 1]);
    store_together(values + i * width, v);
  }
  return i;
}

void split(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes) {
  size_t done = 0;
  if (layout.width == 2) done = split_as<uint8x16x2_t>(values, n, layout.move_sign, planes);
  if (layout.width == 4) done = split_as<uint8x16x4_t>(values, n, layout.move_sign, planes);
  uint8_t* rest[kMaxWidth];
  for (size_t k = 0; k < layout.width; ++k) rest[k] = planes[k] + done;
  scalar::kPlaneKernels.split(values + done * layout.width, n - done, layout, rest);
}

void join(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values) {
  size_t done = 0;
  if (layout.width == 2) done = join_as<uint8x16x2_t>(planes, n, layout.move_sign, values);
  if (layout.width == 4) done = join_as<uint8x16x4_t>(planes, n, layout.move_sign, values);
  const uint8_t* rest[kMaxWidth];
  for (size_t k = 0; k < layout.width; ++k) rest[k] = planes[k] + done;
  scalar::kPlaneKernels.join(rest, n - done, layout, values + done * layout.width);
}

size_t sift(const uint8_t* symbols, size_t groups, Commonest commonest, uint8_t* digits,
            uint8_t* others) {
  uint8_t* end = others;
  for (; groups; --groups, digits += 2 * kStep) {
    Vector inverted[2] = {};
    for (int k = 0; k < 8; ++k, symbols += kStep) {
      const Vector v = vld1q_u8(symbols), is_first = vceqq_u8(v, splat(commonest[0]));
      const Vector high_zero = is_first | vceqq_u8(v, splat(commonest[1]));
      const Vector low_zero = is_first | vceqq_u8(v, splat(commonest[2]));
      inverted[k % 2] |= (high_zero & splat(2 << (k & 6))) | (low_zero & splat(1 << (k & 6)));
      end = append_marked(v, marks_of(~(high_zero | low_zero)), end);
    }
    for (int half = 0; half < 2; ++half) vst1q_u8(digits + half * kStep, ~inverted[half]);
  }
  return end - others;
}

size_t unsift(const uint8_t* digits, size_t groups, Commonest commonest, const uint8_t* others,
              uint8_t* out) {
  const Vector table{commonest[0], commonest[1], commonest[2]};
  const uint8_t* next = others;
  for (; groups; --groups, digits += 2 * kStep) {
    for (int k = 0; k < 8; ++k, out += kStep) {
      const Vector digit = (vld1q_u8(digits + k % 2 * kStep) >> (k & 6)) & splat(3);
      vst1q_u8(out, expand(vceqq_u8(digit, splat(3)), next, vqtbl1q_u8(table, digit)));
    }
  }
  return next - others;
}

class Lookup {
 public:
  explicit Lookup(const ByteMap& map) {
    for (size_t k = 0; k < 4; ++k) quarters_[k] = vld1q_u8_x4(&map[64 * k]);
  }

  Vector operator()(Vector symbols) const {
    Vector mapped{};
    for (int k = 0; k < 4; ++k) mapped |= vqtbl4q_u8(quarters_[k], symbols - splat(64 * k));
    return mapped;
  }

 private:
  uint8x16x4_t quarters_[4];
};

void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts) {
  ByteMap is_unseen;
  for (size_t s = 0; s < 256; ++s) is_unseen[s] = counts[s] ? 0 : 0xFF;
  const Lookup lookup(is_unseen);
  for (size_t i = 0; i < n; i += kStep) {
    const Vector marked = lookup(vld1q_u8(symbols + i));
    if (vmaxvq_u8(marked) == 0) continue;
    for (uint32_t marks = marks_of(marked) & live_lanes(n - i); marks; marks &= marks - 1) {
      ++counts[symbols[i + std::countr_zero(marks)]];
    }
  }
}

void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out) {
  const Lookup lookup(map);
  for (size_t i = 0; i < n; i += kStep) vst1q_u8(out + i, lookup(vld1q_u8(symbols + i)));
}

size_t partition(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                 uint8_t* bitmap) {
  uint8_t *left_end = ranks, *right_end = right;
  for (size_t i = 0; i < n; i += kStep) {
    const Vector v = vld1q_u8(ranks + i);
    const uint32_t marks = marks_of(vcgeq_u8(v, splat(pivot))) & live_lanes(n - i);
    store(bitmap + i / 8, static_cast<uint16_t>(marks));
    right_end = append_marked(v, marks, right_end);
    if (keep_left) left_end = append_marked(v, ~marks, left_end);
  }
  return right_end - right;
}

size_t count_ones(const uint8_t* bitmap, size_t n) {
  size_t ones = 0, i = 0;
  for (; i + 8 * kStep <= n; i += 8 * kStep) ones += vaddvq_u8(vcntq_u8(vld1q_u8(bitmap + i / 8)));
  return ones + scalar::kPlaneKernels.count_ones(bitmap + i / 8, n - i);
}

void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out) {
  const bool has_left = left;
  for (size_t i = 0; i < n; i += kStep) {
    const Vector marked = spread(marks_at(bitmap, i, n));
    vst1q_u8(out + i, expand(marked, right,
                             has_left ? expand(~marked, left, Vector{}) : splat(left_symbol)));
  }
}

void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps) {
  for (int bit = 0; bit < bits; ++bit, bitmaps += bitmap_bytes(n)) {
    for (size_t i = 0; i < n; i += kStep) {
      const Vector marked = vtstq_u8(vld1q_u8(ranks + i) - splat(first), splat(1 << bit));
      store(bitmaps + i / 8, static_cast<uint16_t>(marks_of(marked) & live_lanes(n - i)));
    }
  }
}

void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out) {
  const Vector symbols = vld1q_u8(table);
  for (size_t i = 0; i < n; i += kStep) {
    Vector digits{};
    for (int bit = bits - 1; bit >= 0; --bit) {
      digits = digits + digits - spread(marks_at(bitmaps + bit * bitmap_bytes(n), i, n));
    }
    vst1q_u8(out + i, vqtbl1q_u8(symbols, digits));
  }
}

}  // namespace

const PlaneKernels kPlaneKernels = {split,     join,       sift,  unsift, count_unseen, translate,
                                    partition, count_ones, merge, pack,   unpack};

}  // namespace hptio::neon
#endif
