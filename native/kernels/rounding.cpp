// The rounding kernels, portable and for AVX2.
#include "kernels/rounding.h"

#include "kernels/vectors.h"

namespace hptio {
namespace {

template <class T>
void widen_all(const uint8_t* values, size_t n, float* out) {
  for (size_t i = 0; i < n; ++i) out[i] = T{load<uint16_t>(values + 2 * i)}.widened();
}

void widen(const uint8_t* values, FloatType type, bool via_float16, size_t n, float* out) {
  if (type == FloatType::kBFloat16) widen_all<BFloat16>(values, n, out);
  if (type == FloatType::kFloat16) widen_all<Float16>(values, n, out);
  if (type == FloatType::kFloat32) std::memcpy(out, values, 4 * n);
  if (via_float16) {
    for (size_t i = 0; i < n; ++i) out[i] = Float16::from(out[i]).widened();
  }
  for (size_t i = 0; i < n; ++i) out[i] = flush_extremes(out[i]);
}

// Turns a float's bits into an integer of the same order, or back. Compilers can vectorise the
// extremes of integers.
int32_t ordered(int32_t bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); }

void extremes(const float* values, size_t n, size_t group, float* lows, float* highs) {
  for (size_t g = 0; g < n / group; ++g) {
    int32_t low = INT32_MAX, high = INT32_MIN;
    for (size_t i = 0; i < group; ++i) {
      const int32_t value = ordered(bits_of(values[g * group + i]));
      low = std::min(low, value);
      high = std::max(high, value);
    }
    lows[g] = float_of(ordered(low));
    highs[g] = float_of(ordered(high));
  }
}

void round_to_codes(const float* values, size_t n, size_t group, const float* origins,
                    const float* inverses, Rounding rounding, uint8_t* codes, uint16_t* tables) {
  const uint32_t mirror = rounding.mirrored ? kSignBit : 0;
  for (size_t at = 0; at < n; at += 16) {
    const float origin = origins[at / group], inverse = inverses[at / group];
    int32_t sixteenths[16];
    for (size_t i = 0; i < 16; ++i) {
      const uint32_t steps = bits_of((values[at + i] - origin) * inverse), sign = steps & mirror;
      const float place = float_of(steps ^ sign) + rounding.bias;
      const float above = place > 0 ? place : 0;
      const auto found =
          static_cast<int32_t>(16 * (above < rounding.limit ? above : rounding.limit));
      sixteenths[i] = sign ? 15 - found : found;
    }
    for (size_t i = 0; i < 16; ++i) codes[at + i] = static_cast<uint8_t>(sixteenths[i] >> 4);
    if (!tables) continue;
    for (size_t i = 0; i < 16; ++i)
      tables[at + i] = static_cast<uint16_t>((sixteenths[i] & 15) << rounding.table_shift);
  }
}

}  // namespace

}  // namespace hptio

#if defined(__x86_64__)
HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

template <FloatType type>
void widen_all(const uint8_t* values, bool via_float16, size_t n, float* out) {
  // Doubling drops the sign, and the offset lets a signed comparison stand for an unsigned one.
  const Vector offset = _mm256_set1_epi32(static_cast<int>(kSignBit - 2 * kMinKeptBits)),
               end = _mm256_set1_epi32(static_cast<int>(kSignBit + 2 * kKeptRange));
#pragma GCC unroll 4
  for (size_t i = 0; i < n; i += 8) {
    const uint8_t* from = values + i * width_of(type);
    // Fetches the next strip while this one is rounded.
    if (i % 16 == 0) _mm_prefetch(reinterpret_cast<const char*>(from) + 8192, _MM_HINT_T1);
    __m256 wide;
    if constexpr (type == FloatType::kBFloat16) {
      wide = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128_bits(from)), 16));
    } else if constexpr (type == FloatType::kFloat16) {
      wide = _mm256_cvtph_ps(load_128_bits(from));
    } else {
      wide = _mm256_castsi256_ps(load_vector(from));
    }
    if (via_float16) wide = _mm256_cvtph_ps(_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
    const Vector bits = _mm256_castps_si256(wide);
    const Vector place = _mm256_add_epi32(_mm256_add_epi32(bits, bits), offset);
    store_vector(out + i, _mm256_and_si256(bits, _mm256_cmpgt_epi32(end, place)));
  }
}

void widen(const uint8_t* values, FloatType type, bool via_float16, size_t n, float* out) {
  if (type == FloatType::kBFloat16) widen_all<FloatType::kBFloat16>(values, via_float16, n, out);
  if (type == FloatType::kFloat16) widen_all<FloatType::kFloat16>(values, via_float16, n, out);
  if (type == FloatType::kFloat32) widen_all<FloatType::kFloat32>(values, via_float16, n, out);
}

struct Extremes {
  __m256 low, high;
};

// Finds the extremes of `count` groups. Each round of merging halves the lanes that a group takes.
template <size_t group, size_t count>
inline Extremes extremes_of(const float* values) {
  if constexpr (count == 1) {
    Extremes found{_mm256_loadu_ps(values), _mm256_loadu_ps(values)};
    for (size_t i = 8; i < group; i += 8) {
      const __m256 next = _mm256_loadu_ps(values + i);
      found = {_mm256_min_ps(found.low, next), _mm256_max_ps(found.high, next)};
    }
    return found;
  } else {
    const Extremes a = extremes_of<group, count / 2>(values),
                   b = extremes_of<group, count / 2>(values + group * count / 2);
    if constexpr (count == 8) {
      return {_mm256_min_ps(_mm256_blend_ps(a.low, b.low, 0xF0),
                            _mm256_permute2f128_ps(a.low, b.low, 0x21)),
              _mm256_max_ps(_mm256_blend_ps(a.high, b.high, 0xF0),
                            _mm256_permute2f128_ps(a.high, b.high, 0x21))};
    } else {
      return {_mm256_min_ps(_mm256_shuffle_ps(a.low, b.low, 0x88),
                            _mm256_shuffle_ps(a.low, b.low, 0xDD)),
              _mm256_max_ps(_mm256_shuffle_ps(a.high, b.high, 0x88),
                            _mm256_shuffle_ps(a.high, b.high, 0xDD))};
    }
  }
}

void extremes(const float* values, size_t n, size_t group, float* lows, float* highs) {
  for (size_t at = 0; at < n; at += 8 * group, lows += 8, highs += 8) {
    const Extremes found =
        group == 16 ? extremes_of<16, 8>(values + at) : extremes_of<32, 8>(values + at);
    _mm256_storeu_ps(lows, found.low);
    _mm256_storeu_ps(highs, found.high);
  }
}

// Computes 16 codes in sixteenths of a step, in the order that packing leaves: 0-3, 8-11, 4-7,
// 12-15. Multiplying everything by 16 beforehand changes no rounding.
template <bool mirrored>
inline Vector sixteenths_of(const float* values, float origin, float inverse, __m256 bias,
                            __m256 limit) {
  const __m256 origins = _mm256_set1_ps(origin), inverses = _mm256_set1_ps(16 * inverse);
  Vector steps[2], found[2];
  for (size_t k = 0; k < 2; ++k) {
    __m256 scaled =
        _mm256_mul_ps(_mm256_sub_ps(_mm256_loadu_ps(values + 8 * k), origins), inverses);
    steps[k] = _mm256_castps_si256(scaled);
    if (mirrored) scaled = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), scaled);
    // What is too negative for an integer becomes the least one, which packing turns into 0.
    found[k] = _mm256_cvttps_epi32(_mm256_min_ps(_mm256_add_ps(scaled, bias), limit));
  }
  const Vector packed = _mm256_packus_epi32(found[0], found[1]);
  if (!mirrored) return packed;
  const Vector negative = _mm256_srai_epi16(_mm256_packs_epi32(steps[0], steps[1]), 15);
  return _mm256_add_epi16(_mm256_xor_si256(packed, negative),
                          _mm256_and_si256(negative, splat16(16)));
}

template <bool mirrored>
void round_all(const float* values, size_t n, size_t group, const float* origins,
               const float* inverses, Rounding rounding, uint8_t* codes, uint16_t* tables) {
  const __m256 bias = _mm256_set1_ps(16 * rounding.bias);
  const __m256 limit = _mm256_set1_ps(16 * rounding.limit);
  const __m128i shift = _mm_cvtsi32_si128(rounding.table_shift);
  const size_t second = group == 16;
  for (size_t at = 0, g = 0; at < n; at += 32, g += 1 + second) {
    const Vector halves[] = {
        sixteenths_of<mirrored>(values + at, origins[g], inverses[g], bias, limit),
        sixteenths_of<mirrored>(values + at + 16, origins[g + second], inverses[g + second], bias,
                                limit)};
    const Vector bytes =
        _mm256_packs_epi16(_mm256_srai_epi16(halves[0], 4), _mm256_srai_epi16(halves[1], 4));
    store_vector(codes + at,
                 _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    if (!tables) continue;
    for (size_t k = 0; k < 2; ++k) {
      const Vector dropped = _mm256_sll_epi16(_mm256_and_si256(halves[k], splat16(15)), shift);
      store_vector(tables + at + 16 * k, _mm256_permute4x64_epi64(dropped, 0b11011000));
    }
  }
}

void round_to_codes(const float* values, size_t n, size_t group, const float* origins,
                    const float* inverses, Rounding rounding, uint8_t* codes, uint16_t* tables) {
  (rounding.mirrored ? round_all<true> : round_all<false>)(values, n, group, origins, inverses,
                                                           rounding, codes, tables);
}

}  // namespace

const RoundingKernels kRoundingKernels = {widen, extremes, round_to_codes};

}  // namespace hptio::avx2
HPTIO_END_TARGET
#endif

const hptio::RoundingKernels& hptio::rounding_kernels() {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx2)) return avx2::kRoundingKernels;
#endif
  static constexpr RoundingKernels kPortable = {widen, extremes, round_to_codes};
  return kPortable;
}
