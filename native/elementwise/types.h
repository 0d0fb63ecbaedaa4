// The element types, under the names that Python's dtype table gives them.
#pragma once

#include <complex>
#include <concepts>
#include <string_view>

#include "elementwise/narrow_floats.h"

namespace hptio {

// A stored bool. It is a byte, since a file may hold values other than 0 and 1, and a C++ bool must
// not.
struct Bool {
  uint8_t byte;
};
using Complex64 = std::complex<float>;
using Complex128 = std::complex<double>;

// A list of types.
template <class... T>
struct Types {
  template <class... More>
  using With = Types<T..., More...>;
};

// Arithmetic is done in these. The narrow floats are only ever cast from and to float.
using OrderedTypes = Types<Bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
                           uint64_t, float, double>;
using ComputeTypes = OrderedTypes::With<Complex64, Complex128>;
using Float8Types = Types<Float8E4M3Fn, Float8E4M3Fnuz, Float8E5M2, Float8E5M2Fnuz, Float8E8M0>;
using NarrowFloats = Float8Types::With<Float16, BFloat16>;

template <class T>
concept Integer = std::integral<T> && !std::same_as<T, bool>;
template <class T>
concept Real = std::floating_point<T>;
template <class T>
concept Complex = std::same_as<T, Complex64> || std::same_as<T, Complex128>;
template <class T>
concept Inexact = Real<T> || Complex<T>;

template <class T>
constexpr std::string_view type_name() {
  if constexpr (Integer<T>) {
    constexpr std::string_view names[] = {"uint8", "uint16", "uint32", "uint64"};
    return names[std::countr_zero(sizeof(T))].substr(std::is_signed_v<T>);
  } else if constexpr (Real<T>) {
    return sizeof(T) == 4 ? "float32" : "float64";
  } else if constexpr (Complex<T>) {
    return sizeof(T) == 8 ? "complex64" : "complex128";
  } else if constexpr (std::same_as<T, Bool>) {
    return "bool";
  } else {
    return T::kName;
  }
}

// These convert between stored elements and the values that operations see. Only Bool differs.
template <class T>
constexpr T to_value(T stored) {
  return stored;
}
constexpr bool to_value(Bool stored) { return stored.byte != 0; }
template <class T>
constexpr T to_stored(T value) {
  return value;
}
constexpr Bool to_stored(bool value) { return {value}; }

}  // namespace hptio
