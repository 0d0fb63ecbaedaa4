// What each operation and cast does to one element. An operation exists for just those types that
// it can be called with.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

#include "elementwise/functions.h"
#include "elementwise/types.h"

namespace hptio::op {

template <class T>
concept Boolean = std::same_as<T, bool>;
template <class T>
concept Bitwise = std::integral<T>;
template <class T>
concept Ordered = std::integral<T> || Real<T>;
template <class T>
concept Signable = Integer<T> || Inexact<T>;

// Makes one operation from functions for different types.
template <class... Function>
struct Overloads : Function... {
  using Function::operator()...;
};
template <class... Function>
Overloads(Function...) -> Overloads<Function...>;

// An operation with a fast path. For float, `fast` is tried first, and `general` gets only the
// elements for which that gives NaN.
template <class Usual, class General>
struct WithFastPath : General {
  constexpr WithFastPath(Usual, General general) : General(general) {}
  static constexpr Usual fast{};
};

// Converts an integer to an unsigned type at least as wide as an int, in which overflow is defined
// to wrap around.
template <class T>
constexpr auto wrapping(T x) {
  if constexpr (Integer<T>) {
    return static_cast<std::common_type_t<unsigned, std::make_unsigned_t<T>>>(x);
  } else {
    return x;
  }
}

template <Integer T>
constexpr bool is_negative(T x) {
  return std::cmp_less(x, 0);
}
template <Integer T>
constexpr bool shifts_out(T count) {
  return static_cast<std::make_unsigned_t<T>>(count) >= 8 * sizeof(T);
}

constexpr auto add = []<class T>(T a, T b) { return static_cast<T>(wrapping(a) + wrapping(b)); };
constexpr auto subtract = []<Signable T>(T a, T b) {
  return static_cast<T>(wrapping(a) - wrapping(b));
};
constexpr auto multiply = []<class T>(T a, T b) -> T {
  if constexpr (Boolean<T>) {
    return a && b;
  } else {
    return static_cast<T>(wrapping(a) * wrapping(b));
  }
};
constexpr auto negative = []<Signable T>(T x) { return static_cast<T>(-wrapping(x)); };
constexpr auto minimum = []<Ordered T>(T a, T b) { return a < b || a != a ? a : b; };
constexpr auto maximum = []<Ordered T>(T a, T b) { return a > b || a != a ? a : b; };

// Clamps to the range from -bound to bound. NaN stays.
constexpr auto clamp = []<Real T>(T x, T bound) {
  const T capped = bound < x ? bound : x;
  return -bound > capped ? -bound : capped;
};

// The remainder has the sign of the divisor, as in Python. An integer divisor of 0 gives 0.
constexpr WithFastPath remainder{
    [](float a, float b) { return math::remainder(a, b); },
    []<Ordered T>(T a, T b) -> T
      requires(!Boolean<T>)
    {
      if constexpr (Real<T>) {
        const T rest = std::fmod(a, b);
        return rest == 0 ? std::copysign(T{0}, b) : (rest < 0) != (b < 0) ? rest + b : rest;
      } else {
        if (b == 0 || std::cmp_equal(b, -1)) return 0;
        const T rest = a % b;
        return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
      }
    }};

constexpr auto abs = []<class T>(T x) {
  if constexpr (Inexact<T>) {
    return std::abs(x);
  } else if constexpr (std::is_signed_v<T>) {
    return x < 0 ? negative(x) : x;
  } else {
    return x;
  }
};
constexpr auto floor = []<Ordered T>(T x) -> T {
  if constexpr (Real<T>) return std::floor(x);
  return x;
};
constexpr auto ceil = []<Ordered T>(T x) -> T {
  if constexpr (Real<T>) return std::ceil(x);
  return x;
};

constexpr auto divide = []<Inexact T>(T a, T b) { return a / b; };
constexpr auto sqrt = []<Inexact T>(T x) { return std::sqrt(x); };
inline constexpr Overloads exp{[]<Real T>(T x) { return math::exp(x); },
                               []<Complex T>(T x) { return std::exp(x); }};
inline constexpr Overloads log{[]<Real T>(T x) { return math::log(x); },
                               []<Complex T>(T x) { return std::log(x); }};
inline constexpr Overloads tanh{[]<Real T>(T x) { return math::tanh(x); },
                                []<Complex T>(T x) { return std::tanh(x); }};
constexpr auto log1p = []<Real T>(T x) { return math::log1p(x); };
inline constexpr Overloads erf{[]<std::same_as<float> T>(T x) { return math::erf(x); },
                               []<std::same_as<double> T>(T x) { return std::erf(x); }};
// The logarithm to any base. Powers of 2 and of 10 give whole numbers.
constexpr WithFastPath log_base{
    [](float x, float base) { return math::log_base(x, base); },
    []<Inexact T>(T x, T base) -> T {
      if constexpr (Complex<T>) {
        return std::log(x) / std::log(base);
      } else {
        return static_cast<T>(base == 10 ? std::log10(double{x})
                                         : std::log2(double{x}) / std::log2(double{base}));
      }
    }};
constexpr WithFastPath pow{
    [](float a, float b) { return math::pow(a, b); },
    []<Inexact T>(T a, T b) -> T { return b == T{0} ? T{1} : std::pow(a, b); }};
constexpr WithFastPath hypot{[](float a, float b) { return math::hypot(a, b); },
                             []<Real T>(T a, T b) { return std::hypot(a, b); }};
constexpr WithFastPath sin{[](float x) { return math::sine(x, 0); },
                           []<Inexact T>(T x) { return std::sin(x); }};
constexpr WithFastPath cos{[](float x) { return math::sine(x, 0.5); },
                           []<Inexact T>(T x) { return std::cos(x); }};

constexpr auto bitwise_and = []<Bitwise T>(T a, T b) { return static_cast<T>(a & b); };
constexpr auto bitwise_or = []<Bitwise T>(T a, T b) { return static_cast<T>(a | b); };
constexpr auto bitwise_xor = []<Bitwise T>(T a, T b) { return static_cast<T>(a ^ b); };
constexpr auto bitwise_not = []<Bitwise T>(T x) { return static_cast<T>(x ^ static_cast<T>(-1)); };
constexpr auto left_shift = []<Integer T>(T a, T count) {
  return static_cast<T>(shifts_out(count) ? 0 : wrapping(a) << count);
};
constexpr auto right_shift = []<Integer T>(T a, T count) {
  return static_cast<T>(shifts_out(count) ? -is_negative(a) : a >> count);
};

constexpr auto equal = []<class T>(T a, T b) { return a == b; };
constexpr auto not_equal = []<class T>(T a, T b) { return a != b; };
constexpr auto less = []<Ordered T>(T a, T b) { return a < b; };
constexpr auto less_equal = []<Ordered T>(T a, T b) { return a <= b; };
constexpr auto greater = []<Ordered T>(T a, T b) { return a > b; };
constexpr auto greater_equal = []<Ordered T>(T a, T b) { return a >= b; };
constexpr auto isnan = []<class T>(T x) { return x != x; };
constexpr auto isinf = []<class T>(T x) -> bool {
  if constexpr (Inexact<T>) return std::isinf(std::real(x)) || std::isinf(std::imag(x));
  return false;
};

// Does two steps of a weighted sum in one pass. Both are rounded, as they would be apart.
constexpr auto multiply_add = []<Real T>(T x, T factor, T addend) { return x * factor + addend; };

// These two take bfloat16 weights, which saves the pass that would widen them.
constexpr auto widen_multiply = [](BFloat16 x, float factor) { return x.widened() * factor; };
constexpr auto widen_multiply_add = [](BFloat16 x, float factor, float addend) {
  return x.widened() * factor + addend;
};

constexpr auto where = []<class T>(bool condition, T a, T b) { return condition ? a : b; };

}  // namespace hptio::op

namespace hptio {

// Converts one element to another type.
template <class To>
struct Cast {
  template <class From>
  To operator()(From x) const {
    if constexpr (requires { x.widened(); }) {
      return (*this)(x.widened());
    } else if constexpr (requires { To::kName; }) {
      return To::from(x);
    } else if constexpr (std::same_as<To, Bool>) {
      return {x != From{}};
    } else if constexpr (Complex<To> && !Complex<From>) {
      return To(static_cast<typename To::value_type>(x));
    } else if constexpr (Complex<From> && !Complex<To>) {
      return (*this)(x.real());
    } else if constexpr (Real<From> && Integer<To>) {
      // C++ leaves values out of range undefined. Here they saturate, and NaN gives 0.
      using Limits = std::numeric_limits<To>;
      if (x != x) return 0;
      if (x <= static_cast<From>(Limits::min())) return Limits::min();
      return x >= static_cast<From>(Limits::max()) ? Limits::max() : static_cast<To>(x);
    } else {
      return static_cast<To>(x);
    }
  }
};

// Converts to float, towards zero, with the lowest bit set if anything was lost. Rounding that
// again to a narrow float gives what one direct rounding would.
struct RoundToOdd {
  float operator()(double x) const {
    const float nearest = static_cast<float>(x);
    if (nearest == x || x != x) return nearest;
    return float_of((bits_of(nearest) - (std::abs(nearest) > std::abs(x))) | 1);
  }

  template <Integer T>
  float operator()(T x) const {
    const bool negative = std::is_signed_v<T> && static_cast<int64_t>(x) < 0;
    const uint64_t magnitude = negative ? 0 - static_cast<uint64_t>(x) : x;
    const int excess = std::max(0, 40 - std::countl_zero(magnitude));
    const uint64_t kept = magnitude >> excess << excess;
    const float result = static_cast<float>(kept | uint64_t{kept != magnitude} << excess);
    return negative ? -result : result;
  }
};

}  // namespace hptio
