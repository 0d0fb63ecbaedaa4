// Folds the input into four vectors by carry-less multiplication, which leaves its remainder as it
// was.
#if defined(__x86_64__)
#include "kernels/crc32c.h"
#include "kernels/vectors_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

constexpr size_t kVectors = 4, kStripeBytes = kVectors * kStep;

template <size_t bytes>
Vector fold(Vector value, Vector next) {
  constexpr uint32_t low = kCrcShift<bytes + 8>, high = kCrcShift<bytes>;
  const Vector factors = _mm512_set4_epi64(high, low, high, low);
  return _mm512_clmulepi64_epi128(value, factors, 0x00) ^
         _mm512_clmulepi64_epi128(value, factors, 0x11) ^ next;
}

}  // namespace

uint32_t crc32c_update(uint32_t crc, Bytes data) {
  if (data.size() < kStripeBytes) return avx2::crc32c_update(crc, data);
  Vector folded[kVectors];
  for (size_t k = 0; k < kVectors; ++k) folded[k] = load64(&data[k * kStep]);
  folded[0] ^= Vector{crc};
  while ((data = data.subspan(kStripeBytes)).size() >= kStripeBytes) {
    for (size_t k = 0; k < kVectors; ++k) {
      __builtin_prefetch(&data[k * kStep] + 2048);
      folded[k] = fold<kStripeBytes>(folded[k], load64(&data[k * kStep]));
    }
  }
  uint8_t last[kStep];
  store64(last,
          fold<2 * kStep>(fold<kStep>(folded[0], folded[1]), fold<kStep>(folded[2], folded[3])));
  return avx2::crc32c_update(avx2::crc32c_update(0, last), data);
}

}  // namespace hptio::avx512
HPTIO_END_AVX512
#endif
