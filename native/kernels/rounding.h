// The inner loops of the quantised codec, which rounds groups of floats to small integers.
#pragma once

#include "elementwise/narrow_floats.h"
#include "kernels/bytes.h"

namespace hptio {

enum class FloatType : uint8_t { kBFloat16, kFloat16, kFloat32 };

constexpr size_t width_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

// Magnitudes from 2^-40 to below 2^40 are kept, and all else becomes +0. So no later step meets a
// NaN, an infinity or a subnormal, on which processors and their modes disagree.
constexpr uint32_t kLeastTame = (127 - 40) << 23, kTameRange = 80 << 23;
constexpr float tamed(float value) {
  return float_of((bits_of(value) & ~kSignBit) - kLeastTame < kTameRange ? bits_of(value) : 0);
}

// A value is `(value - origin) * inverse` steps from its group's origin. Its code is that plus
// `bias`, kept from 0 to `limit`, and rounded down. If `mirrored`, that goes for the magnitude.
struct Rounding {
  float bias, limit;
  bool mirrored;
  int table_shift;
};

// `group` is 16 or 32 values, and `n` is a multiple of 32.
struct RoundingKernels {
  // Tames values at any alignment. With `halved`, it first rounds them to float16.
  void (*widen)(const uint8_t* values, FloatType type, bool halved, size_t n, float* out);
  // The least and the greatest of each group. `n` is a multiple of 256.
  void (*extremes)(const float* values, size_t n, size_t group, float* lows, float* highs);
  // `tables` may be null. It gets the sixteenths that rounding dropped, shifted by `table_shift`.
  void (*round)(const float* values, size_t n, size_t group, const float* origins,
                const float* inverses, Rounding rounding, uint8_t* codes, uint16_t* tables);
};

// Those of the active instruction set. Compilers vectorise the portable ones for NEON.
const RoundingKernels& rounding_kernels();

namespace avx2 {
extern const RoundingKernels kRoundingKernels;
}

}  // namespace hptio
