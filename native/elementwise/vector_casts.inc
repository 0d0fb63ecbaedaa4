// Hand-written casts, included like loops.inc.

// `fast` converts 16 elements, unless there is a NaN among them: the instructions would change its
// bits in another way than NumPy does.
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
