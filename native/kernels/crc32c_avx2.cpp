// The CRC instruction and carry-less multiplication run on different units, so each stripe of the
// input is shared between them: one part is folded by multiplication, three go to the instruction.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels/crc32c.h"
#include "kernels/isa.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {
namespace {

constexpr size_t kSteps = 32;
constexpr size_t kFoldStep = 64, kLaneStep = 24, kLanes = 3;
constexpr size_t kFoldBytes = kSteps * kFoldStep, kLaneBytes = kSteps * kLaneStep;
constexpr size_t kStripeBytes = kFoldBytes + kLanes * kLaneBytes;

template <size_t bytes>
__m128i fold(__m128i value, __m128i next) {
  const __m128i factors = _mm_set_epi64x(kCrcShift<bytes>, kCrcShift<bytes + 8>);
  return _mm_clmulepi64_si128(value, factors, 0x00) ^ _mm_clmulepi64_si128(value, factors, 0x11) ^
         next;
}

template <size_t bytes>
uint64_t shift(uint64_t crc) {
  const __m128i product =
      _mm_clmulepi64_si128(_mm_cvtsi64_si128(crc), _mm_cvtsi64_si128(kCrcShift<bytes>), 0);
  return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

uint64_t update_stripe(uint64_t crc, const uint8_t* stripe) {
  __m128i folded[4] = {};
  uint64_t lanes[kLanes] = {};
  for (size_t step = 0; step < kSteps; ++step) {
    // What a disk has delivered is in no cache, and the processor cannot foresee four short
    // streams.
    const uint8_t* ahead = stripe + kStripeBytes + step * (kStripeBytes / kSteps);
    for (size_t at = 0; at < kStripeBytes / kSteps; at += 64) __builtin_prefetch(ahead + at);
    const auto* vectors = reinterpret_cast<const __m128i*>(stripe + step * kFoldStep);
    for (size_t i = 0; i < 4; ++i) {
      folded[i] = fold<kFoldStep>(folded[i], _mm_loadu_si128(vectors + i));
    }
    const uint8_t* words = stripe + kFoldBytes + step * kLaneStep;
    for (size_t at = 0; at < kLaneStep; at += 8) {
      for (size_t i = 0; i < kLanes; ++i) {
        lanes[i] = _mm_crc32_u64(lanes[i], load<uint64_t>(words + i * kLaneBytes + at));
      }
    }
  }
  const __m128i last = fold<32>(fold<16>(folded[0], folded[1]), fold<16>(folded[2], folded[3]));
  const uint64_t head =
      _mm_crc32_u64(_mm_crc32_u64(0, _mm_cvtsi128_si64(last)), _mm_extract_epi64(last, 1));
  return shift<kStripeBytes>(crc) ^ shift<3 * kLaneBytes>(head) ^ shift<2 * kLaneBytes>(lanes[0]) ^
         shift<kLaneBytes>(lanes[1]) ^ lanes[2];
}

}  // namespace

uint32_t crc32c_update(uint32_t start, Bytes data) {
  uint64_t crc = start;
  for (; data.size() >= kStripeBytes; data = data.subspan(kStripeBytes)) {
    crc = update_stripe(crc, data.data());
  }
  for (; data.size() >= 8; data = data.subspan(8)) {
    crc = _mm_crc32_u64(crc, load<uint64_t>(data.data()));
  }
  for (uint8_t byte : data) crc = _mm_crc32_u8(static_cast<uint32_t>(crc), byte);
  return static_cast<uint32_t>(crc);
}

}  // namespace hptio::avx2
HPTIO_END_AVX2
#endif
