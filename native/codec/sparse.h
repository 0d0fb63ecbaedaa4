// The codec for 16-bit floats of which few differ from a base. docs/reference/format.md specifies
// the bytes.
//
// A step of training moves all weights about equally far, which changes only those whose exponent
// is low enough for the move to survive rounding. So each of these small values gets a token, in a
// table for its exponent. The others cost nothing, but for the few changed ones, which are listed.
#pragma once

#include <optional>

#include "codec/weights.h"

namespace hptio {

// After those of the small values come a table for gaps and one for listed changes.
constexpr int kListTables = 2;

// What is worked on at a time.
constexpr size_t kSparseStrip = 16384;

// Which values are small, and the table of each.
struct SmallValues {
  int mantissa_bits;
  int exponents;  // They are those with an exponent below this.
  int tables;     // One for each of the highest exponents. The lower ones share the first.

  uint16_t limit() const { return static_cast<uint16_t>(exponents << mantissa_bits); }

  // Of at most a strip. Tables are named by multiples of 2^stride_bits.
  void classify(const uint16_t* bases, size_t n, int stride_bits, uint16_t* tables_of) const;
};

// `base` has as many values. The result lasts until this thread's next call, and is the same with
// every instruction set.
Bytes encode_sparse(Bytes values, Bytes base, int mantissa_bits);

// The same, if few values have changed and it clearly beats a delta of `delta_bytes`. The first
// release cannot read this codec, so no other delta is to have it.
std::optional<Bytes> sparse_if_better(Bytes values, const EncodeOptions& options,
                                      size_t delta_bytes);

// `values` holds the base at first. Throws DecodeError, and is safe on any input.
void decode_sparse(Bytes stored, MutableBytes values);

}  // namespace hptio
