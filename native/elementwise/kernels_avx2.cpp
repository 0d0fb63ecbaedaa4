// The elementwise kernels for AVX2: the portable loops compiled for it, and some casts, products
// and sums written with intrinsics.
#if defined(__x86_64__)
#include <immintrin.h>

#include "elementwise/operations.h"
#include "elementwise/registry.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

constexpr Isa kIsa = Isa::kAvx2;
constexpr size_t kWidth = 32, kAlignment = 32;
#include "elementwise/loops.inc"
#include "elementwise/reductions.inc"

bool any_nan(__m256 a, __m256 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }

bool widen_float16(float* to, const Float16* from) {
  const auto* halves = reinterpret_cast<const __m128i*>(from);
  const __m256 a = _mm256_cvtph_ps(_mm_loadu_si128(halves)),
               b = _mm256_cvtph_ps(_mm_loadu_si128(halves + 1));
  _mm256_store_ps(to, a);
  _mm256_store_ps(to + 8, b);
  return !any_nan(a, b);
}

bool widen_bfloat16(float* to, const BFloat16* from) {
  const __m256i halves = _mm256_permute4x64_epi64(
      _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)), 0b11011000);
  auto* wide = reinterpret_cast<__m256i*>(to);
  _mm256_store_si256(wide, _mm256_unpacklo_epi16(__m256i{}, halves));
  _mm256_store_si256(wide + 1, _mm256_unpackhi_epi16(__m256i{}, halves));
  return true;
}

bool narrow_to_float16(Float16* to, const float* from) {
  const __m256 a = _mm256_loadu_ps(from), b = _mm256_loadu_ps(from + 8);
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_store_si128(halves, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  _mm_store_si128(halves + 1, _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT));
  return !any_nan(a, b);
}

bool bfloat16_to_float16(Float16* to, const BFloat16* from) {
  alignas(kAlignment) float wide[16];
  return widen_bfloat16(wide, from) && narrow_to_float16(to, wide);
}

// Separates the high and low halves of all 16 values first, so that rounding takes one vector.
bool narrow_to_bfloat16(BFloat16* to, const float* from) {
  const __m256 a = _mm256_loadu_ps(from), b = _mm256_loadu_ps(from + 8);
  const __m256i by_half = _mm256_broadcastsi128_si256(
      _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  const __m256i first = _mm256_shuffle_epi8(_mm256_castps_si256(a), by_half),
                second = _mm256_shuffle_epi8(_mm256_castps_si256(b), by_half);
  const __m256i low = _mm256_unpacklo_epi64(first, second),
                high = _mm256_unpackhi_epi64(first, second);
  // Up if the low half is above 0x8000, or equal to it under an odd high half.
  const __m256i excess = (low | (high & _mm256_set1_epi16(1))) ^ _mm256_set1_epi16(-0x8000);
  const __m256i rounded = _mm256_sub_epi16(high, _mm256_cmpgt_epi16(excess, __m256i{}));
  _mm256_store_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(rounded, 0b11011000));
  return !any_nan(a, b);
}

// Multiplies bfloat16 values by one float, and perhaps adds a float to each.
template <bool adds>
void scale_bfloat16(void* out, const void* const* inputs, size_t n) {
  const auto* halves = static_cast<const __m128i*>(inputs[0]);
  const __m256 factor = _mm256_broadcast_ss(static_cast<const float*>(inputs[1]));
  const auto* addends = adds ? static_cast<const float*>(inputs[2]) : nullptr;
  // With the eight values in both lanes, one shuffle moves each to the top of a float.
  const __m256i widening = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                             0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
#pragma GCC unroll 4
  for (size_t i = 0; i < n; i += 8) {
    __builtin_prefetch(halves + i / 8 + 256);
    const __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128(halves + i / 8));
    const __m256 product = _mm256_castsi256_ps(_mm256_shuffle_epi8(both, widening)) * factor;
    _mm256_store_ps(static_cast<float*>(out) + i,
                    adds ? product + _mm256_loadu_ps(addends + i) : product);
  }
}

template <class... Addend>
void declare_scaling(Kernels& kernels, std::string_view name) {
  kernels.push_back({.operation = name,
                     .out = kElementType<float>,
                     .inputs = kElementTypes<BFloat16, float, Addend...>,
                     .loop = scale_bfloat16<sizeof...(Addend) == 1>,
                     .isa = kIsa,
                     .width = 8,
                     .alignment = kAlignment,
                     .scalars = 0b10});
}

__m128 load_four_floats(const float* at) { return _mm_loadu_ps(at); }
__m128 load_four_floats(const Float16* at) { return _mm_cvtph_ps(_mm_loadu_si64(at)); }
__m128 load_four_floats(const BFloat16* at) {
  return _mm_castsi128_ps(_mm_unpacklo_epi16(__m128i{}, _mm_loadu_si64(at)));
}

// Sums four values at a time. Compilers would load eight, and lose time in splitting them.
template <class In>
double sum(const In* values, size_t n) {
  if (n % kLanes) return reduce_in_order<op::add, double>(values, n);
  __m256d totals[kLanes / 4];
  for (size_t k = 0; k < kLanes; k += 4)
    totals[k / 4] = _mm256_cvtps_pd(load_four_floats(values + k));
  for (size_t i = kLanes; i < n; i += kLanes) {
    __builtin_prefetch(values + i + kBytesAhead / sizeof(In));
    for (size_t k = 0; k < kLanes; k += 4)
      totals[k / 4] += _mm256_cvtps_pd(load_four_floats(values + i + k));
  }
  double total = totals[0][0];
  for (size_t k = 1; k < kLanes; ++k) total += totals[k / 4][k % 4];
  return total;
}

}  // namespace

void declare_kernels(Kernels& kernels) {
  declare_simple_operations(kernels, OrderedTypes{});
  declare_functions(kernels, Types<float, double>{});
  declare_reductions(kernels);
  declare_reduction<double, float, sum<float>>(kernels, "sum");
  declare_reduction<double, Float16, sum<Float16>>(kernels, "sum");
  declare_reduction<double, BFloat16, sum<BFloat16>>(kernels, "sum");
  declare_cast_matrix(kernels, Types<Bool, int8_t, uint8_t, int32_t, float, double>{},
                      Types<float, double>{});
  declare_cast_matrix(kernels, Types<float>{}, Types<Bool, int8_t, uint8_t, int32_t>{});
  declare_cast_matrix(kernels, Float8Types{}, Types<float>{});
  declare_cast_matrix(kernels, Types<float>{}, Float8Types{});
  declare_scaling<>(kernels, "multiply");
  declare_scaling<float>(kernels, "multiply_add");
  declare_cast<float, BFloat16, widen_bfloat16>(kernels);
  declare_cast<float, Float16, widen_float16>(kernels);
  declare_cast<Float16, float, narrow_to_float16>(kernels);
  declare_cast<Float16, BFloat16, bfloat16_to_float16>(kernels);
  declare_cast<BFloat16, float, narrow_to_bfloat16>(kernels);
}

}  // namespace hptio::avx2
HPTIO_END_TARGET
#endif
