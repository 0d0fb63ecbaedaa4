// The portable reference.
#include "kernels/rounding.h"

#include "kernels/isa.h"

namespace hptio {
namespace {

template <class T>
void widen_all(const uint8_t* values, size_t n, float* out) {
  for (size_t i = 0; i < n; ++i) out[i] = T{load<uint16_t>(values + 2 * i)}.widened();
}

void widen(const uint8_t* values, FloatType type, bool halved, size_t n, float* out) {
  if (type == FloatType::kBFloat16) widen_all<BFloat16>(values, n, out);
  if (type == FloatType::kFloat16) widen_all<Float16>(values, n, out);
  if (type == FloatType::kFloat32) std::memcpy(out, values, 4 * n);
  if (halved) {
    for (size_t i = 0; i < n; ++i) out[i] = Float16::from(out[i]).widened();
  }
  for (size_t i = 0; i < n; ++i) out[i] = tamed(out[i]);
}

// Between a float's bits and an integer of the same order, whose extremes compilers can vectorise.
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

void round(const float* values, size_t n, size_t group, const float* origins, const float* inverses,
           Rounding rounding, uint8_t* codes, uint16_t* tables) {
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

const RoundingKernels& rounding_kernels() {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx2)) return avx2::kRoundingKernels;
#endif
  static constexpr RoundingKernels kPortable = {widen, extremes, round};
  return kPortable;
}

}  // namespace hptio
