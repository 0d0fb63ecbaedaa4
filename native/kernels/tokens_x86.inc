// The kernels that choose each value's table, written once for AVX2 and AVX-512. This file is
// included inside the namespace of each, after the operations on 16-bit lanes that it uses.

// Calls `work(index, scales)` for each vector of values. The last call overlaps the one before it.
template <class Work>
void for_scales(const RowSegment& segment, Work work) {
  const Vector row = splat16(segment.row_term);
  const auto at = [=, terms = segment.column_terms](size_t i) {
    work(i, add16(row, load_widened(terms + i)));
  };
  const size_t last = segment.n - kVectorBytes / 2;
#pragma GCC unroll 2
  for (size_t i = 0; i < last; i += kVectorBytes / 2) at(i);
  at(last);
}

void predict(const RowSegment& segment, const TableChoice& choice, uint16_t* tables,
             uint8_t* predicted) {
  if (segment.n < kVectorBytes / 2)
    return narrower::kTokenKernels.predict(segment, choice, tables, predicted);
  const Vector last = splat16(choice.last_table);
  for_scales(segment, [=, how = choice](size_t i, Vector scale) {
    store_vector(tables + i, shift_left16(min16(scale & splat16(3), last), how.stride_bits));
    store_vector(predicted + 2 * i, shift_left16(whole_octaves(scale), how.mantissa_bits));
  });
}

void classify(const RowSegment& segment, const TableChoice& choice, const uint8_t* bases,
              uint16_t* tables) {
  if (segment.n < kVectorBytes / 2)
    return narrower::kTokenKernels.classify(segment, choice, bases, tables);
  const Vector last = splat16(choice.last_table);
  for_scales(segment, [=, how = choice](size_t i, Vector scale) {
    const Vector magnitude = load_vector(bases + 2 * i) & splat16(0x7FFF);
    const Vector above = sub16(shift_right16(magnitude, how.mantissa_bits), whole_octaves(scale));
    store_vector(tables + i, shift_left16(min16(max16(above, Vector{}), last), how.stride_bits));
  });
}
