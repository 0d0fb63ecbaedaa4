// The `weights` codec: chooses a chunk's form, and codes the forms that are blocks of planes.
#include <algorithm>

#include "codec/buffers.h"
#include "codec/codecs.h"
#include "codec/modelled.h"
#include "codec/plane.h"
#include "platform/platform.h"

namespace hptio {
namespace {

constexpr uint8_t kWidthMask = 0x0F;
// A model takes some hundreds of bytes, and its decoder is slow on what is nearly constant.
constexpr size_t kMinModelledValues = 2048, kMinModelledBitsPerValue = 1;

constexpr size_t kSampleRuns = 32, kSampleRunValues = 256;

struct ChunkBuffers {
  alignas(64) uint8_t residuals[kBlockValues * kMaxWidth];
  alignas(64) uint8_t samples[2][kSampleRuns * kSampleRunValues * kMaxWidth];
  // A token and its extra bits can take more than the 16 bits that they stand for.
  alignas(64) uint8_t attempt[2 * kMaxChunkBytes];
};

// Whether a chunk of that size can hold values of that width.
bool is_valid_width(size_t width, bool are_floats, size_t raw_bytes) {
  return std::has_single_bit(width) && width <= kMaxWidth && !(are_floats && width == 1) &&
         raw_bytes % width == 0 && raw_bytes <= kMaxChunkBytes;
}

// Writes a chunk as blocks of planes: of the values, or of their differences from `base` if that is
// not empty.
EncodedWeights encode_blocks(Bytes values, Bytes base, const EncodeOptions& options, Effort effort,
                             MutableBytes buffer) {
  const ValueLayout layout{options.width, options.mantissa_bits != 0 && base.empty()};
  ByteWriter out(buffer);
  out.write(static_cast<uint8_t>(layout.width | (layout.move_sign ? kMovedSign : kBlocks)));
  PlaneEncoder encoder(layout, layout.width, effort);
  for (size_t at = 0, step = kBlockValues * layout.width; at < values.size(); at += step) {
    Bytes block = values.subspan(at, std::min(step, values.size() - at));
    if (!base.empty()) {
      uint8_t* residuals = thread_buffers<ChunkBuffers>().residuals;
      subtract_base(block, base.subspan(at), layout.width, residuals);
      block = {residuals, block.size()};
    }
    const size_t begin = out.begin_sized();
    encoder.encode(block, out);
    out.end_sized(begin);
  }
  return {out.size(), encoder.has_cut()};
}

// Estimates the size that encode_blocks gives, from runs all over the chunk.
size_t estimate_blocks(Bytes values, Bytes base, const EncodeOptions& options) {
  ChunkBuffers& buffers = thread_buffers<ChunkBuffers>();
  const size_t width = options.width, stride = values.size() / width / kSampleRuns * width;
  const size_t run = std::min(stride, kSampleRunValues * width);
  const auto sample = [&](Bytes all, uint8_t* to) {
    if (all.empty() || run == stride) return all;
    for (size_t k = 0; k < kSampleRuns; ++k) std::memcpy(to + k * run, &all[k * stride], run);
    return Bytes(to, kSampleRuns * run);
  };
  const Bytes value_sample = sample(values, buffers.samples[0]);
  const Bytes base_sample = sample(base, buffers.samples[1]);
  return encode_blocks(value_sample, base_sample, options, Effort::kFast, buffers.attempt).size *
         values.size() / value_sample.size();
}

void decode_blocks(ByteReader& input, ValueLayout layout, bool over_base, MutableBytes values) {
  const size_t step = kBlockValues * layout.width;
  uint8_t* const residuals = over_base ? thread_buffers<ChunkBuffers>().residuals : nullptr;
  for (size_t at = 0; at < values.size(); at += step) {
    const MutableBytes block = values.subspan(at, std::min(step, values.size() - at));
    ByteReader stored(input.take_sized());
    decode_block(stored, layout, over_base ? MutableBytes(residuals, block.size()) : block);
    stored.expect_end();
    if (over_base) add_residuals(residuals, layout.width, block);
  }
}

}  // namespace

size_t weights_bound(size_t raw_bytes) {
  const size_t blocks = ceil_div(raw_bytes, kBlockValues);
  return 1 + raw_bytes + blocks * (sizeof(uint32_t) + kMaxWidth) +
         plane_attempt_bytes(std::min(raw_bytes, kBlockValues));
}

EncodedWeights encode_weights(Bytes values, const EncodeOptions& options, MutableBytes out) {
  const size_t width = options.width;
  const bool are_floats = options.mantissa_bits != 0, over_base = !options.base.empty();
  if (!is_valid_width(width, are_floats, values.size()) || options.mantissa_bits < 0 ||
      options.mantissa_bits > kMaxMantissaBits ||
      (over_base && options.base.size() != values.size()))
    throw std::invalid_argument("the width, the mantissa bits or the base do not fit the chunk");
  const Effort effort = options.thorough ? Effort::kThorough
                        : over_base      ? Effort::kFast
                                         : Effort::kFastWithCuts;
  const auto as_planes = [&] { return encode_blocks(values, options.base, options, effort, out); };
  const size_t count = values.size() / width;
  if (!are_floats || !(options.thorough || over_base) || count < kMinModelledValues)
    return as_planes();

  // A sample tells whether planes stand a chance, unless every byte counts.
  const size_t expected =
      options.thorough ? encode_blocks(values, options.base, options, Effort::kFast, out).size
                       : estimate_blocks(values, options.base, options);
  if (8 * expected < kMinModelledBitsPerValue * count) return as_planes();

  uint8_t* const attempt = thread_buffers<ChunkBuffers>().attempt;
  ByteWriter modelled({attempt, sizeof(ChunkBuffers::attempt)});
  encode_modelled(values, options, modelled);
  if (modelled.size() >= std::min(expected, values.size())) return as_planes();
  ByteWriter(out).write_bytes({attempt, modelled.size()});
  return {modelled.size()};
}

size_t estimate_weights(Bytes values, const EncodeOptions& options) {
  return estimate_blocks(values, {}, options);
}

void decode_weights(Bytes stored, bool over_base, MutableBytes values) {
  ByteReader input(stored);
  const uint8_t header = input.read<uint8_t>();
  const auto form = static_cast<Form>(header & ~kWidthMask);
  const size_t width = header & kWidthMask;
  if (!is_valid_width(width, form != kBlocks, values.size()) ||
      form > (over_base ? kPlaneTokens : kRansTokens))
    throw DecodeError("its first byte, " + std::to_string(header) +
                      ", names a form or a value width that this chunk cannot have");
  if (form >= kRansTokens) {
    decode_modelled(input, form, width, over_base, values);
  } else {
    decode_blocks(input, {width, form == kMovedSign}, over_base, values);
  }
  input.expect_end();
}

bool looks_repetitive(Bytes data) {
  // Repeated rows, masks and runs make the last few values occur earlier too. Trained weights never
  // do.
  constexpr size_t kProbe = 16, kReach = 64 << 10;
  if (data.size() < 2 * kProbe) return false;
  const Bytes window = data.last(std::min(data.size(), kReach));
  return contains(window.first(window.size() - 1), window.last(kProbe));
}

}  // namespace hptio
