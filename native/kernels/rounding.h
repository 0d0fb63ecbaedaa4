// The inner loops of the quantised codec, which rounds groups of floats to small integers.
#pragma once

#include "elementwise/narrow_floats.h"
#include "kernels/bytes.h"

namespace hptio {

enum class FloatType : uint8_t { kBFloat16, kFloat16, kFloat32 };

constexpr size_t width_of(FloatType type) { return type == FloatType::kFloat32 ? 4 : 2; }

constexpr uint32_t kMinKeptBits = (127 - 40) << 23, kKeptRange = 80 << 23;

// Keeps magnitudes from 2^-40 to below 2^40, and turns all else into +0. So no later step meets a
// NaN, an infinity or a subnormal, on which processors and their modes disagree.
constexpr float flush_extremes(float value) {
  return float_of((bits_of(value) & ~kSignBit) - kMinKeptBits < kKeptRange ? bits_of(value) : 0);
}

// How a value becomes a code. It lies `(value - origin) * inverse` steps from its group's origin.
// Its code is that plus `bias`, clamped from 0 to `limit`, and rounded down. If `mirrored`, the
// magnitude is rounded so, and the sign is kept.
struct Rounding {
  float bias, limit;
  bool mirrored;
  int table_shift;
};

// The kernels of one instruction set. `group` is 16 or 32 values, and `n` is a multiple of 32.
struct RoundingKernels {
  // Converts values at any alignment to float32, perhaps by way of float16, and applies
  // `flush_extremes`.
  void (*widen)(const uint8_t* values, FloatType type, bool via_float16, size_t n, float* out);
  // Finds the minimum and maximum of each group. `n` is a multiple of 256.
  void (*extremes)(const float* values, size_t n, size_t group, float* lows, float* highs);
  // Rounds values to codes. Unless `tables` is null, it gets the sixteenths of a step that rounding
  // dropped, shifted left by `table_shift`.
  void (*round_to_codes)(const float* values, size_t n, size_t group, const float* origins,
                         const float* inverses, Rounding rounding, uint8_t* codes,
                         uint16_t* tables);
};

// Returns the kernels of the active instruction set. Compilers vectorise the portable ones for
// NEON.
const RoundingKernels& rounding_kernels();

}  // namespace hptio
