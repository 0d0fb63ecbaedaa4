// Between values and their planes, and between symbols and their digits.
#if defined(__x86_64__)
#include <algorithm>

#include "kernels/planes_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

// The processor's own prefetching stops at the end of each small page.
template <size_t width>
void prefetch(const uint8_t* values) {
  for (size_t k = 0; k < width; ++k) __builtin_prefetch(values + 2048 + k * kStep);
}

// Two orders for the 128 bytes of a pair of vectors, each the inverse of the other.
using Order = std::array<uint8_t, 2 * kStep>;
constexpr Order order_of(int rotation) {
  Order order{};
  for (int i = 0; i < 128; ++i) order[i] = (i << rotation | i >> (7 - rotation)) & 127;
  return order;
}
constexpr Order kEvenThenOdd = order_of(1), kInTurns = order_of(6);

Vector reordered(Vector a, Vector b, const Order& order, size_t which) {
  return _mm512_permutex2var_epi8(a, load64(&order[which * kStep]), b);
}

// Splitting is log2(width) rounds of separating even bytes from odd ones; joining undoes them.
template <size_t width>
void separate(Vector (&v)[width]) {
  for (size_t round = 1; round < width; round *= 2) {
    Vector sorted[width];
    for (size_t k = 0; k < width; ++k) {
      const size_t pair = 2 * k % width;
      sorted[k] = reordered(v[pair], v[pair + 1], kEvenThenOdd, 2 * k / width);
    }
    for (size_t k = 0; k < width; ++k) v[k] = sorted[k];
  }
}

template <size_t width>
void interleave(Vector (&v)[width]) {
  for (size_t round = 1; round < width; round *= 2) {
    Vector mixed[width];
    for (size_t k = 0; k < width; ++k)
      mixed[k] = reordered(v[k / 2], v[(k + width) / 2], kInTurns, k % 2);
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
    for (size_t k = 0; k < width; ++k) v[k] = load64(values + k * kStep);
    prefetch<width>(values);
    separate(v);
    if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
    for (size_t k = 0; k < width; to[k++] += kStep) store64(to[k], v[k]);
  }
  avx2::kPlaneKernels.split(values, n, {width, move_sign}, to);
}

// Joins 64 values from one vector of each plane.
template <size_t width>
[[gnu::always_inline]] inline void store_joined(Vector (&v)[width], bool move_sign,
                                                uint8_t* values) {
  if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
  interleave(v);
  prefetch<width>(values);
  for (size_t k = 0; k < width; ++k) store64(values + k * kStep, v[k]);
}

template <size_t width>
void join_as(const uint8_t* const* planes, size_t n, bool move_sign, uint8_t* values) {
  const uint8_t* from[width];
  std::copy_n(planes, width, from);
  for (; n >= kStep; n -= kStep, values += kStep * width) {
    Vector v[width];
    for (size_t k = 0; k < width; from[k++] += kStep) v[k] = load64(from[k]);
    store_joined(v, move_sign, values);
  }
  avx2::kPlaneKernels.join(from, n, {width, move_sign}, values);
}

void split(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes) {
  if (layout.width == 2) return split_as<2>(values, n, layout.move_sign, planes);
  if (layout.width == 4) return split_as<4>(values, n, layout.move_sign, planes);
  avx2::kPlaneKernels.split(values, n, layout, planes);
}

void join(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values) {
  if (layout.width == 2) return join_as<2>(planes, n, layout.move_sign, values);
  if (layout.width == 4) return join_as<4>(planes, n, layout.move_sign, values);
  avx2::kPlaneKernels.join(planes, n, layout, values);
}

size_t sift(const uint8_t* symbols, size_t groups, Commonest commonest, uint8_t* digits,
            uint8_t* others) {
  const Vector common[] = {splat(commonest[0]), splat(commonest[1]), splat(commonest[2])};
  uint8_t* end = others;
  for (; groups; --groups, digits += kDigitGroup / 4) {
    Vector packed{};
    for (int k = 0; k < 2; ++k, symbols += kStep) {
      const Vector v = load64(symbols), other = splat(3 << 4 * k);
      Vector found = other;
      for (int digit = 0; digit < 3; ++digit) {
        found = _mm512_mask_mov_epi8(found, _mm512_cmpeq_epi8_mask(v, common[digit]),
                                     splat(digit << 4 * k));
      }
      packed |= found;
      end = append_marked(v, _mm512_cmpeq_epi8_mask(found, other), end);
    }
    _mm256_storeu_epi8(digits, half<0>(packed) | half<1>(packed) << 2);
  }
  return end - others;
}

// Hands each 64 symbols to `use`, with their place.
template <class Use>
size_t for_unsifted(const uint8_t* digits, size_t groups, Commonest commonest,
                    const uint8_t* others, Use use) {
  const Vector by_digit = _mm512_set1_epi32(commonest[0] | commonest[1] << 8 | commonest[2] << 16);
  const Vector shifts = _mm512_setr_epi64(0, 0, 0, 0, 2, 2, 2, 2);
  const uint8_t* next = others;
  for (size_t i = 0; groups; --groups, digits += kDigitGroup / 4) {
    const Vector packed = load_twice(digits) >> shifts;
    for (int k = 0; k < 2; ++k, i += kStep) {
      const Vector found = packed >> 4 * k & splat(3);
      use(i, take_marked(_mm512_shuffle_epi8(by_digit, found),
                         _mm512_cmpeq_epi8_mask(found, splat(3)), next));
    }
  }
  return next - others;
}

size_t unsift(const uint8_t* digits, size_t groups, Commonest commonest, const uint8_t* others,
              uint8_t* out) {
  return for_unsifted(digits, groups, commonest, others,
                      [out](size_t i, Vector v) { store64(out + i, v); });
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
      v[k] = load64(from[k] + i);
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

}  // namespace hptio::avx512
HPTIO_END_AVX512
#endif
