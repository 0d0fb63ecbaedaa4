// How large the values of a matrix are, or their changes: a term for each row and for each column,
// in quarters of an octave.
#pragma once

#include <vector>

#include "codec/reader.h"
#include "kernels/tokens.h"

namespace hptio {

// Where a chunk lies in its tensor: the length of a row, or 0, and the number of its first value.
// Any grid is correct; the true one predicts best.
struct Grid {
  size_t columns, first;
};

class Scales {
 public:
  // `values` are floats of `width` bytes; with a base, their changes are measured.
  // A scale is four times the exponent of the mean magnitude, plus `offset`.
  static Scales fit(Bytes values, Bytes base, size_t width, int mantissa_bits, Grid grid,
                    int offset);
  static Scales read(Reader& input, size_t count);
  void write(Output& out) const;

  // Calls `use(i, run)` for `n` values from value `first` of the chunk on; i counts from 0.
  void for_runs(size_t first, size_t n, auto use) const {
    size_t row = (first_column_ + first) / columns_.size();
    size_t column = (first_column_ + first) % columns_.size();
    for (size_t i = 0; i < n; ++row, column = 0) {
      const RowSegment run{static_cast<uint16_t>(origin_ + rows_[row]), &columns_[column],
                           std::min(n - i, columns_.size() - column)};
      use(i, run);
      i += run.n;
    }
  }

 private:
  uint16_t origin_, first_column_;
  std::vector<uint8_t> rows_, columns_;
};

}  // namespace hptio
