#include <algorithm>
#include <memory>

#include "codec/modelled.h"
#include "codec/residual.h"
#include "codec/token_code.h"

namespace hptio {
namespace {

struct Model {
  Scales scales;
  TableChoice choice;
  std::unique_ptr<uint32_t[]> slots;  // None if the tokens are in planes.
};

Model read_model(Reader& input, Form form, size_t count) {
  const int mantissa_bits = input.read<uint8_t>();
  if (mantissa_bits < 1 || mantissa_bits > kMostMantissaBits)
    throw DecodeError("the floats have an impossible format");
  Scales scales = Scales::read(input, count);
  if (form == kPlaneTokens)
    return {std::move(scales), {mantissa_bits, kPlaneTables - 1, kPlaneStrideBits}, nullptr};
  const TokenCode code = TokenCode::read(input);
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
    lanes_.states.fill(kLeastState);
    if (model.slots) lanes_ = {input_.read<RansStates>(), input_.take_sized()};
    extra_.bytes = input_.take_sized();
  }

  // `values` are those of one block, which starts with value `first` of the chunk.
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
    const TableChoice& choice = model_.choice;
    if (model_.slots) {
      model_.scales.for_runs(first, n, [&](size_t i, const RowSegment& run) {
        if (over_base_) return kernels_.classify(run, choice, bases + 2 * i, tables + i);
        kernels_.predict(run, choice, tables + i, predicted + 2 * i);
      });
      kernels_.decode(lanes_, model_.slots.get(), choice.stride_bits, tables, n, tokens);
    } else {
      model_.scales.for_runs(first, n, [&](size_t i, const RowSegment& run) {
        kernels_.restore_tokens(run, choice, bases + 2 * i, symbols_ + i, tokens + i);
      });
      symbols_ += n;
    }
    kernels_.expand(tokens, n, extra_, predicted, tops);
  }

  // Joins the tops with the lower planes, which it advances.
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
  Reader input_;
  RansStream lanes_;
  ExtraBits extra_;
  const uint8_t* symbols_ = nullptr;  // What is left of the block's plane of tokens.
};

}  // namespace

void decode_modelled(Reader& input, Form form, size_t width, bool over_base, MutableBytes values) {
  const size_t count = values.size() / width;
  const Model model = read_model(input, form, count);
  for (size_t start = 0; start < count; start += kSpanValues) {
    SpanDecoder span(model, width, over_base, input.take_sized());
    for (size_t first = start; first < std::min(count, start + kSpanValues); first += kBlockValues)
      span.decode_block(
          first, values.subspan(first * width, std::min(kBlockValues, count - first) * width));
    span.expect_end();
  }
}

}  // namespace hptio
