#include "codec/scales.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "codec/plane.h"
#include "codec/residual.h"

namespace hptio {
namespace {

// Shorter rows would cost more to describe than they save, and there would be too many.
constexpr size_t kLeastColumns = 32, kColumnsOfAVector = 1024;
constexpr int kMiddle = 128;

Grid usable(Grid grid) {
  if (grid.columns == 0 || grid.columns > kBlockValues) return {kColumnsOfAVector, 0};
  return {grid.columns * ceil_div(kLeastColumns, grid.columns), grid.first % grid.columns};
}

// A high one, which neither many zeros nor a few outliers move.
int typical_exponent(Bytes values, size_t width, int mantissa_bits) {
  std::array<int, 61> sample;
  for (size_t k = 0; k < sample.size(); ++k) {
    const size_t i = k * (values.size() / width - 1) / sample.size();
    sample[k] = (load<uint16_t>(&values[(i + 1) * width - 2]) & 0x7FFF) >> mantissa_bits;
  }
  std::ranges::sort(sample);
  return sample[sample.size() - 4];
}

int quarter_octaves(double magnitude) {
  return std::ilogb(magnitude * magnitude * magnitude * magnitude * std::numbers::sqrt2);
}

// The terms for magnitudes that each stand for `length` values. Adds what they lack to `origin`.
std::vector<uint8_t> terms_of(std::span<const float> magnitudes, size_t length, int& origin) {
  std::vector<int> exact(magnitudes.size());
  std::ranges::transform(magnitudes, exact.begin(), quarter_octaves);
  std::vector<int> sorted = exact;
  std::ranges::nth_element(sorted, sorted.begin() + sorted.size() / 2);
  const int median = sorted[sorted.size() / 2];
  origin += median - kMiddle;
  std::vector<uint8_t> terms;
  size_t squares = 0;
  for (const int value : exact) {
    const int term = std::clamp(value - median, -kMiddle, kMiddle - 1);
    terms.push_back(static_cast<uint8_t>(kMiddle + term));
    squares += term * term;
  }
  // A term of t saves about t² / 23 bits on each of its values, and costs about 3.
  if (squares * length < 3 * 23 * terms.size()) std::ranges::fill(terms, kMiddle);
  return terms;
}

}  // namespace

Scales Scales::fit(Bytes values, Bytes base, size_t width, int mantissa_bits, Grid grid,
                   int offset) {
  grid = usable(grid);
  const size_t count = values.size() / width;
  const int exponent = typical_exponent(values, width, mantissa_bits);
  const MagnitudeRange relative(exponent, mantissa_bits);
  // Each column starts as if it had one ordinary value, so that none is left without.
  std::vector<float> rows, columns(grid.columns, 1), row(grid.columns);
  std::vector<uint8_t> tops(2 * grid.columns), base_tops(2 * grid.columns);
  for (size_t i = 0, column = grid.first; i < count; column = 0) {
    const size_t n = std::min(grid.columns - column, count - i);
    const auto in_row = [&](Bytes all, std::vector<uint8_t>& buffer) {
      return all.empty() ? nullptr
                         : tops_of(all.subspan(i * width, n * width), width, buffer.data());
    };
    rows.push_back(token_kernels().measure(relative, in_row(values, tops), in_row(base, base_tops),
                                           n, row.data(), &columns[column]));
    i += n;
  }
  for (size_t k = 0; k < grid.columns; ++k) {
    const size_t seen =
        (grid.first + count + grid.columns - 1 - k) / grid.columns - (k < grid.first);
    columns[k] /= static_cast<float>(1 + seen);
  }

  Scales scales;
  int origin = 4 * exponent + offset;
  scales.rows_ = terms_of(rows, grid.columns, origin);
  scales.columns_ = terms_of(columns, rows.size(), origin);
  scales.origin_ = static_cast<uint16_t>(origin);
  scales.first_column_ = static_cast<uint16_t>(grid.first);
  return scales;
}

Scales Scales::read(Reader& input, size_t count) {
  Scales scales;
  scales.origin_ = input.read<uint16_t>();
  const size_t columns = input.read<uint16_t>();
  scales.first_column_ = input.read<uint16_t>();
  if (columns < kLeastColumns || scales.first_column_ >= columns)
    throw DecodeError("the rows have an impossible length");
  scales.rows_ = read_plane(input, ceil_div(scales.first_column_ + count, columns));
  scales.columns_ = read_plane(input, columns);
  return scales;
}

void Scales::write(Output& out) const {
  out.write(origin_);
  out.write(static_cast<uint16_t>(columns_.size()));
  out.write(first_column_);
  write_plane(rows_, out);
  write_plane(columns_, out);
}

}  // namespace hptio
