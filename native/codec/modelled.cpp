// Modelled chunks: first the scales of rows and columns, then the encoder, then the decoder.
#include "codec/modelled.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numbers>

#include "codec/buffers.h"
#include "codec/plane.h"
#include "codec/rans.h"

namespace hptio {
namespace {

// A span is the values that share one rANS stream. Smaller ones would spend too much on its states.
constexpr size_t kSpanValues = 4 * kBlockValues;

// A strip is the values that are worked on at once: few, to leave the L1 cache to the tables.
constexpr size_t kStripValues = 2048;

// With tokens in planes, a table stands for a band, and a symbol is its token less 16 times the
// table. That makes the symbols of all tables alike, so that one code suits them.
constexpr int kPlaneTables = 7, kPlaneStrideBits = 4, kFirstTablesBand = 9;

template <class T>
constexpr T kOffset = sizeof(T) <= 2 ? 0 : static_cast<T>(0x808080808080 >> 8 * (8 - sizeof(T)));

// Calls `work` with an unsigned integer of `width` bytes.
template <class Work>
void with_integer(size_t width, Work work) {
  if (width == 1) work(uint8_t{});
  if (width == 2) work(uint16_t{});
  if (width == 4) work(uint32_t{});
  if (width == 8) work(uint64_t{});
}

// Returns the top 16 bits of each value: in `buffer`, unless they are the values themselves.
const uint8_t* tops_of(Bytes values, size_t width, uint8_t* buffer) {
  if (width == 2) return values.data();
  with_integer(width, [=]<class T>(T) {
    if constexpr (sizeof(T) > 2) {
      for (size_t i = 0; i < values.size() / sizeof(T); ++i)
        store(buffer + 2 * i,
              static_cast<uint16_t>(load<T>(&values[i * sizeof(T)]) >> 8 * (sizeof(T) - 2)));
    }
  });
  return buffer;
}

// Shorter rows would cost more to describe than they save, and there would be too many.
constexpr size_t kMinColumns = 32, kDefaultColumns = 1024;
// The stored term of a typical row or column.
constexpr int kMiddleTerm = 128;

// Joins rows that are too short, and makes up rows where there are none or they are too long.
Grid usable_grid(Grid grid) {
  if (grid.columns == 0 || grid.columns > kBlockValues) return {kDefaultColumns, 0};
  return {grid.columns * ceil_div(kMinColumns, grid.columns), grid.first % grid.columns};
}

// Returns a high exponent from a sample, which neither many zeros nor a few outliers move.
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

// Turns the magnitudes of rows or columns, of `length` values each, into terms around their median.
// Adds that median to `origin`.
std::vector<uint8_t> terms_of(std::span<const float> magnitudes, size_t length, int& origin) {
  std::vector<int> exact(magnitudes.size());
  std::ranges::transform(magnitudes, exact.begin(), quarter_octaves);
  std::vector<int> sorted = exact;
  std::ranges::nth_element(sorted, sorted.begin() + sorted.size() / 2);
  const int median = sorted[sorted.size() / 2];
  origin += median - kMiddleTerm;
  std::vector<uint8_t> terms;
  size_t squares = 0;
  for (const int value : exact) {
    const int term = std::clamp(value - median, -kMiddleTerm, kMiddleTerm - 1);
    terms.push_back(static_cast<uint8_t>(kMiddleTerm + term));
    squares += term * term;
  }
  // A term of t saves about t² / 23 bits on each of its values, and costs about 3.
  if (squares * length < 3 * 23 * terms.size()) std::ranges::fill(terms, kMiddleTerm);
  return terms;
}

// How large the values of a matrix are, or their changes: a term for each row and for each column,
// in quarters of an octave.
class Scales {
 public:
  // Measures floats of `width` bytes, or their changes from `base`. A scale is four times the
  // exponent of the mean magnitude, plus `offset`.
  static Scales fit(Bytes values, Bytes base, size_t width, int mantissa_bits, Grid grid,
                    int offset);
  static Scales read(ByteReader& input, size_t count);
  void write(ByteWriter& out) const;

  // Calls `use(i, segment)` for each row's part of the `n` values from `first` on, where `i` is the
  // segment's index among those values.
  void for_segments(size_t first, size_t n, auto use) const {
    size_t row = (first_column_ + first) / columns_.size();
    size_t column = (first_column_ + first) % columns_.size();
    for (size_t i = 0; i < n; ++row, column = 0) {
      const RowSegment segment{static_cast<uint16_t>(origin_ + rows_[row]), &columns_[column],
                               std::min(n - i, columns_.size() - column)};
      use(i, segment);
      i += segment.n;
    }
  }

 private:
  uint16_t origin_, first_column_;
  std::vector<uint8_t> rows_, columns_;
};

Scales Scales::fit(Bytes values, Bytes base, size_t width, int mantissa_bits, Grid grid,
                   int offset) {
  grid = usable_grid(grid);
  const size_t count = values.size() / width;
  const int exponent = typical_exponent(values, width, mantissa_bits);
  const MagnitudeRange range(exponent, mantissa_bits);
  // Each column starts as if it had one ordinary value, so that none is left without.
  std::vector<float> rows, columns(grid.columns, 1), row(grid.columns);
  std::vector<uint8_t> tops(2 * grid.columns), base_tops(2 * grid.columns);
  for (size_t i = 0, column = grid.first; i < count; column = 0) {
    const size_t n = std::min(grid.columns - column, count - i);
    const auto in_row = [&](Bytes all, std::vector<uint8_t>& buffer) {
      return all.empty() ? nullptr
                         : tops_of(all.subspan(i * width, n * width), width, buffer.data());
    };
    rows.push_back(token_kernels().measure(range, in_row(values, tops), in_row(base, base_tops), n,
                                           row.data(), &columns[column]));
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

Scales Scales::read(ByteReader& input, size_t count) {
  Scales scales;
  scales.origin_ = input.read<uint16_t>();
  const size_t columns = input.read<uint16_t>();
  scales.first_column_ = input.read<uint16_t>();
  expect_range("columns", columns, kMinColumns, kBlockValues);
  expect_range("columns before the first value", scales.first_column_, 0, columns - 1);
  scales.rows_ = read_plane(input, ceil_div(scales.first_column_ + count, columns));
  scales.columns_ = read_plane(input, columns);
  return scales;
}

void Scales::write(ByteWriter& out) const {
  out.write(origin_);
  out.write(static_cast<uint16_t>(columns_.size()));
  out.write(first_column_);
  write_planes(rows_, out);
  write_planes(columns_, out);
}

}  // namespace

void subtract_base(Bytes values, Bytes base, size_t width, uint8_t* residuals) {
  with_integer(width, [=]<class T>(T) {
    for (size_t at = 0; at < values.size(); at += sizeof(T))
      store(residuals + at, static_cast<T>(load<T>(&values[at]) - load<T>(&base[at]) + kOffset<T>));
  });
}

void add_residuals(const uint8_t* residuals, size_t width, MutableBytes values) {
  with_integer(width, [=]<class T>(T) {
    for (size_t at = 0; at < values.size(); at += sizeof(T))
      store(&values[at],
            static_cast<T>(load<T>(&values[at]) + load<T>(residuals + at) - kOffset<T>));
  });
}

namespace {

// The form of a chunk, and the encoder's settings for it.
struct ModelPlan {
  Form form;
  int tables;
  int offset;  // Of the scales, in quarters of an octave.
  BandChoice bands;
};

ModelPlan plan_for(const EncodeOptions& options) {
  constexpr uint8_t kLastBand = 15;
  // The prediction is put where the values thin out fastest, since tokens are finest there. It is
  // never nearly exact, so the finest bands would only make more tokens to describe.
  if (options.base.empty())
    return {kRansTokens, 4, 6, {kRansBands, kRansBands.finest(12), kLastBand}};
  // The first tables are for a base that is smaller than its change.
  if (options.thorough)
    return {kRansTokens, 12, -9, {kRansBands, kRansBands.finest(16), kLastBand}};
  // Parts as wide as a typical change leave three common symbols, which planes decode fastest.
  return {kPlaneTokens,
          kPlaneTables,
          1 + 4 * (options.mantissa_bits - 7),
          {kPlaneBands, kPlaneBands.finest(16), kFirstTablesBand}};
}

constexpr size_t kMaxValues = kMaxChunkBytes / 2, kMaxSpans = kMaxValues / kSpanValues;

struct SpanBuffers {
  alignas(64) uint16_t symbols[kMaxValues];
  alignas(64) uint8_t extra_bits[kMaxSpans][kSpanValues * 9 / 8 + sizeof(uint64_t)];
  alignas(64) uint8_t block[kBlockValues * kMaxWidth];
};

// The values of a span, as symbols (tokens with their tables) and extra bits.
struct Span {
  size_t first;
  std::span<const uint16_t> symbols;
  Bytes extra_bits;
};

// Turns symbols into the bytes of a plane of tokens.
void remove_tables(const uint16_t* __restrict symbols, size_t n, uint8_t* __restrict plane) {
  for (size_t i = 0; i < n; ++i)
    plane[i] = static_cast<uint8_t>(symbols[i] - (symbols[i] / kTokens << kPlaneStrideBits));
}

class ModelEncoder {
 public:
  ModelEncoder(Bytes values, const EncodeOptions& options)
      : values_(values),
        options_(options),
        plan_(plan_for(options)),
        scales_(Scales::fit(values, options.base, width_, options.mantissa_bits, options.grid,
                            plan_.offset)) {}

  void write(ByteWriter& out) {
    out.write(static_cast<uint8_t>(width_ | plan_.form));
    out.write(static_cast<uint8_t>(options_.mantissa_bits));
    scales_.write(out);
    if (plan_.form == kPlaneTokens) {
      for (size_t first = 0; first < count_; first += kSpanValues)
        write_span(tokenise(first, 0), nullptr, out);
      return;
    }
    // One code serves all spans, so none can be written before the last is counted.
    std::vector<Span> spans;
    std::vector<uint32_t> counts(plan_.tables * kTokens);
    for (size_t first = 0; first < count_; first += kSpanValues) {
      spans.push_back(tokenise(first, spans.size()));
#pragma GCC unroll 8
      for (const uint16_t symbol : spans.back().symbols) ++counts[symbol];
    }
    const RansCode code = RansCode::fit(counts);
    code.write(out);
    for (const Span& span : spans) write_span(span, &code, out);
  }

 private:
  // Returns up to a block of what is to be coded: the values, or their differences from the base.
  Bytes values_to_code(size_t first, size_t n) {
    const Bytes values = values_.subspan(first * width_, n * width_);
    if (options_.base.empty()) return values;
    subtract_base(values, options_.base.subspan(first * width_), width_, buffers_.block);
    return {buffers_.block, values.size()};
  }

  // Tokenises the span that starts at value `first`. The result lasts until its `place` in the
  // buffers is used again.
  Span tokenise(size_t first, size_t place) {
    const TokenKernels& kernels = token_kernels();
    const TableChoice choice{options_.mantissa_bits, plan_.tables - 1, std::countr_zero(kTokens)};
    const std::span symbols(buffers_.symbols + place * kSpanValues,
                            std::min(kSpanValues, count_ - first));
    BitWriter extra{buffers_.extra_bits[place]};
    alignas(64) uint8_t predicted[2 * kStripValues] = {}, tops[2 * kStripValues];
    for (size_t done = 0; done < symbols.size(); done += kStripValues) {
      const size_t at = first + done, n = std::min(kStripValues, symbols.size() - done);
      const uint8_t* bases = nullptr;
      if (!options_.base.empty())
        bases = tops_of(options_.base.subspan(at * width_, n * width_), width_, tops);
      scales_.for_segments(at, n, [&](size_t i, const RowSegment& segment) {
        if (bases) return kernels.classify(segment, choice, bases + 2 * i, &symbols[done + i]);
        kernels.predict(segment, choice, &symbols[done + i], predicted + 2 * i);
      });
      // Values of two bytes need no subtraction first: their base serves as the prediction.
      const bool is_predicted = bases && width_ == 2;
      kernels.tokenise(
          plan_.bands,
          is_predicted ? &values_[2 * at] : tops_of(values_to_code(at, n), width_, tops),
          is_predicted ? bases : predicted, n, &symbols[done], extra);
    }
    return {first, symbols, {buffers_.extra_bits[place], extra.end()}};
  }

  // Writes a span. Without a code, its tokens go into planes.
  void write_span(const Span& span, const RansCode* code, ByteWriter& out) {
    const size_t begin = out.begin_sized();
    if (code) code->encode(span.symbols, out);
    out.write_sized(span.extra_bits);
    const Effort effort = options_.thorough ? Effort::kThorough : Effort::kFast;
    PlaneEncoder low({width_, false}, width_ - 2, effort), tokens({1, false}, 1, Effort::kFast);
    for (size_t done = 0; done < span.symbols.size(); done += kBlockValues) {
      const size_t n = std::min(kBlockValues, span.symbols.size() - done);
      if (width_ > 2) low.encode(values_to_code(span.first + done, n), out);
      if (code) continue;
      remove_tables(&span.symbols[done], n, buffers_.block);
      tokens.encode({buffers_.block, n}, out);
    }
    out.end_sized(begin);
  }

  Bytes values_;
  const EncodeOptions& options_;
  size_t width_ = options_.width, count_ = values_.size() / width_;
  ModelPlan plan_;
  Scales scales_;
  SpanBuffers& buffers_ = thread_buffers<SpanBuffers>();
};

}  // namespace

void encode_modelled(Bytes values, const EncodeOptions& options, ByteWriter& out) {
  ModelEncoder(values, options).write(out);
}

namespace {

// What a modelled chunk says before its spans.
struct Model {
  Scales scales;
  TableChoice choice;
  std::unique_ptr<uint32_t[]> slots;  // None if the tokens are in planes.
};

Model read_model(ByteReader& input, Form form, size_t count) {
  const int mantissa_bits = input.read<uint8_t>();
  expect_range("mantissa bits", mantissa_bits, 1, kMaxMantissaBits);
  Scales scales = Scales::read(input, count);
  if (form == kPlaneTokens)
    return {std::move(scales), {mantissa_bits, kPlaneTables - 1, kPlaneStrideBits}, nullptr};
  const RansCode code = RansCode::read(input);
  return {std::move(scales), {mantissa_bits, code.tables() - 1, code.precision()}, code.slots()};
}

class SpanDecoder {
 public:
  SpanDecoder(const Model& model, size_t width, bool over_base, Bytes stored)
      : model_(model),
        width_(width),
        over_base_(over_base),
        input_(stored),
        extra_{model.slots ? kRansBands : kPlaneBands, {}} {
    stream_.states.fill(kMinState);
    if (model.slots) stream_ = read_stream(input_);
    extra_.bytes = input_.take_sized();
  }

  // Decodes the block that starts with value `first` of the chunk.
  void decode_block(size_t first, MutableBytes values) {
    const size_t count = values.size() / width_;
    const uint8_t* planes[kMaxWidth];
    for (size_t k = 0; k + 2 < width_; ++k) planes[k] = decode_plane(input_, count, k);
    if (!model_.slots) symbols_ = decode_plane(input_, count, width_ - 2);
    for (size_t i = 0; i < count; i += kStripValues) {
      const size_t n = std::min(kStripValues, count - i);
      uint8_t* strip = &values[i * width_];
      if (width_ == 2) {
        decode_tops(first + i, n, strip, strip, strip);
      } else {
        decode_wide(first + i, n, planes, strip);
      }
    }
  }

  void expect_end() const {
    input_.expect_end();
    expect_used_up(stream_);
    expect_used_up(extra_.bytes, extra_.used_bits);
  }

 private:
  // Decodes the tops of a strip. Over a base, `predicted` is given; otherwise it is filled here.
  void decode_tops(size_t first, size_t n, const uint8_t* bases, uint8_t* predicted,
                   uint8_t* tops) {
    alignas(64) uint16_t tables[kStripValues];
    alignas(64) uint8_t tokens[kStripValues];
    const TableChoice& choice = model_.choice;
    if (model_.slots) {
      model_.scales.for_segments(first, n, [&](size_t i, const RowSegment& segment) {
        if (over_base_) return kernels_.classify(segment, choice, bases + 2 * i, tables + i);
        kernels_.predict(segment, choice, tables + i, predicted + 2 * i);
      });
      kernels_.decode(stream_, model_.slots.get(), choice.stride_bits, tables, n, tokens);
    } else {
      model_.scales.for_segments(first, n, [&](size_t i, const RowSegment& segment) {
        kernels_.restore_tokens(segment, choice, bases + 2 * i, symbols_ + i, tokens + i);
      });
      symbols_ += n;
    }
    kernels_.expand(tokens, n, extra_, predicted, tops);
  }

  // Decodes a strip of values wider than their tops, and advances the lower `planes`.
  void decode_wide(size_t first, size_t n, const uint8_t** planes, uint8_t* values) {
    alignas(64) uint8_t bases[2 * kStripValues];
    alignas(64) uint8_t tops[2 * kStripValues] = {}, residuals[kMaxWidth * kStripValues];
    alignas(64) uint8_t halves[2][kStripValues + kPlaneSlack];
    for (size_t at = 0; at < n * width_; at += 64) __builtin_prefetch(values + n * width_ + at);
    if (over_base_) tops_of({values, n * width_}, width_, bases);
    decode_tops(first, n, bases, tops, tops);
    uint8_t* const top_planes[] = {halves[0], halves[1]};
    plane_kernels().split(tops, n, {2, false}, top_planes);
    std::ranges::copy(top_planes, planes + width_ - 2);
    plane_kernels().join(planes, n, {width_, false}, over_base_ ? residuals : values);
    if (over_base_) add_residuals(residuals, width_, {values, n * width_});
    for (size_t k = 0; k + 2 < width_; ++k) planes[k] += n;
  }

  const TokenKernels& kernels_ = token_kernels();
  const Model& model_;
  size_t width_;
  bool over_base_;
  ByteReader input_;
  RansStream stream_;
  ExtraBits extra_;
  const uint8_t* symbols_ = nullptr;  // What is left of the block's plane of tokens.
};

}  // namespace

void decode_modelled(ByteReader& input, Form form, size_t width, bool over_base,
                     MutableBytes values) {
  const size_t count = values.size() / width;
  const Model model = read_model(input, form, count);
  for (size_t start = 0; start < count; start += kSpanValues) {
    SpanDecoder span(model, width, over_base, input.take_sized());
    const size_t end = std::min(count, start + kSpanValues);
    for (size_t first = start; first < end; first += kBlockValues) {
      const size_t n = std::min(kBlockValues, end - first);
      span.decode_block(first, values.subspan(first * width, n * width));
    }
    span.expect_end();
  }
}

}  // namespace hptio
