#include "codec/modelled.h"

#include <algorithm>
#include <memory>

#include "codec/plane.h"
#include "codec/residual.h"
#include "codec/token_code.h"

namespace hptio {
namespace {

// Each span has lanes of its own. Smaller ones would spend too much on the lanes' states.
constexpr size_t kSpanValues = 4 * kBlockValues;
// What is worked on at a time, to leave the first-level cache to the tables.
constexpr size_t kStripValues = 1024;

using TokenMap = std::array<uint8_t, 1 << 16>;

// For each residual, its token in the finest of the first `bands` bands that holds it.
template <size_t bands>
const TokenMap& token_map() {
  static const TokenMap map = [] {
    TokenMap tokens;
    for (size_t number = 0; number < 16 * bands; ++number) {
      const auto token = static_cast<uint8_t>(number);
      std::fill_n(&tokens[least_residual(token)], 1 << extra_bits(token), token);
    }
    return tokens;
  }();
  return map;
}

struct Plan {
  int tables, precision;
  int offset;  // Of the scales, in quarters of an octave.
  const TokenMap& (*tokens)();
};
// The prediction is put where the values thin out fastest, since tokens are finest there. It is
// never nearly exact, so the finest bands would only make more tokens to describe.
constexpr Plan kAlone{4, 11, 6, token_map<12>};
// The first tables are for a base that is smaller than its change.
constexpr Plan kDelta{8, 9, -1, token_map<16>}, kThoroughDelta{12, 11, -9, token_map<16>};

uint8_t* bytes_of(uint16_t* words) { return reinterpret_cast<uint8_t*>(words); }

std::vector<uint16_t> tops_of(Bytes values, size_t width) {
  std::vector<uint16_t> tops(values.size() / width);
  copy_tops(values, width, tops.data());
  return tops;
}

void write_extra_bits(const uint16_t* symbols, std::span<const uint16_t> residuals, Output& out) {
  const size_t begin = out.begin_sized();
  uint8_t* end = out.room(residuals.size_bytes() + sizeof(uint64_t));
  uint64_t pending = 0;
  unsigned held = 0;
  for (size_t i = 0; i < residuals.size();) {
    for (const size_t stop = std::min(i + 6, residuals.size()); i < stop; ++i) {
      const unsigned count = extra_bits(static_cast<uint8_t>(symbols[i]));
      pending |= uint64_t{residuals[i] & ((1u << count) - 1)} << held;
      held += count;
    }
    store(end, pending);
    end += held / 8;
    pending >>= held & ~7u;
    held %= 8;
  }
  out.end_at(end + (held > 0));
  out.end_sized(begin);
}

void write_low_planes(Bytes values, size_t width, bool thorough, Output& out) {
  PlaneEncoder encoder({width, false}, width - 2, thorough);
  for (size_t at = 0; width > 2 && at < values.size(); at += kBlockValues * width) {
    const Bytes block = values.subspan(at, std::min(kBlockValues * width, values.size() - at));
    encoder.encode(block, out);
  }
}

struct Model {
  Scales scales;
  TableChoice choice;
  std::unique_ptr<uint32_t[]> slots;
};

Model read_model(Reader& input, size_t count) {
  const int mantissa_bits = input.read<uint8_t>();
  if (mantissa_bits < 1 || mantissa_bits > kMostMantissaBits)
    throw DecodeError("the floats have an impossible format");
  Scales scales = Scales::read(input, count);
  const TokenCode code = TokenCode::read(input);
  return {std::move(scales), {mantissa_bits, code.tables() - 1, code.precision()}, code.slots()};
}

class SpanDecoder {
 public:
  SpanDecoder(const Model& model, size_t width, bool over_base, Bytes stored)
      : model_(model), width_(width), over_base_(over_base), input_(stored) {
    lanes_.states = input_.read<States>();
    lanes_.words = input_.take_sized();
    extra_.bytes = input_.take_sized();
  }

  // `values` are those of one block, which starts with value `first` of the chunk.
  void decode_block(size_t first, MutableBytes values) {
    const size_t count = values.size() / width_;
    const uint8_t* planes[kMaxWidth];
    for (size_t k = 0; k + 2 < width_; ++k) planes[k] = decode_plane(input_, count, k);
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
    if (lanes_.used_bytes != lanes_.words.size() ||
        ceil_div(extra_.used_bits, 8) != extra_.bytes.size() ||
        std::ranges::count(lanes_.states, kLeastState) != kLanes)
      throw DecodeError("the tokens do not end with their data");
    expect_zero_fill(extra_.bytes, extra_.used_bits);
  }

 private:
  // Over a base, `predicted` is given. Otherwise it is filled here.
  void decode_tops(size_t first, size_t n, const uint8_t* bases, uint8_t* predicted,
                   uint8_t* tops) {
    alignas(64) uint16_t tables[kStripValues];
    alignas(64) uint8_t tokens[kStripValues];
    model_.scales.for_runs(first, n, [&](size_t i, Run run) {
      if (over_base_) return kernels_.classify(run, model_.choice, bases + 2 * i, tables + i);
      kernels_.predict(run, model_.choice, tables + i, predicted + 2 * i);
    });
    kernels_.decode(lanes_, model_.slots.get(), model_.choice.stride_bits, tables, n, tokens);
    kernels_.expand(tokens, n, extra_, predicted, tops);
  }

  // Joins the tops with the lower planes, which it advances.
  void decode_wide(size_t first, size_t n, const uint8_t** planes, uint8_t* values) {
    alignas(64) uint16_t bases[kStripValues];
    alignas(64) uint8_t tops[2 * kStripValues] = {}, residuals[kMaxWidth * kStripValues];
    alignas(64) uint8_t halves[2][kStripValues + kPlaneSlack];
    if (over_base_) copy_tops({values, n * width_}, width_, bases);
    decode_tops(first, n, bytes_of(bases), tops, tops);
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
  Reader input_;
  Lanes lanes_;
  ExtraBits extra_;
};

}  // namespace

void encode_modelled(Bytes values, Bytes residuals, const EncodeOptions& options, Output& out) {
  const size_t width = options.width, count = values.size() / width;
  const bool over_base = !options.base.empty();
  const Bytes coded = over_base ? residuals : values;
  const Plan plan = over_base ? (options.thorough ? kThoroughDelta : kDelta) : kAlone;
  std::vector<uint16_t> tops = tops_of(values, width), symbols(count);
  std::vector<uint16_t> predicted = tops_of(options.base, width);
  const Scales scales =
      Scales::fit(tops, predicted, options.mantissa_bits, options.grid, plan.offset);

  const TableChoice choice{options.mantissa_bits, plan.tables - 1, std::countr_zero(kTokens)};
  predicted.resize(count);
  scales.for_runs(0, count, [&](size_t i, Run run) {
    if (over_base)
      return token_kernels().classify(run, choice, bytes_of(&predicted[i]), &symbols[i]);
    token_kernels().predict(run, choice, &symbols[i], bytes_of(&predicted[i]));
  });
  if (over_base) {
    copy_tops(residuals, width, tops.data());
  } else {
    std::ranges::transform(tops, predicted, tops.begin(), std::minus<uint16_t>());
  }
  const TokenMap& tokens = plan.tokens();
  for (size_t i = 0; i < count; ++i) symbols[i] |= tokens[tops[i]];
  const TokenCode code = TokenCode::fit(symbols, plan.tables, plan.precision);

  out.write(static_cast<uint8_t>(options.mantissa_bits));
  scales.write(out);
  code.write(out);
  for (size_t first = 0; first < count; first += kSpanValues) {
    const size_t n = std::min(kSpanValues, count - first);
    const size_t size_at = out.begin_sized();
    code.encode({&symbols[first], n}, out);
    write_extra_bits(&symbols[first], {&tops[first], n}, out);
    write_low_planes(coded.subspan(first * width, n * width), width, options.thorough, out);
    out.end_sized(size_at);
  }
}

void decode_modelled(Reader& input, size_t width, bool over_base, MutableBytes values) {
  const size_t count = values.size() / width;
  const Model model = read_model(input, count);
  for (size_t start = 0; start < count; start += kSpanValues) {
    SpanDecoder span(model, width, over_base, input.take_sized());
    for (size_t first = start; first < std::min(count, start + kSpanValues); first += kBlockValues)
      span.decode_block(
          first, values.subspan(first * width, std::min(kBlockValues, count - first) * width));
    span.expect_end();
  }
}

}  // namespace hptio
