#include <algorithm>

#include "codec/modelled.h"
#include "codec/per_thread.h"
#include "codec/residual.h"
#include "codec/token_code.h"

namespace hptio {
namespace {

struct Plan {
  Form form;
  int tables;
  int offset;  // Of the scales, in quarters of an octave.
  BandChoice bands;
};

Plan plan_for(const EncodeOptions& options) {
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

constexpr size_t kMostValues = kMostChunkBytes / 2, kMostSpans = kMostValues / kSpanValues;

// Kept for each thread, since fresh pages would cost as much as the work that is done in them.
struct SpanBuffers {
  alignas(64) uint16_t symbols[kMostValues];
  alignas(64) uint8_t extra_bits[kMostSpans][kSpanValues * 9 / 8 + sizeof(uint64_t)];
  alignas(64) uint8_t block[kBlockValues * kMaxWidth];
};

// Values `first` on of the chunk, as tokens in their tables and extra bits.
struct Span {
  size_t first;
  std::span<const uint16_t> symbols;
  Bytes extra_bits;
};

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

  void write(Output& out) {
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
    const TokenCode code = TokenCode::fit(counts, kMostPrecision);
    code.write(out);
    for (const Span& span : spans) write_span(span, &code, out);
  }

 private:
  // At most a block of what is stored: the values, or their differences from the base.
  Bytes coded(size_t first, size_t n) {
    const Bytes values = values_.subspan(first * width_, n * width_);
    if (options_.base.empty()) return values;
    subtract_base(values, options_.base.subspan(first * width_), width_, buffers_.block);
    return {buffers_.block, values.size()};
  }

  // The span lasts until its `place` in the buffers is used again.
  Span tokenise(size_t first, size_t place) {
    const TokenKernels& kernels = token_kernels();
    const TableChoice choice{options_.mantissa_bits, plan_.tables - 1, std::countr_zero(kTokens)};
    const std::span symbols(buffers_.symbols + place * kSpanValues,
                            std::min(kSpanValues, count_ - first));
    BitWriter extra{buffers_.extra_bits[place]};
    alignas(64) uint8_t predicted[2 * kStripValues] = {}, tops[2 * kStripValues];
    for (size_t done = 0; done < symbols.size(); done += kStripValues) {
      const size_t at = first + done, n = std::min(kStripValues, symbols.size() - done);
      const uint8_t* bases =
          options_.base.empty()
              ? nullptr
              : tops_of(options_.base.subspan(at * width_, n * width_), width_, tops);
      scales_.for_runs(at, n, [&](size_t i, const RowSegment& run) {
        if (bases) return kernels.classify(run, choice, bases + 2 * i, &symbols[done + i]);
        kernels.predict(run, choice, &symbols[done + i], predicted + 2 * i);
      });
      // Values of two bytes need no differences made: their base serves as the prediction.
      const bool is_predicted = bases && width_ == 2;
      kernels.tokenise(plan_.bands,
                       is_predicted ? &values_[2 * at] : tops_of(coded(at, n), width_, tops),
                       is_predicted ? bases : predicted, n, &symbols[done], extra);
    }
    return {first, symbols, {buffers_.extra_bits[place], extra.end()}};
  }

  // Without a code, the tokens go into planes.
  void write_span(const Span& span, const TokenCode* code, Output& out) {
    const size_t begin = out.begin_sized();
    if (code) code->encode(span.symbols, out);
    out.write_sized(span.extra_bits);
    const Effort effort = options_.thorough ? Effort::kThorough : Effort::kFast;
    PlaneEncoder low({width_, false}, width_ - 2, effort), tokens({1, false}, 1, Effort::kFast);
    for (size_t done = 0; done < span.symbols.size(); done += kBlockValues) {
      const size_t n = std::min(kBlockValues, span.symbols.size() - done);
      if (width_ > 2) low.encode(coded(span.first + done, n), out);
      if (code) continue;
      remove_tables(&span.symbols[done], n, buffers_.block);
      tokens.encode({buffers_.block, n}, out);
    }
    out.end_sized(begin);
  }

  Bytes values_;
  const EncodeOptions& options_;
  size_t width_ = options_.width, count_ = values_.size() / width_;
  Plan plan_;
  Scales scales_;
  SpanBuffers& buffers_ = of_this_thread<SpanBuffers>();
};

}  // namespace

void encode_modelled(Bytes values, const EncodeOptions& options, Output& out) {
  ModelEncoder(values, options).write(out);
}

}  // namespace hptio
