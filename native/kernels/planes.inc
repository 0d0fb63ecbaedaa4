// The loops of the plane kernels, written once for all vector instruction sets. Each planes_*.cpp
// defines what is done to one vector, and then includes this file inside its namespace.
//
// planes_avx2.cpp says what each of those operations does.

namespace {

template <size_t width>
void split_as(const uint8_t* values, size_t n, bool move_sign, uint8_t* const* planes) {
  uint8_t* to[width];
  std::copy_n(planes, width, to);
  if constexpr (width <= kWidestValue) {
    for (; n >= kVectorBytes; n -= kVectorBytes, values += kVectorBytes * width) {
      Vector v[width];
      load_deinterleaved(values, v);
      if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
      for (size_t k = 0; k < width; to[k++] += kVectorBytes) store_vector(to[k], v[k]);
    }
  }
  narrower::kPlaneKernels.split(values, n, {width, move_sign}, to);
}

void split(const uint8_t* values, size_t n, ValueLayout layout, uint8_t* const* planes) {
  if (layout.width == 2) return split_as<2>(values, n, layout.move_sign, planes);
  if (layout.width == 4) return split_as<4>(values, n, layout.move_sign, planes);
  if (layout.width == 8) return split_as<8>(values, n, layout.move_sign, planes);
  std::memcpy(planes[0], values, n);
}

template <size_t width>
void join_as(const uint8_t* const* planes, size_t n, bool move_sign, uint8_t* values) {
  const uint8_t* from[width];
  std::copy_n(planes, width, from);
  size_t i = 0;
  if constexpr (width <= kWidestValue) {
    for (; i + kVectorBytes <= n; i += kVectorBytes) {
      Vector v[width];
      for (size_t k = 0; k < width; ++k) v[k] = load_vector(from[k] + i);
      if (move_sign) exchange_top_bits(v[width - 2], v[width - 1]);
      store_interleaved(values + i * width, v);
    }
  }
  const uint8_t* rest[width];
  for (size_t k = 0; k < width; ++k) rest[k] = from[k] + i;
  narrower::kPlaneKernels.join(rest, n - i, {width, move_sign}, values + i * width);
}

void join(const uint8_t* const* planes, size_t n, ValueLayout layout, uint8_t* values) {
  if (layout.width == 2) return join_as<2>(planes, n, layout.move_sign, values);
  if (layout.width == 4) return join_as<4>(planes, n, layout.move_sign, values);
  if (layout.width == 8) return join_as<8>(planes, n, layout.move_sign, values);
  std::memcpy(values, planes[0], n);
}

size_t unsift(const uint8_t* digits, size_t groups, CommonSymbols common, const uint8_t* rare,
              uint8_t* out) {
  return for_unsifted(digits, groups, common, rare,
                      [out](size_t i, Vector v) { store_vector(out + i, v); });
}

template <size_t width>
size_t unsift_floats_as(const uint8_t* digits, size_t groups, CommonSymbols common,
                        const uint8_t* const* planes, uint8_t* values) {
  std::array<const uint8_t*, width> from;
  std::copy_n(planes, width, from.begin());
  return for_unsifted(digits, groups, common, from.back(), [from, values](size_t i, Vector top) {
    Vector v[width];
    for (size_t k = 0; k + 1 < width; ++k) {
      __builtin_prefetch(from[k] + i + 1024);
      v[k] = load_vector(from[k] + i);
    }
    v[width - 1] = top;
    exchange_top_bits(v[width - 2], v[width - 1]);
    store_interleaved(values + i * width, v);
  });
}

size_t unsift_floats(const uint8_t* digits, size_t groups, CommonSymbols common,
                     const uint8_t* const* planes, size_t width, uint8_t* values) {
  if (width == 2) return unsift_floats_as<2>(digits, groups, common, planes, values);
  return unsift_floats_as<4>(digits, groups, common, planes, values);
}

// Returns the mask of a vector's first `count` bytes, or of all if it has no more.
Mask first_lanes(size_t count) {
  return static_cast<Mask>(count >= kVectorBytes ? ~uint64_t{0} : (uint64_t{1} << count) - 1);
}

// Loads the bits of a bitmap of `n` bits that follow its last whole mask.
Mask last_mask(const uint8_t* bitmap, size_t n) {
  const size_t rest = n % kVectorBytes;
  return load_short_mask(bitmap + (n - rest) / 8, bitmap_bytes(rest)) & first_lanes(rest);
}

void count_unseen(const uint8_t* symbols, size_t n, Histogram& counts) {
  const ByteSet seen(counts);
  for (size_t i = 0; i < n; i += kVectorBytes) {
    Mask unseen = seen.lacks(load_vector(symbols + i));
    if (unseen == 0) continue;
    for (unseen &= first_lanes(n - i); unseen; unseen &= unseen - 1)
      ++counts[symbols[i + __builtin_ctzll(unseen)]];
  }
}

template <bool keep_left>
size_t partition_as(uint8_t* ranks, size_t n, uint8_t pivot, uint8_t* right, uint8_t* bitmap) {
  const Vector pivots = splat(pivot);
  size_t moved = 0;
  const auto step = [&](uint8_t* at, Mask lanes) {
    const Vector v = load_vector(at);
    const Mask mask = at_least(v, pivots) & lanes;
    store(bitmap, mask);
    bitmap += sizeof mask;
    partition_vector<keep_left>(at, v, mask, right, moved);
  };
  uint8_t* const end = ranks + n - n % kVectorBytes;
  for (; ranks < end; ranks += kVectorBytes) step(ranks, first_lanes(kVectorBytes));
  if (n % kVectorBytes) step(end, first_lanes(n % kVectorBytes));
  return moved;
}

size_t partition(uint8_t* ranks, size_t n, uint8_t pivot, bool keep_left, uint8_t* right,
                 uint8_t* bitmap) {
  return (keep_left ? partition_as<true> : partition_as<false>)(ranks, n, pivot, right, bitmap);
}

size_t count_ones(const uint8_t* bitmap, size_t n) {
  return __builtin_popcountll(last_mask(bitmap, n)) + count_whole_masks(bitmap, n);
}

template <bool has_left>
void merge_as(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
              const uint8_t* right, uint8_t* out) {
  const Vector constant = splat(left_symbol);
  const size_t whole = n - n % kVectorBytes;
#pragma GCC unroll 2
  for (size_t i = 0; i < whole; i += kVectorBytes)
    store_vector(out + i,
                 merge_vector<has_left>(load<Mask>(bitmap + i / 8), constant, left, right));
  if (whole < n)
    store_vector(out + whole, merge_vector<has_left>(last_mask(bitmap, n), constant, left, right));
}

void merge(const uint8_t* bitmap, size_t n, const uint8_t* left, uint8_t left_symbol,
           const uint8_t* right, uint8_t* out) {
  (left ? merge_as<true> : merge_as<false>)(bitmap, n, left, left_symbol, right, out);
}

template <int bits>
void pack_as(const uint8_t* ranks, size_t n, uint8_t first, uint8_t* bitmaps) {
  const Vector firsts = splat(first);
  const size_t size = bitmap_bytes(n), whole = n - n % kVectorBytes;
  const auto mask_at = [&](size_t i, int bit) {
    return bit_of_difference(load_vector(ranks + i), firsts, bit);
  };
  // The partial masks are stored first, since each may reach into the next bitmap.
  for (int bit = 0; bit < bits && whole < n; ++bit)
    store<Mask>(bitmaps + bit * size + whole / 8, mask_at(whole, bit) & first_lanes(n - whole));
  for (size_t i = 0; i < whole; i += kVectorBytes) {
    Mask masks[kMaxDigitBits];
    for (int bit = 0; bit < bits; ++bit) masks[bit] = mask_at(i, bit);
    for (int bit = 0; bit < bits; ++bit) store(bitmaps + bit * size + i / 8, masks[bit]);
  }
}

void pack(const uint8_t* ranks, size_t n, uint8_t first, int bits, uint8_t* bitmaps) {
  constexpr std::array kByBits = {pack_as<0>, pack_as<1>, pack_as<2>, pack_as<3>, pack_as<4>};
  kByBits[bits](ranks, n, first, bitmaps);
}

template <int bits>
void unpack_as(const uint8_t* bitmaps, size_t n, const uint8_t* table, uint8_t* out) {
  const Vector symbols = load_table(table);
  const auto step = [&](size_t i, bool is_partial) {
    const auto mask_of_bit = [&](int bit) {
      const uint8_t* bitmap = bitmaps + bit * bitmap_bytes(n);
      return is_partial ? last_mask(bitmap, n) : load<Mask>(bitmap + i / 8);
    };
    store_vector(out + i, unpack_vector<bits>(symbols, mask_of_bit));
  };
  const size_t whole = n - n % kVectorBytes;
#pragma GCC unroll 2
  for (size_t i = 0; i < whole; i += kVectorBytes) step(i, false);
  if (whole < n) step(whole, true);
}

void unpack(const uint8_t* bitmaps, size_t n, int bits, const uint8_t* table, uint8_t* out) {
  constexpr std::array kByBits = {unpack_as<0>, unpack_as<1>, unpack_as<2>, unpack_as<3>,
                                  unpack_as<4>};
  kByBits[bits](bitmaps, n, table, out);
}

}  // namespace

const PlaneKernels kPlaneKernels = {split,        join,      sift,      unsift,
                                    count_unseen, translate, partition, count_ones,
                                    merge,        pack,      unpack,    unsift_floats};
