// Transcendental functions without branches or tables, so that compilers vectorise them. They use
// only correctly rounded arithmetic, and so give the same bits on every instruction set.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "elementwise/types.h"

namespace hptio::math {

template <Real T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
template <Real T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <Real T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();
template <Real T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <Real T>
constexpr T kBias = std::numeric_limits<T>::max_exponent - 1;
// Adding this rounds a number to a whole one, and leaves that in the lowest bits.
template <Real T>
constexpr T kRounder = Bits<T>{3} << (kMantissaBits<T> - 1);
// Constants in two parts. The first is so short that its multiples are exact.
constexpr double kLn2High = 0x1.62e4p-1, kLn2Low = 0x1.7f7d1cf79abcap-20;
constexpr double kPiHigh = 0x1.921fb544p+1, kPiLow = 0x1.0b4611a626331p-33;

template <Real T>
T nearest_whole(T x) {
  return x + kRounder<T> - kRounder<T>;
}

// Computes 2^exponent, for a whole exponent in the range of normal numbers.
template <Real T>
T power_of_two(T exponent) {
  return std::bit_cast<T>(std::bit_cast<Bits<T>>(exponent + (kRounder<T> + kBias<T>))
                          << kMantissaBits<T>);
}

// Caps `x` at `limit`. NaN stays.
template <Real T>
T at_most(T x, T limit) {
  return limit < x ? limit : x;
}

// Evaluates a polynomial. Its even and odd terms go apart, since one chain of operations would
// leave the processor idle.
template <auto coefficients, size_t first = 0, size_t step = 1, Real T>
T polynomial(T x) {
  if constexpr (first + step >= coefficients.size()) {
    return static_cast<T>(coefficients[first]);
  } else {
    return polynomial<coefficients, first, 2 * step>(x * x) +
           x * polynomial<coefficients, first + step, 2 * step>(x * x);
  }
}

// Lists 1 / first!, 1 / (first + step)!, and so on.
template <size_t terms>
constexpr auto inverse_factorials(int first, int step) {
  std::array<double, terms> result;
  for (int i = 0; i < int{terms}; ++i) {
    double factorial = 1;
    for (int k = first + i * step; k > 1; --k) factorial *= k;
    result[i] = 1 / factorial;
  }
  return result;
}

// e^x as 2^exponent * (1 + excess).
template <Real T>
struct Exponential {
  T exponent, excess;
};

template <Real T, size_t terms = sizeof(T) == 4 ? 6 : 12>
Exponential<T> exponential(T x) {
  const T exponent = nearest_whole(x * std::numbers::log2e_v<T>);
  const T rest = x - exponent * T(kLn2High) - exponent * T(kLn2Low);
  return {exponent, rest + rest * rest * polynomial<inverse_factorials<terms>(2, 1)>(rest)};
}

template <Real T>
T exp(T x) {
  const auto [exponent, excess] = exponential(-at_most(-at_most(x, kBias<T>), kBias<T>));
  // In two steps, which reach infinity and the subnormals.
  const T half = nearest_whole(exponent / 2);
  return (1 + excess) * power_of_two(half) * power_of_two(exponent - half);
}

template <Real T>
T tanh(T x) {
  const auto [exponent, excess] = exponential(2 * at_most(std::abs(x), T{20}));
  const T scale = power_of_two(exponent), expm1 = scale * excess + (scale - 1);
  return std::copysign(expm1 / (expm1 + 2), x);
}

// Computes the logarithm of x * 2^shift, for a positive, normal x.
template <Real T, size_t terms = sizeof(T) == 4 ? 4 : 10>
T log_of_normal(T x, T shift = 0) {
  // The series of 2 * atanh(s), from its second term on.
  constexpr auto series = [] {
    std::array<double, terms> result;
    for (size_t i = 0; i < terms; ++i) result[i] = 2.0 / (2 * i + 3);
    return result;
  }();
  // Split into a power of two and a factor between the roots of 1/2 and of 2.
  constexpr auto least = std::bit_cast<Bits<T>>(std::numbers::sqrt2_v<T> / 2);
  const auto bits = std::bit_cast<Bits<T>>(x) + (std::bit_cast<Bits<T>>(T{1}) - least);
  const T biased = std::bit_cast<T>(bits >> kMantissaBits<T> | std::bit_cast<Bits<T>>(kRounder<T>));
  const T exponent = biased - (kRounder<T> + kBias<T> - shift);
  const T excess = std::bit_cast<T>(least + bits % (Bits<T>{1} << kMantissaBits<T>)) - 1;
  const T s = excess / (2 + excess);
  const T deficit = s * (excess - s * s * polynomial<series>(s * s));
  return exponent * T(kLn2High) + (excess - (deficit - exponent * T(kLn2Low)));
}

template <Real T>
T log(T x) {
  const T shift = x < std::numeric_limits<T>::min() ? -64 : 0;
  const T result = log_of_normal(x * power_of_two(-shift), shift);
  const T special = x == 0 ? -kInfinity<T> : x < 0 ? kNan<T> : x;
  return x > 0 && x < kInfinity<T> ? result : special;
}

template <Real T>
T log1p(T x) {
  // The second term makes up for the rounding of the sum.
  const T sum = 1 + x, result = log_of_normal(sum) + (x - (sum - 1)) / sum;
  const T special = sum == 0 ? -kInfinity<T> : sum < 0 ? kNan<T> : x;
  return sum > 0 && sum < kInfinity<T> && sum != 1 ? result : special;
}

inline float erf(float x) {
  // Minimax fits: of erf(x) / x - 1 in x * x up to 1, and of log(erfc(x)) in x - 1 from there to 4.
  constexpr std::array near{0.128379166,  -0.376126258,    0.112835851,   -0.026853811,
                            0.0051883256, -0.000801017331, 7.85378759e-05};
  constexpr std::array far{-1.84960552,   -2.63896681,    -0.843118371,  -0.0415005192,
                           0.00989055222, -0.00182587181, 0.000185486206};
  const float size = at_most(std::abs(x), 4.0f);
  const auto [exponent, excess] = exponential(polynomial<far>(size - 1));
  const float large = 1 - (1 + excess) * power_of_two(exponent);
  const float small = size + size * polynomial<near>(size * size);
  return std::copysign(size < 1 ? small : large, x);
}

// The rest are fast paths, computed in double. For the operands named, they give NaN, and the
// caller falls back on the C library.

// Gives NaN unless both operands are positive and finite.
inline float log_base(float x, float base) {
  const double result = log_of_normal<double, 5>(x) * (1 / log_of_normal<double, 5>(base));
  return x > 0 && base > 0 && x + base < kInfinity<float> ? static_cast<float>(result)
                                                          : kNan<float>;
}

// Gives NaN for a base of 0, or an infinite operand.
inline float pow(float base, float power) {
  const double logarithm = power * log_of_normal<double, 6>(std::abs(base));
  const auto [exponent, excess] = exponential<double, 7>(-at_most(-at_most(logarithm, 99.), 120.));
  const float size = static_cast<float>((1 + excess) * power_of_two(exponent));
  const float whole = nearest_whole(power);
  const uint32_t odd = bits_of(power + kRounder<float>) << 31;
  const bool is_usual = (base > 0 || (base < 0 && whole == power)) &&
                        std::abs(base) < kInfinity<float> && std::abs(power) < 0x1p22f;
  return is_usual ? float_of(bits_of(size) | (bits_of(base) & odd)) : kNan<float>;
}

// Computes the sine of x, or with a phase of 1/2 the cosine. Gives NaN from a million radians on.
inline float sine(float x, double phase) {
  const double shifted = (x * std::numbers::inv_pi + phase) + kRounder<double>;
  const double half_turns = shifted - kRounder<double> - phase;
  const double rest = x - half_turns * kPiHigh - half_turns * kPiLow;
  const double value = rest * polynomial<inverse_factorials<7>(1, 2)>(-rest * rest);
  const uint64_t sign = std::bit_cast<uint64_t>(shifted) << 63;
  const auto result =
      static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(value) ^ sign));
  return std::abs(x) < 1e6f ? result : kNan<float>;
}

// Computes the remainder with the divisor's sign. Gives NaN for quotients so large that the product
// would be rounded.
inline float remainder(float a, float b) {
  const double quotient = std::floor(double{a} / b);
  const float rest = std::copysign(static_cast<float>(a - quotient * b), b);
  return std::abs(static_cast<float>(quotient)) < 0x1p28f ? rest : kNan<float>;
}

// Gives NaN for an infinity beside a NaN.
inline float hypot(float a, float b) {
  return static_cast<float>(std::sqrt(double{a} * a + double{b} * b));
}

}  // namespace hptio::math
