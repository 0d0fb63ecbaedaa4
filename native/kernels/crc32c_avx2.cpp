// The CRC instruction and carry-less multiplication run on different units, so each stripe of the
// input is shared between them: one part is folded by multiplication, three go to the instruction.
#if defined(__x86_64__)
#include "kernels/crc32c.h"
#include "kernels/vectors_avx2.h"

HPTIO_BEGIN_TARGET("avx2,bmi,bmi2,f16c,pclmul,popcnt,crc32")
namespace hptio::avx2 {
namespace {

constexpr size_t kSteps = 32, kFolds = 4, kLanes = 3;

template <size_t bytes>
__m128i fold(__m128i value, __m128i next) {
  const __m128i factors = _mm_set_epi64x(kCrcShift<bytes>, kCrcShift<bytes + 8>);
  return _mm_clmulepi64_si128(value, factors, 0x00) ^ _mm_clmulepi64_si128(value, factors, 0x11) ^
         next;
}

// In assembly, since the intrinsic would let the compiler assume VPCLMULQDQ in all its callers.
template <size_t bytes>
Vector fold(Vector value, Vector next) {
  constexpr uint32_t low = kCrcShift<bytes + 8>, high = kCrcShift<bytes>;
  const Vector factors = _mm256_set_epi64x(high, low, high, low);
  Vector lows, highs;
  asm volatile("vpclmulqdq $0x00, %2, %1, %0" : "=x"(lows) : "x"(value), "x"(factors));
  asm volatile("vpclmulqdq $0x11, %2, %1, %0" : "=x"(highs) : "x"(value), "x"(factors));
  return lows ^ highs ^ next;
}

__m128i narrowed(__m128i value) { return value; }
__m128i narrowed(Vector value) {
  return fold<16>(_mm256_castsi256_si128(value), _mm256_extracti128_si256(value, 1));
}

template <size_t bytes>
uint64_t shift(uint64_t crc) {
  const __m128i product =
      _mm_clmulepi64_si128(_mm_cvtsi64_si128(crc), _mm_cvtsi64_si128(kCrcShift<bytes>), 0);
  return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

// Takes whole stripes off `data`. In each step, kFolds values like the first argument are folded.
template <size_t lane_step, class Folded>
uint64_t update_stripes(Folded, uint64_t crc, Bytes& data) {
  constexpr size_t kWidth = sizeof(Folded), kFoldStep = kFolds * kWidth;
  constexpr size_t kStep = kFoldStep + kLanes * lane_step;
  constexpr size_t kLaneBytes = kSteps * lane_step, kStripeBytes = kSteps * kStep;
  for (; data.size() >= kStripeBytes; data = data.subspan(kStripeBytes)) {
    const uint8_t* const stripe = data.data();
    Folded folded[kFolds] = {};
    uint64_t lanes[kLanes] = {};
    for (size_t step = 0; step < kSteps; ++step) {
      // What a disk has delivered is in no cache, and the processor cannot foresee four short
      // streams.
      const uint8_t* ahead = stripe + kStripeBytes + step * kStep;
      for (size_t at = 0; at < kStep; at += 64) __builtin_prefetch(ahead + at);
      for (size_t i = 0; i < kFolds; ++i) {
        Folded next;
        std::memcpy(&next, stripe + step * kFoldStep + i * kWidth, kWidth);
        folded[i] = fold<kFoldStep>(folded[i], next);
      }
      const uint8_t* words = stripe + kSteps * kFoldStep + step * lane_step;
      for (size_t at = 0; at < lane_step; at += 8) {
        for (size_t i = 0; i < kLanes; ++i)
          lanes[i] = _mm_crc32_u64(lanes[i], load<uint64_t>(words + i * kLaneBytes + at));
      }
    }
    const __m128i last = narrowed(
        fold<2 * kWidth>(fold<kWidth>(folded[0], folded[1]), fold<kWidth>(folded[2], folded[3])));
    const uint64_t head =
        _mm_crc32_u64(_mm_crc32_u64(0, _mm_cvtsi128_si64(last)), _mm_extract_epi64(last, 1));
    crc = shift<kStripeBytes>(crc) ^ shift<3 * kLaneBytes>(head) ^ shift<2 * kLaneBytes>(lanes[0]) ^
          shift<kLaneBytes>(lanes[1]) ^ lanes[2];
  }
  return crc;
}

}  // namespace

uint32_t crc32c_update(uint32_t start, Bytes data) {
  uint64_t crc = start;
  // Zen 3 and Alder Lake multiply two pairs at once, although they have no AVX-512.
  if (kHasWideClmul) crc = update_stripes<40>(Vector{}, crc, data);
  crc = update_stripes<24>(__m128i{}, crc, data);
  for (; data.size() >= 8; data = data.subspan(8)) {
    crc = _mm_crc32_u64(crc, load<uint64_t>(data.data()));
  }
  for (uint8_t byte : data) crc = _mm_crc32_u8(static_cast<uint32_t>(crc), byte);
  return static_cast<uint32_t>(crc);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
