#if defined(__x86_64__)
#include <immintrin.h>

#include "elementwise/loops.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

constexpr Isa kIsa = Isa::kAvx2;
constexpr size_t kWidth = 32, kAlignment = 32;
#include "elementwise/loops.inc"

bool any_nan(__m256 a, __m256 b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)); }

// `fast` converts 16 elements, unless there is a NaN among them: the instructions would change its
// bits in another way than NumPy does.
template <class To, class From, bool (*fast)(To*, const From*)>
void cast_loop(void* out, const void* const* inputs, size_t n) {
  To* to = static_cast<To*>(out);
  const From* from = static_cast<const From*>(inputs[0]);
  for (size_t i = 0; i < n; i += 16) {
    if (!fast(to + i, from + i)) [[unlikely]]
      std::transform(from + i, from + i + 16, to + i, Cast<To>{});
  }
}

bool widen_float16(float* to, const Float16* from) {
  const auto* halves = reinterpret_cast<const __m128i*>(from);
  const __m256 a = _mm256_cvtph_ps(_mm_loadu_si128(halves)),
               b = _mm256_cvtph_ps(_mm_loadu_si128(halves + 1));
  _mm256_store_ps(to, a);
  _mm256_store_ps(to + 8, b);
  return !any_nan(a, b);
}

bool narrow_to_float16(Float16* to, const float* from) {
  const __m256 a = _mm256_loadu_ps(from), b = _mm256_loadu_ps(from + 8);
  auto* halves = reinterpret_cast<__m128i*>(to);
  _mm_store_si128(halves, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT));
  _mm_store_si128(halves + 1, _mm256_cvtps_ph(b, _MM_FROUND_TO_NEAREST_INT));
  return !any_nan(a, b);
}

__m256i rounded_top_halves(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values),
                odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
  return _mm256_srli_epi32(_mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd),
                           16);
}

bool narrow_to_bfloat16(BFloat16* to, const float* from) {
  const __m256 a = _mm256_loadu_ps(from), b = _mm256_loadu_ps(from + 8);
  const __m256i packed = _mm256_packus_epi32(rounded_top_halves(a), rounded_top_halves(b));
  _mm256_store_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0b11011000));
  return !any_nan(a, b);
}

template <class To, class From, bool (*fast)(To*, const From*)>
void declare_cast(Kernels& kernels) {
  kernels.push_back({.operation = "cast",
                     .out = kElementType<To>,
                     .inputs = kElementTypes<From>,
                     .loop = cast_loop<To, From, fast>,
                     .isa = kIsa,
                     .width = 16,
                     .alignment = 32});
}

}  // namespace

void declare_kernels(Kernels& kernels) {
  declare_simple_operations(kernels, OrderedTypes{});
  declare_cast_matrix(kernels, Types<Bool, int8_t, uint8_t, int32_t, float, double>{},
                      Types<float, double>{});
  declare_cast_matrix(kernels, Types<BFloat16>{}, Types<float>{});
  declare_cast_matrix(kernels, Float8Types{}, Types<float>{});
  declare_cast_matrix(kernels, Types<float>{}, Float8Types{});
  declare_cast<float, Float16, widen_float16>(kernels);
  declare_cast<Float16, float, narrow_to_float16>(kernels);
  declare_cast<BFloat16, float, narrow_to_bfloat16>(kernels);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
