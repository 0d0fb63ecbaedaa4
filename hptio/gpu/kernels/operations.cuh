// What each operation does to one element: the rules of native/elementwise/operations.h,
// without the standard library.
#pragma once

#include "narrow_floats.h"

namespace hptio {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T, class... Any>
concept OneOf = (kSame<T, Any> || ...);

template <class T>
concept Signed = OneOf<T, int8_t, int16_t, int32_t, int64_t>;
template <class T>
concept Integer = Signed<T> || OneOf<T, uint8_t, uint16_t, uint32_t, uint64_t>;
template <class T>
concept Real = OneOf<T, float, double>;

// A bool in memory, where any byte but 0 is true.
struct Bool {
  uint8_t byte;
  Bool() = default;
  constexpr Bool(bool value) : byte(value) {}
  constexpr operator bool() const { return byte != 0; }
};

template <class T>
struct Complex {
  T real, imag;
  constexpr bool operator==(Complex other) const {
    return real == other.real && imag == other.imag;
  }
};
using Complex64 = Complex<float>;
using Complex128 = Complex<double>;

namespace op {

#define HPTIO_UNARY(name)                             \
  inline float name(float x) { return ::name##f(x); } \
  inline double name(double x) { return ::name(x); }
#define HPTIO_BINARY(name)                                        \
  inline float name(float a, float b) { return ::name##f(a, b); } \
  inline double name(double a, double b) { return ::name(a, b); }

// clang-format off
HPTIO_UNARY(fabs) HPTIO_UNARY(floor) HPTIO_UNARY(ceil) HPTIO_UNARY(sqrt) HPTIO_UNARY(exp)
HPTIO_UNARY(log) HPTIO_UNARY(log1p) HPTIO_UNARY(sin) HPTIO_UNARY(cos) HPTIO_UNARY(tanh)
HPTIO_UNARY(erf) HPTIO_BINARY(pow) HPTIO_BINARY(hypot) HPTIO_BINARY(fmod) HPTIO_BINARY(copysign)

// Integers wrap around. Unsigned arithmetic makes that defined.
template <class T> T wrapping(T x) { return x; }
template <Integer T> uint64_t wrapping(T x) { return x; }
template <Integer T> bool shifts_out(T count) { return wrapping(count) >= 8 * sizeof(T); }
template <class T> bool is_negative(T) { return false; }
template <Signed T> bool is_negative(T x) { return x < 0; }

template <class T> T add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <class T> T subtract(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <class T> T multiply(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <class T> T divide(T a, T b) { return a / b; }
template <class T> T negative(T x) { return T(-wrapping(x)); }
template <class T> T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> T floor(T x) { return x; }
template <class T> T ceil(T x) { return x; }
template <class T> T abs(T x) { return is_negative(x) ? negative(x) : x; }
template <Real T> T abs(T x) { return fabs(x); }

template <class T> T bitwise_and(T a, T b) { return T(a & b); }
template <class T> T bitwise_or(T a, T b) { return T(a | b); }
template <class T> T bitwise_xor(T a, T b) { return T(a ^ b); }
template <class T> T bitwise_not(T x) { return T(x ^ T(-1)); }
template <class T> T left_shift(T a, T by) { return T(shifts_out(by) ? 0 : wrapping(a) << by); }
template <class T> T right_shift(T a, T by) { return T(shifts_out(by) ? -is_negative(a) : a >> by); }

template <class T> bool equal(T a, T b) { return a == b; }
template <class T> bool not_equal(T a, T b) { return !(a == b); }
template <class T> bool less(T a, T b) { return a < b; }
template <class T> bool less_equal(T a, T b) { return a <= b; }
template <class T> bool greater(T a, T b) { return a > b; }
template <class T> bool greater_equal(T a, T b) { return a >= b; }
// `isnan` and `isinf` may be macros.
template <class T> bool is_nan(T x) { return !(x == x); }
template <class T> bool is_inf(T) { return false; }
template <Real T> bool is_inf(T x) { return fabs(x) == float_of(kInfinityBits); }
template <class T> T where(bool condition, T a, T b) { return condition ? a : b; }

template <class T> Complex<T> add(Complex<T> a, Complex<T> b) { return {a.real + b.real, a.imag + b.imag}; }
template <class T> Complex<T> subtract(Complex<T> a, Complex<T> b) { return {a.real - b.real, a.imag - b.imag}; }
template <class T> Complex<T> negative(Complex<T> x) { return {-x.real, -x.imag}; }
template <class T> T abs(Complex<T> x) { return hypot(x.real, x.imag); }
template <class T> bool is_inf(Complex<T> x) { return is_inf(x.real) || is_inf(x.imag); }
// clang-format on

// As in C, an infinite product does not come out as NaN in both parts.
template <class T>
Complex<T> multiply(Complex<T> a, Complex<T> b) {
  const auto product = [](Complex<T> x, Complex<T> y) -> Complex<T> {
    return {x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real};
  };
  const Complex<T> plain = product(a, b);
  if (!is_nan(plain.real) || !is_nan(plain.imag)) return plain;
  if (!is_inf(a) && !is_inf(b) && !is_inf(a.real * b.real) && !is_inf(a.imag * b.imag) &&
      !is_inf(a.real * b.imag) && !is_inf(a.imag * b.real)) {
    return plain;
  }
  const auto direction = [](Complex<T> x) -> Complex<T> {
    const auto part = [&](T y) { return is_inf(x) || is_nan(y) ? copysign(T(is_inf(y)), y) : y; };
    return {part(x.real), part(x.imag)};
  };
  const Complex<T> finite = product(direction(a), direction(b));
  const T infinity = float_of(kInfinityBits);
  return {infinity * finite.real, infinity * finite.imag};
}

template <class T>
T clamp(T x, T bound) {
  const T capped = bound < x ? bound : x;
  return -bound > capped ? -bound : capped;
}

template <class T>
T remainder(T a, T b) {
  if constexpr (Real<T>) {
    const T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
  } else {
    if (b == 0 || (Signed<T> && b == T(-1))) return 0;
    const T rest = a % b;
    return rest != 0 && is_negative(rest) != is_negative(b) ? rest + b : rest;
  }
}

template <class T>
T log_base(T x, T base) {
  return T(base == 10 ? ::log10(double(x)) : ::log2(double(x)) / ::log2(double(base)));
}

template <class To, class From>
To cast(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (requires { x.widened(); }) {
    return cast<To>(x.widened());
  } else if constexpr (requires { To::kName; }) {
    return To::from(x);
  } else if constexpr (kSame<To, bool>) {
    return not_equal(x, From{});
  } else if constexpr (OneOf<To, Complex64, Complex128>) {
    using Part = decltype(To::real);
    if constexpr (OneOf<From, Complex64, Complex128>) {
      return {Part(x.real), Part(x.imag)};
    } else {
      return {Part(x), 0};
    }
  } else if constexpr (OneOf<From, Complex64, Complex128>) {
    return cast<To>(x.real);
  } else if constexpr (Real<From> && Integer<To>) {
    constexpr To most = To(~uint64_t{0} >> (64 - 8 * sizeof(To) + Signed<To>)), least = ~most;
    return x != x ? To(0) : x <= From(least) ? least : x >= From(most) ? most : To(x);
  } else {
    return To(x);
  }
}

inline float round_to_odd(double x) {
  const float nearest = float(x);
  if (nearest == x || x != x) return nearest;
  return float_of((bits_of(nearest) - (fabs(nearest) > fabs(x))) | 1);
}

template <Integer T>
float round_to_odd(T x) {
  const uint64_t magnitude = is_negative(x) ? 0 - wrapping(x) : wrapping(x);
  const int excess = std::max(0, 40 - __clzll(magnitude));
  const uint64_t kept = magnitude >> excess << excess;
  const float result = float(kept | uint64_t{kept != magnitude} << excess);
  return is_negative(x) ? -result : result;
}

}  // namespace op
}  // namespace hptio
