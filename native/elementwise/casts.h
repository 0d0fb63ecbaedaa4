// One element as another type.
#pragma once

#include <cmath>
#include <limits>

#include "elementwise/types.h"

namespace hptio {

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

// To float, towards zero, with the lowest bit set if anything was lost. Rounding that again to a
// narrow float gives what one direct rounding would.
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
