#include "codec/scales.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "codec/plane.h"

namespace hptio {
namespace {

// Shorter rows would cost more to describe than they save, and there would be too many.
constexpr size_t kLeastColumns = 32, kColumnsOfAVector = 1024;
constexpr int kReachInOctaves = 24, kMiddle = 128;

Grid usable(Grid grid) {
  if (grid.columns == 0 || grid.columns > kBlockValues) return {kColumnsOfAVector, 0};
  return {grid.columns * ceil_div(kLeastColumns, grid.columns), grid.first % grid.columns};
}

// A high one, which neither many zeros nor a few outliers move.
int typical_exponent(std::span<const uint16_t> tops, int mantissa_bits) {
  std::array<int, 61> sample;
  for (size_t k = 0; k < sample.size(); ++k)
    sample[k] = (tops[k * (tops.size() - 1) / sample.size()] & 0x7FFF) >> mantissa_bits;
  std::ranges::sort(sample);
  return sample[sample.size() - 4];
}

// Floats of any format as float32, relative to 2^exponent and never zero or infinite.
struct Relative {
  int exponent, mantissa_bits;

  // In 16 bits, which every instruction set can clamp as vectors.
  float operator()(uint16_t top) const {
    const auto reach = static_cast<int16_t>(std::min(kReachInOctaves << mantissa_bits, 0x7FFF));
    const auto code = static_cast<int16_t>((top & 0x7FFF) - (exponent << mantissa_bits));
    const int16_t clamped = std::min(std::max(code, static_cast<int16_t>(-reach)), reach);
    const uint32_t magnitude =
        (static_cast<uint32_t>(clamped) << (23 - mantissa_bits)) + (127 << 23);
    return std::bit_cast<float>((top & 0x8000u) << 16 | magnitude);
  }
};

// Eight sums in a fixed order are as fast as the compiler's, and the same everywhere.
float mean(std::span<const float> values) {
  float sums[8] = {}, total = 0;
  size_t i = 0;
  for (; i + 8 <= values.size(); i += 8) {
    for (size_t k = 0; k < 8; ++k) sums[k] += values[i + k];
  }
  for (; i < values.size(); ++i) total += values[i];
  for (const float sum : sums) total += sum;
  return total / static_cast<float>(values.size());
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

Scales Scales::fit(std::span<const uint16_t> tops, std::span<const uint16_t> base_tops,
                   int mantissa_bits, Grid grid, int offset) {
  grid = usable(grid);
  const Relative relative{typical_exponent(tops, mantissa_bits), mantissa_bits};
  constexpr float kTiny = 1.0f / (1 << kReachInOctaves);
  // Each column starts as if it had one ordinary value, so that none is left without.
  std::vector<float> rows, columns(grid.columns, 1), seen(grid.columns, 1), row(grid.columns);
  for (size_t i = 0, column = grid.first; i < tops.size(); column = 0) {
    const size_t n = std::min(grid.columns - column, tops.size() - i);
    if (base_tops.empty()) {
      for (size_t k = 0; k < n; ++k) row[k] = std::abs(relative(tops[i + k]));
    } else {
      for (size_t k = 0; k < n; ++k)
        row[k] = std::abs(relative(tops[i + k]) - relative(base_tops[i + k])) + kTiny;
    }
    const float weight = 1 / rows.emplace_back(mean({row.data(), n}));
    for (size_t k = 0; k < n; ++k) columns[column + k] += row[k] * weight;
    for (size_t k = 0; k < n; ++k) ++seen[column + k];
    i += n;
  }
  for (size_t k = 0; k < grid.columns; ++k) columns[k] /= seen[k];

  Scales scales;
  int origin = 4 * relative.exponent + offset;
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
