#include "codec/weights.h"

#include <algorithm>
#include <memory>

#include "codec/plane.h"

namespace hptio {
namespace {

constexpr uint8_t kMoveSignFlag = 0x10;

struct Workspace {
  alignas(64) uint8_t planes[kMaxWidth + 1][kPlaneBytes];
  alignas(64) uint8_t scratch[kEncodeScratchBytes];
};

// Left uninitialised, so that a thread pays only for the pages that it uses.
Workspace& workspace() {
  thread_local const std::unique_ptr<Workspace> mine(new Workspace);
  return *mine;
}

bool fits(ValueLayout layout, size_t raw_bytes) {
  return std::has_single_bit(layout.width) && layout.width <= kMaxWidth &&
         !(layout.move_sign && layout.width == 1) && raw_bytes % layout.width == 0;
}

}  // namespace

size_t weights_bound(size_t raw_bytes) {
  const size_t blocks = ceil_div(raw_bytes, kBlockValues);
  return 1 + raw_bytes + blocks * (sizeof(uint32_t) + kMaxWidth) +
         plane_attempt_bytes(std::min(raw_bytes, kBlockValues));
}

size_t encode_weights(Bytes values, ValueLayout layout, bool thorough, MutableBytes out) {
  if (!fits(layout, values.size())) throw std::invalid_argument("the layout does not fit the data");
  if (out.size() < weights_bound(values.size()))
    throw std::invalid_argument("the output is too small");
  Workspace& work = workspace();
  uint8_t* planes[kMaxWidth];
  std::copy_n(work.planes, kMaxWidth, planes);

  const size_t count = values.size() / layout.width;
  out[0] = static_cast<uint8_t>(layout.width | (layout.move_sign ? kMoveSignFlag : 0));
  uint8_t* block_size = out.data() + 1;
  uint8_t* end = block_size + sizeof(uint32_t) * ceil_div(count, kBlockValues);
  for (size_t first = 0; first < count; first += kBlockValues, block_size += sizeof(uint32_t)) {
    const size_t n = std::min(kBlockValues, count - first);
    const uint8_t* block = end;
    plane_kernels().split(&values[first * layout.width], n, layout, planes);
    for (size_t k = 0; k < layout.width; ++k)
      end = encode_plane(planes[k], n, thorough, work.scratch, end);
    store(block_size, static_cast<uint32_t>(end - block));
  }
  return end - out.data();
}

void decode_weights(Bytes stored, MutableBytes values) {
  Reader input(stored);
  const uint8_t header = input.read<uint8_t>();
  const ValueLayout layout{static_cast<size_t>(header & ~kMoveSignFlag),
                           (header & kMoveSignFlag) != 0};
  if (!fits(layout, values.size())) throw DecodeError("the value layout does not fit the chunk");
  Workspace& work = workspace();

  const size_t count = values.size() / layout.width;
  Reader block_sizes(input.take(sizeof(uint32_t) * ceil_div(count, kBlockValues)));
  for (size_t first = 0; first < count; first += kBlockValues) {
    const size_t n = std::min(kBlockValues, count - first);
    Reader block(input.take(block_sizes.read<uint32_t>()));
    decode_block(block, n, layout, work.planes, &values[first * layout.width]);
    block.expect_end();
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
