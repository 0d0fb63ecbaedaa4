#include "codec/weights.h"

#include <algorithm>
#include <memory>

#include "codec/modelled.h"
#include "codec/plane.h"
#include "codec/residual.h"

namespace hptio {
namespace {

constexpr uint8_t kWidthMask = 0x0F;
// A model takes some hundreds of bytes, and its decoder is slow on what is nearly constant.
constexpr size_t kLeastModelledValues = 2048, kLeastModelledBitsPerValue = 1;

bool fits(size_t width, bool are_floats, size_t raw_bytes) {
  return std::has_single_bit(width) && width <= kMaxWidth && !(are_floats && width == 1) &&
         raw_bytes % width == 0 && raw_bytes <= kMostChunkBytes;
}

void encode_blocks(Bytes values, ValueLayout layout, bool thorough, Output& out) {
  out.write(static_cast<uint8_t>(layout.width | (layout.move_sign ? kMovedSign : kBlocks)));
  PlaneEncoder encoder(layout, layout.width, thorough);
  for (size_t at = 0, step = kBlockValues * layout.width; at < values.size(); at += step) {
    const size_t begin = out.begin_sized();
    encoder.encode(values.subspan(at, std::min(step, values.size() - at)), out);
    out.end_sized(begin);
  }
}

void decode_blocks(Reader& input, ValueLayout layout, bool over_base, MutableBytes values) {
  const size_t step = kBlockValues * layout.width;
  const auto residuals = over_base ? std::make_unique_for_overwrite<uint8_t[]>(step) : nullptr;
  for (size_t at = 0; at < values.size(); at += step) {
    const MutableBytes block = values.subspan(at, std::min(step, values.size() - at));
    Reader stored(input.take_sized());
    decode_block(stored, layout, over_base ? MutableBytes(residuals.get(), block.size()) : block);
    stored.expect_end();
    if (over_base) add_residuals(residuals.get(), layout.width, block);
  }
}

}  // namespace

size_t weights_bound(size_t raw_bytes) {
  const size_t blocks = ceil_div(raw_bytes, kBlockValues);
  return 1 + raw_bytes + blocks * (sizeof(uint32_t) + kMaxWidth) +
         plane_attempt_bytes(std::min(raw_bytes, kBlockValues));
}

size_t encode_weights(Bytes values, const EncodeOptions& options, MutableBytes out) {
  const size_t width = options.width;
  const bool are_floats = options.mantissa_bits != 0, over_base = !options.base.empty();
  if (!fits(width, are_floats, values.size()) || options.mantissa_bits < 0 ||
      options.mantissa_bits > kMostMantissaBits ||
      (over_base && options.base.size() != values.size()))
    throw std::invalid_argument("the options do not fit the data");
  std::vector<uint8_t> residuals(options.base.size());
  if (over_base) subtract_base(values, options.base, width, residuals.data());

  const auto as_planes = [&](size_t bytes) {
    Output planes(out);
    encode_blocks((over_base ? Bytes(residuals) : values).first(bytes),
                  {width, are_floats && !over_base}, options.thorough, planes);
    return planes.size();
  };
  const size_t count = values.size() / width;
  if (!are_floats || !(options.thorough || over_base) || count < kLeastModelledValues)
    return as_planes(values.size());

  // One block tells whether planes stand a chance, unless every byte counts.
  const size_t sample = options.thorough ? count : std::min(count, kBlockValues);
  const size_t expected = as_planes(sample * width) * count / sample;
  const auto all_as_planes = [&] { return sample == count ? expected : as_planes(values.size()); };
  if (8 * expected < kLeastModelledBitsPerValue * count) return all_as_planes();

  // A token and its extra bits can take more than the 16 bits that they stand for, and a short
  // chunk can lie in the longest of rows.
  const size_t room = 2 * weights_bound(values.size()) + plane_attempt_bytes(kBlockValues);
  const auto buffer = std::make_unique_for_overwrite<uint8_t[]>(room);
  Output modelled({buffer.get(), room});
  encode_modelled(values, residuals, options, modelled);
  if (modelled.size() >= std::min(expected, values.size())) return all_as_planes();
  std::copy_n(buffer.get(), modelled.size(), Output(out).room(modelled.size()));
  return modelled.size();
}

void decode_weights(Bytes stored, bool over_base, MutableBytes values) {
  Reader input(stored);
  const uint8_t header = input.read<uint8_t>();
  const auto form = static_cast<Form>(header & ~kWidthMask);
  const size_t width = header & kWidthMask;
  if (!fits(width, form != kBlocks, values.size()) ||
      form > (over_base ? kPlaneTokens : kRansTokens))
    throw DecodeError("the value layout does not fit the chunk");
  if (form >= kRansTokens) {
    decode_modelled(input, form, width, over_base, values);
  } else {
    decode_blocks(input, {width, form == kMovedSign}, over_base, values);
  }
  input.expect_end();
}

bool looks_repetitive(Bytes data) {
  // Repeated rows, masks and runs all bring the last few values round again; trained weights never
  // do.
  constexpr size_t kProbe = 16, kReach = 64 << 10;
  if (data.size() < 2 * kProbe) return false;
  const Bytes window = data.last(std::min(data.size(), kReach));
  return memmem(window.data(), window.size() - 1, window.last(kProbe).data(), kProbe) != nullptr;
}

}  // namespace hptio
