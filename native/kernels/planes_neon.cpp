// The plane kernels for NEON. Each operation does what its namesake in planes_avx2.cpp does.
#if defined(__aarch64__)
#include <algorithm>

#include "kernels/planes.h"
#include "kernels/vectors.h"

namespace hptio::neon {
namespace {

constexpr size_t kWidestValue = 4;

template <size_t width>
void load_deinterleaved(const uint8_t* values, Vector (&v)[width]) {
  if constexpr (width == 2) {
    const uint8x16x2_t planes = vld2q_u8(values);
    for (size_t k = 0; k < width; ++k) v[k] = planes.val[k];
  } else {
    const uint8x16x4_t planes = vld4q_u8(values);
    for (size_t k = 0; k < width; ++k) v[k] = planes.val[k];
  }
}

void store_interleaved(uint8_t* values, Vector (&v)[2]) {
  const uint8x16x2_t planes{{v[0], v[1]}};
  vst2q_u8(values, planes);
}

void store_interleaved(uint8_t* values, Vector (&v)[4]) {
  const uint8x16x4_t planes{{v[0], v[1], v[2], v[3]}};
  vst4q_u8(values, planes);
}

Vector bit_of_lane() { return vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)); }

// These two convert between a mask and a vector whose bytes are each all ones or all zeros.
Vector mask_to_vector(uint32_t mask) {
  const Vector bytes = vcombine_u8(vdup_n_u8(static_cast<uint8_t>(mask)),
                                   vdup_n_u8(static_cast<uint8_t>(mask >> 8)));
  return vtstq_u8(bytes, bit_of_lane());
}
uint32_t vector_to_mask(Vector selected) {
  const Vector bits = selected & bit_of_lane();
  return vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
}

// Counts for each byte the selected ones up to and including it.
Vector counts_through(Vector selected) {
  Vector sums = vshrq_n_u8(selected, 7);
  sums += vextq_u8(Vector{}, sums, 15);
  sums += vextq_u8(Vector{}, sums, 14);
  sums += vextq_u8(Vector{}, sums, 12);
  return sums + vextq_u8(Vector{}, sums, 8);
}

// Fills the selected bytes from `next`, which it advances, and the rest from `fallback`.
Vector expand_load(Vector selected, const uint8_t*& next, Vector fallback) {
  const Vector counts = counts_through(selected),
               taken = vqtbl1q_u8(vld1q_u8(next), counts + selected);
  next += vgetq_lane_u8(counts, 15);
  return vbslq_u8(selected, taken, fallback);
}

// Appends the symbols that the mask selects, and returns the new end.
uint8_t* compress_store(Vector symbols, uint32_t mask, uint8_t* end) {
  for (uint8x8_t half : {vget_low_u8(symbols), vget_high_u8(symbols)}) {
    vst1_u8(end, vtbl1_u8(half, vcreate_u8(kCompressShuffles[mask & 255])));
    end += std::popcount(mask & 255);
    mask >>= 8;
  }
  return end;
}

void exchange_top_bits(Vector& a, Vector& b) {
  const Vector old = a;
  a = vbslq_u8(splat(0x80), b, a);
  b = vbslq_u8(splat(0x80), old, b);
}

size_t sift(const uint8_t* symbols, size_t groups, CommonSymbols common, uint8_t* digits,
            uint8_t* rare) {
  uint8_t* end = rare;
  for (; groups; --groups, digits += 2 * kVectorBytes) {
    Vector inverted[2] = {};
    for (int k = 0; k < 8; ++k, symbols += kVectorBytes) {
      const Vector v = vld1q_u8(symbols), is_first = vceqq_u8(v, splat(common[0]));
      const Vector high_zero = is_first | vceqq_u8(v, splat(common[1]));
      const Vector low_zero = is_first | vceqq_u8(v, splat(common[2]));
      inverted[k % 2] |= (high_zero & splat(2 << (k & 6))) | (low_zero & splat(1 << (k & 6)));
      end = compress_store(v, vector_to_mask(~(high_zero | low_zero)), end);
    }
    for (int half = 0; half < 2; ++half) vst1q_u8(digits + half * kVectorBytes, ~inverted[half]);
  }
  return end - rare;
}

template <class Use>
size_t for_unsifted(const uint8_t* digits, size_t groups, CommonSymbols common, const uint8_t* rare,
                    Use use) {
  const Vector table{common[0], common[1], common[2]};
  const uint8_t* next = rare;
  for (size_t i = 0; groups; --groups, digits += 2 * kVectorBytes) {
    for (int k = 0; k < 8; ++k, i += kVectorBytes) {
      const Vector digit = (vld1q_u8(digits + k % 2 * kVectorBytes) >> (k & 6)) & splat(3);
      use(i, expand_load(vceqq_u8(digit, splat(3)), next, vqtbl1q_u8(table, digit)));
    }
  }
  return next - rare;
}

// A ByteMap in registers.
class ByteTable {
 public:
  explicit ByteTable(const ByteMap& map) {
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

void translate(const uint8_t* symbols, size_t n, const ByteMap& map, uint8_t* out) {
  const ByteTable lookup(map);
  for (size_t i = 0; i < n; i += kVectorBytes) vst1q_u8(out + i, lookup(vld1q_u8(symbols + i)));
}

class ByteSet {
 public:
  explicit ByteSet(const Histogram& counts) : is_absent_(absent_bytes(counts)) {}

  Mask lacks(Vector v) const {
    const Vector absent = is_absent_(v);
    return vmaxvq_u8(absent) == 0 ? 0 : vector_to_mask(absent);
  }

 private:
  ByteTable is_absent_;
};

Mask load_short_mask(const uint8_t* from, size_t bytes) {
  return bytes == 2 ? load<Mask>(from) : bytes == 1 ? from[0] : 0;
}

size_t count_whole_masks(const uint8_t* bitmap, size_t n) {
  size_t ones = 0, i = 0;
  for (; i + 8 * kVectorBytes <= n; i += 8 * kVectorBytes)
    ones += vaddvq_u8(vcntq_u8(vld1q_u8(bitmap + i / 8)));
  for (; i + kVectorBytes <= n; i += kVectorBytes)
    ones += std::popcount(load<Mask>(bitmap + i / 8));
  return ones;
}

Mask at_least(Vector a, Vector b) { return vector_to_mask(vcgeq_u8(a, b)); }

template <bool keep_left>
void partition_vector(uint8_t* at, Vector v, uint32_t mask, uint8_t* right, size_t& moved) {
  if (keep_left) compress_store(v, ~mask, at - moved);
  moved = compress_store(v, mask, right + moved) - right;
}

template <bool has_left>
Vector merge_vector(Mask mask, Vector constant, const uint8_t*& left, const uint8_t*& right) {
  const Vector selected = mask_to_vector(mask);
  return expand_load(selected, right, has_left ? expand_load(~selected, left, Vector{}) : constant);
}

Mask bit_of_difference(Vector a, Vector b, int bit) {
  return vector_to_mask(vtstq_u8(a - b, splat(1 << bit)));
}

template <int bits>
Vector unpack_vector(Vector table, auto mask_of_bit) {
  Vector numbers{};
  for (int bit = bits - 1; bit >= 0; --bit)
    numbers = numbers + numbers - mask_to_vector(mask_of_bit(bit));
  return vqtbl1q_u8(table, numbers);
}

}  // namespace

#include "kernels/planes.inc"

}  // namespace hptio::neon
#endif
