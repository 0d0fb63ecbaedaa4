// Floats of 16 and 8 bits. Conversions round to nearest even, treat overflow and NaN as NumPy and
// ml_dtypes do, and have no branches, so that compilers can vectorise them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <string_view>

namespace hptio {

constexpr uint32_t kSignBit = 0x80000000, kInfinityBits = 0x7F800000, kQuietNanBits = 0x7FC00000;

constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// Between the magnitude of a float and that of a smaller format, leaving out infinity and NaN.
template <int mantissa_bits, int bias>
struct Magnitudes {
  static constexpr int kShift = 23 - mantissa_bits;
  static constexpr int32_t kRebias = (127 - bias) << 23, kLeastNormal = kRebias + (1 << 23);

  static constexpr int32_t narrow(int32_t wide) {
    // Adding this leaves a subnormal's code in the lowest bits, rounded by the addition itself.
    constexpr int32_t aligner = kLeastNormal + (kShift << 23);
    const int32_t subnormal = bits_of(float_of(wide) + float_of(aligner)) - aligner;
    const int32_t normal =
        (wide - kRebias + (1 << (kShift - 1)) - 1 + ((wide >> kShift) & 1)) >> kShift;
    return wide < kLeastNormal ? subnormal : normal;
  }

  static constexpr uint32_t widen(int32_t code) {
    const float subnormal =
        static_cast<float>(code) * float_of(kLeastNormal - (mantissa_bits << 23));
    return code < (1 << mantissa_bits) ? bits_of(subnormal) : (code << kShift) + kRebias;
  }
};

constexpr int32_t magnitude_bits(float value) { return bits_of(value) & ~kSignBit; }
constexpr bool is_nan_magnitude(int32_t bits) { return bits > static_cast<int32_t>(kInfinityBits); }

struct Float16 {
  static constexpr std::string_view kName = "float16";
  using Finite = Magnitudes<10, 15>;
  uint16_t bits;

  static constexpr Float16 from(float value) {
    const int32_t wide = magnitude_bits(value);
    const int32_t nan = 0x7C00 | std::max((wide >> 13) & 0x3FF, 1);
    const int32_t code = is_nan_magnitude(wide) ? nan : std::min(Finite::narrow(wide), 0x7C00);
    return {static_cast<uint16_t>(code | (bits_of(value) >> 16 & 0x8000))};
  }
  constexpr float widened() const {
    const int32_t code = bits & 0x7FFF;
    return float_of((code >= 0x7C00 ? kInfinityBits | code << 13 : Finite::widen(code)) |
                    (bits & 0x8000u) << 16);
  }
};

struct BFloat16 {
  static constexpr std::string_view kName = "bfloat16";
  uint16_t bits;

  static constexpr BFloat16 from(float value) {
    const uint32_t wide = bits_of(value), rounded = wide + 0x7FFF + ((wide >> 16) & 1);
    return {static_cast<uint16_t>((value != value ? (wide & kSignBit) | kQuietNanBits : rounded) >>
                                  16)};
  }
  constexpr float widened() const { return float_of(uint32_t{bits} << 16); }
};

// Codes above `most` are infinity or NaN. With `unsigned_zero`, NaN takes the place of -0.
template <class Self, int mantissa_bits, int bias, int32_t most, int32_t nan, bool unsigned_zero>
struct Float8 {
  using Finite = Magnitudes<mantissa_bits, bias>;
  uint8_t bits;

  static constexpr Self from(float value) {
    const int32_t wide = magnitude_bits(value);
    const int32_t code = is_nan_magnitude(wide) ? nan : std::min(Finite::narrow(wide), most + 1);
    const int32_t sign = unsigned_zero && code == 0 ? 0 : bits_of(value) >> 24 & 0x80;
    return {{static_cast<uint8_t>(code | sign)}};
  }
  constexpr float widened() const {
    const int32_t code = bits & 0x7F;
    const uint32_t beyond = code == most + 1 && code != nan ? kInfinityBits : kQuietNanBits;
    const bool is_finite = unsigned_zero ? bits != nan : code <= most;
    return float_of((is_finite ? Finite::widen(code) : beyond) | (bits & 0x80u) << 24);
  }
};

struct Float8E4M3Fn : Float8<Float8E4M3Fn, 3, 7, 0x7E, 0x7F, false> {
  static constexpr std::string_view kName = "float8_e4m3fn";
};
struct Float8E4M3Fnuz : Float8<Float8E4M3Fnuz, 3, 8, 0x7F, 0x80, true> {
  static constexpr std::string_view kName = "float8_e4m3fnuz";
};
struct Float8E5M2 : Float8<Float8E5M2, 2, 15, 0x7B, 0x7E, false> {
  static constexpr std::string_view kName = "float8_e5m2";
};
struct Float8E5M2Fnuz : Float8<Float8E5M2Fnuz, 2, 16, 0x7F, 0x80, true> {
  static constexpr std::string_view kName = "float8_e5m2fnuz";
};

// A bare exponent: powers of two from 2^-127 to 2^127, and NaN for zero and the negatives.
struct Float8E8M0 {
  static constexpr std::string_view kName = "float8_e8m0fnu";
  uint8_t bits;

  static constexpr Float8E8M0 from(float value) {
    const uint32_t wide = bits_of(value);
    const uint32_t code = wide < 0x600000 ? 0 : (wide + 0x400000) >> 23;
    return {static_cast<uint8_t>(wide - 1 >= kInfinityBits ? 0xFF : code)};
  }
  constexpr float widened() const {
    return float_of(bits == 0xFF ? kQuietNanBits : bits == 0 ? 0x400000 : uint32_t{bits} << 23);
  }
};

}  // namespace hptio
