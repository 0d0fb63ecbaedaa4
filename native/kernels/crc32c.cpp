// CRC32C for each instruction set. Each `crc32c_update` advances the CRC register over some bytes,
// without the inversions before and after.
#include "kernels/crc32c.h"

#include "kernels/vectors.h"

namespace hptio {
namespace {

// Multiplies a remainder by x. The bits are reflected: the top one is the coefficient of x^0.
constexpr uint32_t crc_times_x(uint32_t remainder) {
  return (remainder >> 1) ^ (remainder & 1 ? 0x82F63B78u : 0);
}

// The factor that moves a remainder past `bytes` more input. Multiplying adds x^33 by itself.
template <size_t bytes>
constexpr uint32_t kCrcShift = [] {
  uint32_t power = 1u << 31;
  for (size_t i = 33; i < 8 * bytes; ++i) power = crc_times_x(power);
  return power;
}();

// kTables[k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = crc_times_x(remainder);
      table[byte] = remainder;
    }
  }
  return tables;
}();

}  // namespace

namespace scalar {

uint32_t crc32c_update(uint32_t crc, Bytes data) {
  for (; data.size() >= 8; data = data.subspan(8)) {
    const uint64_t word = load<uint64_t>(data.data()) ^ crc;
    crc = 0;
    for (size_t i = 0; i < 8; ++i) crc ^= kTables[7 - i][(word >> (8 * i)) & 255];
  }
  for (uint8_t byte : data) crc = (crc >> 8) ^ kTables[0][(crc ^ byte) & 255];
  return crc;
}

}  // namespace scalar
}  // namespace hptio

#if defined(__x86_64__)
HPTIO_BEGIN_TARGET("avx2,bmi,bmi2,f16c,pclmul,popcnt,crc32")
namespace hptio::avx2 {
namespace {

// The CRC instruction and carry-less multiplication run on different units, so each stripe of the
// input is shared between them: one part is folded by multiplication, and three go to the
// instruction.
constexpr size_t kSteps = 32, kFolds = 4, kLanes = 3;

// Moves `value` past `bytes` more input and adds `next`, which leaves the remainder as it was.
template <size_t bytes>
__m128i fold(__m128i value, __m128i next) {
  const __m128i factors = _mm_set_epi64x(kCrcShift<bytes>, kCrcShift<bytes + 8>);
  return _mm_clmulepi64_si128(value, factors, 0x00) ^ _mm_clmulepi64_si128(value, factors, 0x11) ^
         next;
}

// The same for two pairs. With the intrinsic, the compiler would assume VPCLMULQDQ in all callers.
template <size_t bytes>
Vector fold(Vector value, Vector next) {
  constexpr uint32_t low = kCrcShift<bytes + 8>, high = kCrcShift<bytes>;
  const Vector factors = _mm256_set_epi64x(high, low, high, low);
  Vector lows, highs;
  asm volatile("vpclmulqdq $0x00, %2, %1, %0" : "=x"(lows) : "x"(value), "x"(factors));
  asm volatile("vpclmulqdq $0x11, %2, %1, %0" : "=x"(highs) : "x"(value), "x"(factors));
  return lows ^ highs ^ next;
}

__m128i fold_to_128_bits(__m128i value) { return value; }
__m128i fold_to_128_bits(Vector value) {
  return fold<16>(_mm256_castsi256_si128(value), _mm256_extracti128_si256(value, 1));
}

template <size_t bytes>
uint64_t shift(uint64_t crc) {
  const __m128i product =
      _mm_clmulepi64_si128(_mm_cvtsi64_si128(crc), _mm_cvtsi64_si128(kCrcShift<bytes>), 0);
  return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

// Advances the CRC over all whole stripes, and removes them from `data`. The first argument only
// gives the type of the values that are folded.
template <size_t lane_step, class Folded>
uint64_t update_stripes(Folded, uint64_t crc, Bytes& data) {
  constexpr size_t kWidth = sizeof(Folded), kFoldStep = kFolds * kWidth;
  constexpr size_t kStepBytes = kFoldStep + kLanes * lane_step;
  constexpr size_t kLaneBytes = kSteps * lane_step, kStripeBytes = kSteps * kStepBytes;
  for (; data.size() >= kStripeBytes; data = data.subspan(kStripeBytes)) {
    const uint8_t* const stripe = data.data();
    Folded folded[kFolds] = {};
    uint64_t lanes[kLanes] = {};
    for (size_t step = 0; step < kSteps; ++step) {
      // Bytes from a disk are in no cache, and the processor cannot predict four short streams.
      const uint8_t* ahead = stripe + kStripeBytes + step * kStepBytes;
      for (size_t at = 0; at < kStepBytes; at += 64) __builtin_prefetch(ahead + at);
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
    const __m128i last = fold_to_128_bits(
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
  // From Zen 3 and Ice Lake on, a processor multiplies two pairs at once.
  if (kHasWideClmul) crc = update_stripes<40>(Vector{}, crc, data);
  crc = update_stripes<24>(__m128i{}, crc, data);
  for (; data.size() >= 8; data = data.subspan(8)) {
    crc = _mm_crc32_u64(crc, load<uint64_t>(data.data()));
  }
  for (uint8_t byte : data) crc = _mm_crc32_u8(static_cast<uint32_t>(crc), byte);
  return static_cast<uint32_t>(crc);
}

}  // namespace hptio::avx2
HPTIO_END_TARGET

namespace hptio::avx512 {
using avx2::crc32c_update;  // Folding wider vectors gains a load or a save only 1%.
}

#elif defined(__aarch64__)
namespace hptio::neon {
namespace {

// Runs Arm's CRC instruction. Compilers disagree on how to enable its intrinsic for one function.
uint32_t step(uint32_t crc, uint64_t word) {
  asm(".arch_extension crc\n crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
  return crc;
}

}  // namespace

uint32_t crc32c_update(uint32_t crc, Bytes data) {
  for (; data.size() >= 8; data = data.subspan(8)) crc = step(crc, load<uint64_t>(data.data()));
  return scalar::crc32c_update(crc, data);
}

}  // namespace hptio::neon
#endif

uint32_t hptio::crc32c(Bytes data, uint32_t before) {
  return ~HPTIO_IN_ACTIVE_ISA(crc32c_update(~before, data));
}
