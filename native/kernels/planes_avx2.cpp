// Between values and their planes, and between symbols and their digits.
#if defined(__x86_64__)
#include <algorithm>

#include "kernels/planes_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

// The processor's own prefetching stops at the end of each small page.
template <size_t width>
void prefetch(const uint8_t* values) {
  for (size_t at = 0; at < kStep * width; at += 64) __builtin_prefetch(values + 2048 + at);
}

// Splitting is log2(width) rounds of separating even bytes from odd ones; joining undoes them. Each
// 128-bit lane works on 16 consecutive values, so that no round crosses lanes.
template <size_t width>
void separate(Vector (&v)[width]) {
  const Vector even_then_odd = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  for (size_t round = 1; round < width; round *= 2) {
    Vector sorted[width];
    for (size_t k = 0; k < width; ++k) sorted[k] = _mm256_shuffle_epi8(v[k], even_then_odd);
    for (size_t k = 0; k < width / 2; ++k) {
      v[k] = _mm256_unpacklo_epi64(sorted[2 * k], sorted[2 * k + 1]);
      v[k + width / 2] = _mm256_unpackhi_epi64(sorted[2 * k], sorted[2 * k + 1]);
    }
  }
}

template <size_t width>
void interleave(Vector (&v)[width]) {
  for (size_t round = 1; round < width; round *= 2) {
    Vector mixed[width];
    for (size_t k = 0; k < width / 2; ++k) {
      mixed[2 * k] = _mm256_unpacklo_epi8(v[k], v[k + width / 2]);
      mixed[2 * k + 1] = _mm256_unpackhi_epi8(v[k], v[k + width / 2]);
    }
    for (size_t k = 0; k < width; ++k) v[k] = mixed[k];
  }
}

void exchange_top_bits(Vector& a, Vector& b) {
  const Vector difference = (a ^ b) & splat(0x80);
  a ^= difference;
  b ^= difference;
}

template <size_t width>
void split_as(const uint8_t* values, size_t n, bool move_sign, uint8_t* const* planes) {
  uint8_t* to[width];
  std::copy_n(planes, width, to);
  for (; n >= kStep; n -= kStep, values += kStep * width) {
    Vector v[width];
    for (size_t k = 0; k < width; ++k)
      v[k] = load_halves(values + 16 * k, values + 16 * (k + width));
    prefetch<width>(values);
    separate(v);
    if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
    for (size_t k = 0; k < width; to[k++] += kStep) store32(to[k], v[k]);
  }
  scalar::kPlaneKernels.split(values, n, {width, move_sign}, to);
}

// Joins 32 values from one vector of each plane.
template <size_t width>
[[gnu::always_inline]] inline void store_joined(Vector (&v)[width], bool move_sign,
                                                uint8_t* values) {
  if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
  interleave(v);
  prefetch<width>(values);
  for (size_t k = 0; k < width; k += 2) {
    store32(values + 16 * k, _mm256_permute2x128_si256(v[k], v[k + 1], 0x20));
    store32(values + 16 * (k + width), _mm256_permute2x128_si256(v[k], v[k + 1], 0x31));
  }
}

template <size_t width>
void join_as(const uint8_t* const* planes, size_t n, bool move_sign, uint8_t* values) {
  const uint8_t* from[width];
  std::copy_n(planes, width, from);
  size_t i = 0;
  for (; i + kStep <= n; i += kStep) {
    Vector v[width];
    for (size_t k = 0; k < width; ++k) v[k] = load32(from[k] + i);
    store_joined(v, move_sign, values + i * width);
  }
  const uint8_t* rest[width];
  for (size_t k = 0; k < width; ++k) rest[k] = from[k] + i;
  scalar::kPlaneKernels.join(rest, n - i, {width, move_sign}, values + i * width);
}

void split(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes) {
  if (layout.width == 2) return split_as<2>(values, n, layout.move_sign, planes);
  if (layout.width == 4) return split_as<4>(values, n, layout.move_sign, planes);
  if (layout.width == 8) return split_as<8>(values, n, layout.move_sign, planes);
  std::memcpy(planes[0], values, n);
}

void join(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values) {
  if (layout.width == 2) return join_as<2>(planes, n, layout.move_sign, values);
  if (layout.width == 4) return join_as<4>(planes, n, layout.move_sign, values);
  if (layout.width == 8) return join_as<8>(planes, n, layout.move_sign, values);
  std::memcpy(values, planes[0], n);
}

size_t sift(const uint8_t* symbols, size_t groups, Commonest commonest, uint8_t* digits,
            uint8_t* others) {
  const Vector first = splat(commonest[0]), second = splat(commonest[1]),
               third = splat(commonest[2]);
  uint8_t* end = others;
  for (; groups; --groups, digits += kStep) {
    Vector inverted{};
    for (int k = 0; k < 4; ++k, symbols += kStep) {
      const Vector v = load32(symbols), is_first = _mm256_cmpeq_epi8(v, first);
      const Vector high_zero = is_first | _mm256_cmpeq_epi8(v, second);
      const Vector low_zero = is_first | _mm256_cmpeq_epi8(v, third);
      inverted |= (high_zero & splat(2 << (2 * k))) | (low_zero & splat(1 << (2 * k)));
      end = append_marked(symbols, ~top_bits(high_zero | low_zero), end);
    }
    store32(digits, ~inverted);
  }
  return end - others;
}

Vector nibble(Vector bytes, bool upper) {
  return (upper ? _mm256_srli_epi16(bytes, 4) : bytes) & splat(15);
}

// Hands each 32 symbols to `use`, with their place.
template <class Use>
size_t for_unsifted(const uint8_t* digits, size_t groups, Commonest commonest,
                    const uint8_t* others, Use use) {
  // A nibble holds two digits: one table looks at the lower, one at the upper.
  uint8_t tables[2][16];
  for (size_t nibble = 0; nibble < 16; ++nibble) {
    tables[0][nibble] = commonest[nibble % 4 % 3];
    tables[1][nibble] = commonest[nibble / 4 % 3];
  }
  const Vector by_digit[] = {load_table(tables[0]), load_table(tables[1])};
  const uint8_t* next = others;
  for (size_t i = 0; groups; --groups, digits += kStep) {
    const Vector packed = load32(digits), is_other = packed & _mm256_srli_epi16(packed, 1);
    // No sum exceeds 15, so each of these counts for two vectors at once.
    const Vector before[] = {sums_before(is_other & splat(0x11)),
                             sums_before(_mm256_srli_epi16(is_other, 2) & splat(0x11))};
#pragma GCC unroll 4
    for (int k = 0; k < 4; ++k, i += kStep) {
      const Vector marked = _mm256_slli_epi16(is_other, 7 - 2 * k);
      const uint32_t marks = top_bits(marked);
      const Vector rare = _mm256_shuffle_epi8(load_halves(next, next + ones_in_low_half(marks)),
                                              nibble(before[k % 2], k / 2));
      next += _mm_popcnt_u32(marks);
      use(i, _mm256_blendv_epi8(_mm256_shuffle_epi8(by_digit[k % 2], nibble(packed, k / 2)), rare,
                                marked));
    }
  }
  return next - others;
}

size_t unsift(const uint8_t* digits, size_t groups, Commonest commonest, const uint8_t* others,
              uint8_t* out) {
  return for_unsifted(digits, groups, commonest, others,
                      [out](size_t i, Vector v) { store32(out + i, v); });
}

template <size_t width>
size_t unsift_floats_as(const uint8_t* digits, size_t groups, Commonest commonest,
                        const uint8_t* const* planes, uint8_t* values) {
  std::array<const uint8_t*, width> from;
  std::copy_n(planes, width, from.begin());
  return for_unsifted(digits, groups, commonest, from.back(), [from, values](size_t i, Vector top) {
    Vector v[width];
    for (size_t k = 0; k + 1 < width; ++k) {
      __builtin_prefetch(from[k] + i + 1024);
      v[k] = load32(from[k] + i);
    }
    v[width - 1] = top;
    store_joined(v, true, values + i * width);
  });
}

size_t unsift_floats(const uint8_t* digits, size_t groups, Commonest commonest,
                     const uint8_t* const* planes, size_t width, uint8_t* values) {
  return (width == 2 ? unsift_floats_as<2> : unsift_floats_as<4>)(digits, groups, commonest, planes,
                                                                  values);
}

}  // namespace

const PlaneKernels kPlaneKernels = {split,        join,      sift,      unsift,
                                    count_unseen, translate, partition, count_ones,
                                    merge,        pack,      unpack,    unsift_floats};

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
