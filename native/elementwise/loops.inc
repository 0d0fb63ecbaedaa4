// Turns operations on single elements into kernels, and registers them. This file is included
// inside the namespace of each instruction set, after kIsa, kWidth and kAlignment are defined.

// Tells GCC that a loop's iterations are independent, which holds even in place. clang's form of
// this warns wherever it cannot vectorise, so clang is left to check at run time.
#if defined(__clang__)
#define HPTIO_INDEPENDENT_ITERATIONS
#else
#define HPTIO_INDEPENDENT_ITERATIONS HPTIO_PRAGMA(GCC ivdep) HPTIO_PRAGMA(GCC unroll 4)
#endif

// Applies an operation to `n` elements. Bit i of `scalars` is set if input i is a single value.
template <auto operation, unsigned scalars, class Out, class... In, size_t... i>
[[gnu::flatten]] void apply(Out* out, const void* const* inputs, size_t n,
                            std::index_sequence<i...>) {
  const std::tuple<const In*...> columns{static_cast<const In*>(inputs[i])...};
  const std::tuple<In...> firsts{*std::get<i>(columns)...};
  const auto result = [&](auto function, size_t at) {
    return to_stored(
        function(to_value((scalars >> i) & 1 ? std::get<i>(firsts) : std::get<i>(columns)[at])...));
  };
  n -= n % kWidth;  // No change, but the compiler now knows that no remainder loop is needed.
  if constexpr (std::same_as<Out, float> && requires { operation.fast; }) {
    // The fast path writes to a buffer, since the output may be an input that is needed again.
    constexpr size_t kPart = 256;
    for (size_t first = 0; first < n; first += kPart) {
      const size_t count = std::min(kPart, n - first) / kWidth * kWidth;
      float part[kPart];
      int nans = 0;
      for (size_t k = 0; k < count; ++k) {
        part[k] = result(operation.fast, first + k);
        nans += part[k] != part[k];
      }
      for (size_t k = 0; nans > 0; ++k) {
        if (part[k] != part[k]) {
          part[k] = result(operation, first + k);
          --nans;
        }
      }
      std::copy_n(part, count, out + first);
    }
  } else {
    HPTIO_INDEPENDENT_ITERATIONS
    for (size_t at = 0; at < n; ++at) out[at] = result(operation, at);
  }
}

template <auto operation, unsigned scalars, class Out, class... In>
void loop(void* out, const void* const* inputs, size_t n) {
  apply<operation, scalars, Out, In...>(
      static_cast<Out*>(__builtin_assume_aligned(out, kAlignment)), inputs, n,
      std::index_sequence_for<In...>{});
}

// Registers the kernel of an operation for these input types, if the operation exists for them.
template <auto operation, unsigned scalars, class... In>
void declare(Kernels& kernels, std::string_view name) {
  if constexpr (requires(In... in) { operation(to_value(in)...); }) {
    using Out = decltype(to_stored(operation(to_value(In{})...)));
    kernels.push_back({name, kElementType<Out>, kElementTypes<In...>,
                       loop<operation, scalars, Out, In...>, kIsa, kWidth, kAlignment, scalars});
  }
}

template <auto operation, class... T>
void declare_unary(Kernels& kernels, std::string_view name, Types<T...>) {
  (declare<operation, 0, T>(kernels, name), ...);
}

// Registers tensor by tensor, and tensor by scalar. A scalar on the left is broadcast to a block
// first.
template <auto operation, class... T>
void declare_binary(Kernels& kernels, std::string_view name, Types<T...>) {
  (declare<operation, 0, T, T>(kernels, name), ...);
  (declare<operation, 0b10, T, T>(kernels, name), ...);
}

template <class To, class... From>
void declare_casts_to(Kernels& kernels, Types<From...>) {
  (declare<Cast<To>{}, 0, From>(kernels, "cast"), ...);
}

// Registers a cast from each of some types to each of some others.
template <class... To, class From>
void declare_cast_matrix(Kernels& kernels, From from, Types<To...>) {
  (declare_casts_to<To>(kernels, from), ...);
}

// Registers the operations that vector instructions can do for all types.
template <class... T>
void declare_simple_operations(Kernels& kernels, Types<T...> types) {
  declare_binary<op::add>(kernels, "add", types);
  declare_binary<op::subtract>(kernels, "subtract", types);
  declare_binary<op::multiply>(kernels, "multiply", types);
  declare_binary<op::divide>(kernels, "divide", types);
  declare_binary<op::minimum>(kernels, "minimum", types);
  declare_binary<op::maximum>(kernels, "maximum", types);
  declare_binary<op::clamp>(kernels, "clamp", types);
  (declare<op::multiply_add, 0b010, T, T, T>(kernels, "multiply_add"), ...);
  declare_unary<op::negative>(kernels, "negative", types);
  declare_unary<op::abs>(kernels, "abs", types);
  declare_unary<op::floor>(kernels, "floor", types);
  declare_unary<op::ceil>(kernels, "ceil", types);
  declare_unary<op::sqrt>(kernels, "sqrt", types);
  declare_binary<op::bitwise_and>(kernels, "bitwise_and", types);
  declare_binary<op::bitwise_or>(kernels, "bitwise_or", types);
  declare_binary<op::bitwise_xor>(kernels, "bitwise_xor", types);
  declare_unary<op::bitwise_not>(kernels, "bitwise_not", types);
  declare_binary<op::left_shift>(kernels, "left_shift", types);
  declare_binary<op::right_shift>(kernels, "right_shift", types);
  declare_binary<op::equal>(kernels, "equal", types);
  declare_binary<op::not_equal>(kernels, "not_equal", types);
  declare_binary<op::less>(kernels, "less", types);
  declare_binary<op::less_equal>(kernels, "less_equal", types);
  declare_binary<op::greater>(kernels, "greater", types);
  declare_binary<op::greater_equal>(kernels, "greater_equal", types);
  declare_unary<op::isnan>(kernels, "isnan", types);
  declare_unary<op::isinf>(kernels, "isinf", types);
  (declare<op::where, 0, Bool, T, T>(kernels, "where"), ...);
  // Broadcasts a scalar to a block.
  (declare<Cast<T>{}, 0b1, T>(kernels, "cast"), ...);
}

// Registers the operations that vector instructions can do only for some of the floats.
template <class... T>
void declare_functions(Kernels& kernels, Types<T...> types) {
  declare_binary<op::remainder>(kernels, "remainder", types);
  declare_binary<op::pow>(kernels, "pow", types);
  declare_binary<op::hypot>(kernels, "hypot", types);
  declare_binary<op::log_base>(kernels, "log_base", types);
  declare_unary<op::log>(kernels, "log", types);
  declare_unary<op::exp>(kernels, "exp", types);
  declare_unary<op::log1p>(kernels, "log1p", types);
  declare_unary<op::sin>(kernels, "sin", types);
  declare_unary<op::cos>(kernels, "cos", types);
  declare_unary<op::tanh>(kernels, "tanh", types);
  declare_unary<op::erf>(kernels, "erf", types);
}

// Casts with a function for 16 elements. `fast` returns false if one of them is NaN, whose bits the
// instructions change in another way than NumPy does. Those 16 are then cast again, one by one.
template <class To, class From, bool (*fast)(To*, const From*)>
void cast_loop(void* out, const void* const* inputs, size_t n) {
  To* to = static_cast<To*>(out);
  const From* from = static_cast<const From*>(inputs[0]);
#pragma GCC unroll 2
  for (size_t i = 0; i < n; i += 16) {
    __builtin_prefetch(from + i + 1024);
    __builtin_prefetch(to + i + 1024);
    if (!fast(to + i, from + i)) [[unlikely]] {
      std::transform(from + i, from + i + 16, to + i, Cast<To>{});
    }
  }
}

template <class To, class From, bool (*fast)(To*, const From*)>
void declare_cast(Kernels& kernels) {
  kernels.push_back({.operation = "cast",
                     .out = kElementType<To>,
                     .inputs = kElementTypes<From>,
                     .loop = cast_loop<To, From, fast>,
                     .isa = kIsa,
                     .width = 16,
                     .alignment = kAlignment});
}
