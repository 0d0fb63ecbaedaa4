// The kernels that reduce their elements to one: sum, min and max. Included like loops.inc.

// Floats are reduced in this many running totals, which fixes the order for all instruction sets.
constexpr size_t kLanes = 16;
// How far to prefetch. Powers of two are slower.
constexpr size_t kBytesAhead = 6144;

// Reduces `n` values in the fixed order.
template <auto operation, class Total, class In>
[[gnu::flatten]] Total reduce_in_order(const In* values, size_t n) {
  const auto widened = [](In x) { return Cast<Total>{}(to_value(x)); };
  Total total = widened(values[0]);
  size_t i = 1;
  if (Inexact<Total> && n >= kLanes) {
    Total lanes[kLanes];
    std::transform(values, values + kLanes, lanes, widened);
    for (i = kLanes; i + kLanes <= n; i += kLanes) {
      __builtin_prefetch(values + i + kBytesAhead / sizeof(In));
      HPTIO_PRAGMA(GCC unroll 4)
      for (size_t k = 0; k < kLanes; ++k) lanes[k] = operation(lanes[k], widened(values[i + k]));
    }
    total = std::accumulate(lanes + 1, lanes + kLanes, lanes[0], operation);
  }
  for (; i < n; ++i) total = operation(total, widened(values[i]));
  return total;
}

// Finds the minimum or maximum of floats by comparing their bits as integers, which needs no fixed
// order.
template <bool is_min, class In>
[[gnu::flatten]] float extreme(const In* values, size_t n) {
  using Bits = std::conditional_t<sizeof(In) == 2, uint16_t, uint32_t>;
  using Signed = std::make_signed_t<Bits>;
  constexpr Signed kMinusZero = std::numeric_limits<Signed>::min();
  constexpr Bits kFlip = is_min ? kMinusZero : 0;  // The least is the greatest of the negated.
  constexpr size_t kBytes = std::max<size_t>(16, kAlignment), kCount = kBytes / sizeof(In);
  typedef Bits Vector __attribute__((vector_size(kBytes)));
  typedef Signed SignedVector __attribute__((vector_size(kBytes)));
  Vector tops{};
  SignedVector highs = SignedVector{} + kMinusZero, lows = ~highs;
  HPTIO_PRAGMA(GCC unroll 4)
  for (size_t i = 0; i + kCount <= n; i += kCount) {
    __builtin_prefetch(values + i + kBytesAhead / sizeof(In));
    Vector bits;
    std::memcpy(&bits, values + i, kBytes);
    bits ^= kFlip;
    const auto with_sign = reinterpret_cast<SignedVector>(bits);
    tops = tops > bits ? tops : bits;
    highs = highs > with_sign ? highs : with_sign;
    lows = lows < with_sign ? lows : with_sign;
  }
  Bits top = 0;
  Signed high = kMinusZero, low = ~kMinusZero;
  for (size_t k = 0; k < kCount; ++k) {
    top = op::maximum(top, Bits{tops[k]});
    high = op::maximum(high, Signed{highs[k]});
    low = op::minimum(low, Signed{lows[k]});
  }
  const auto value_of = [](Bits bits) {
    return Cast<float>{}(std::bit_cast<In>(Bits(bits ^ kFlip)));
  };
  // Only the order decides among NaNs, and between the two zeros.
  if (n % kCount || std::isnan(value_of(high)) || std::isnan(value_of(top)) ||
      (high == 0 && low == kMinusZero)) {
    return is_min ? reduce_in_order<op::minimum, float>(values, n)
                  : reduce_in_order<op::maximum, float>(values, n);
  }
  return value_of(high >= 0 ? high : low);
}

// Finds the minimum or maximum of bools as bytes, which compilers can vectorise.
template <auto operation>
Bool extreme_flag(const Bool* values, size_t n) {
  return {reduce_in_order<operation, uint8_t>(&values->byte, n) != 0};
}

template <class Total, class In, Total (*reduce)(const In*, size_t)>
void declare_reduction(Kernels& kernels, std::string_view name) {
  const Loop loop = [](void* out, const void* const* inputs, size_t n) {
    *static_cast<Total*>(out) = reduce(static_cast<const In*>(inputs[0]), n);
  };
  kernels.push_back({name, kElementType<Total>, kElementTypes<In>, loop, kIsa, 1, 1, 0, true});
}

template <class Total, class... In>
void declare_sums(Kernels& kernels) {
  (declare_reduction<Total, In, reduce_in_order<op::add, Total, In>>(kernels, "sum"), ...);
}

template <auto operation, bool is_min, class... T>
void declare_extremes(Kernels& kernels, std::string_view name, Types<Bool, T...>) {
  const auto declare_for = [&]<class In>(In) {
    if constexpr (Integer<In> || std::same_as<In, double>) {
      declare_reduction<In, In, reduce_in_order<operation, In, In>>(kernels, name);
    } else {
      declare_reduction<float, In, extreme<is_min, In>>(kernels, name);
    }
  };
  (declare_for(T{}), ...);
  declare_reduction<Bool, Bool, extreme_flag<operation>>(kernels, name);
}

// Registers all reductions. Those that widen their elements save the pass of a cast.
void declare_reductions(Kernels& kernels) {
  declare_sums<int64_t, int64_t>(kernels);
  declare_sums<uint64_t, uint64_t>(kernels);
  declare_sums<double, Float16, BFloat16, float, double>(kernels);
  declare_sums<Complex128, Complex128>(kernels);
  declare_extremes<op::minimum, true>(kernels, "min", OrderedTypes::With<Float16, BFloat16>{});
  declare_extremes<op::maximum, false>(kernels, "max", OrderedTypes::With<Float16, BFloat16>{});
}
