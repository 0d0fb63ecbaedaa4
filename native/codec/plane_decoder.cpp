#include <algorithm>

#include "codec/plane_shared.h"

namespace hptio {
namespace {

using Node = PrefixCode::Node;

// `count` bitmaps of `n` bits, one after another.
const uint8_t* take_bitmaps(Reader& input, size_t count, size_t n) {
  const size_t size = bitmap_bytes(n);
  const Bytes bitmaps = input.take(count * size);
  for (size_t k = 0; k < count; ++k) expect_zero_fill(bitmaps.subspan(k * size, size), n);
  return bitmaps.data();
}

// The children are decoded side by side into `scratch`, with `out` as their scratch. The left one
// goes first, so a kernel's overrun only ever lands on bytes that are yet to be written.
void decode_node(const PrefixCode& code, Node node, Reader& input, size_t n, uint8_t* out,
                 uint8_t* scratch) {
  if (n == 0) return;
  const PlaneKernels& kernels = plane_kernels();
  if (code.is_flat(node)) {
    const int bits = code.flat_bits(node);
    return kernels.unpack(take_bitmaps(input, bits, n), n, bits, code.symbols(node), out);
  }
  const auto [left, right] = code.children(node);
  const bool left_is_leaf = left.end - left.first == 1;
  const uint8_t* bitmap = take_bitmaps(input, 1, n);
  const size_t n_left = n - kernels.count_ones(bitmap, n);
  if (!left_is_leaf) decode_node(code, left, input, n_left, scratch, out);
  decode_node(code, right, input, n - n_left, scratch + n_left, out + n_left);
  kernels.merge(bitmap, n, left_is_leaf ? nullptr : scratch, *code.symbols(left), scratch + n_left,
                out);
}

void decode_sparse(Reader& input, size_t n, uint8_t* out) {
  std::fill_n(out, n, input.read<uint8_t>());
  for (size_t count = input.read<uint16_t>(), i = 0; count > 0; --count, ++i) {
    const size_t gap = input.read<uint8_t>();
    i += gap == kLongGap ? input.read<uint16_t>() : gap;
    if (i >= n) throw DecodeError("a gap leads past the end of its plane");
    out[i] = input.read<uint8_t>();
  }
}

const uint8_t* decode_unsifted(uint8_t mode, Reader& input, size_t n, uint8_t* buffer,
                               uint8_t* scratch) {
  if (mode == kStored) return input.take(n).data();
  if (mode == kConstant) {
    std::fill_n(buffer, n, input.read<uint8_t>());
  } else if (mode == kSparse) {
    decode_sparse(input, n, buffer);
  } else if (mode == kTree) {
    const PrefixCode code = PrefixCode::read(input);
    decode_node(code, code.root(), input, n, buffer, scratch);
  } else {
    throw DecodeError("a plane has an unknown mode");
  }
  return buffer;
}

// A sifted plane, decoded but for the last step. Its other symbols are in the caller's scratch.
struct Sifted {
  CommonSymbols common;
  size_t n_rare;
  const uint8_t* digits;

  void expect_used(size_t used) const {
    if (used != n_rare)
      throw DecodeError("a plane's digits disagree with its number of rare symbols");
  }
};

Sifted read_sifted(Reader& input, size_t n, uint8_t* buffer, uint8_t* scratch) {
  const Sifted plane{input.read<CommonSymbols>(), input.read<uint16_t>(),
                     input.take(digit_bytes(n)).data()};
  if (plane.n_rare > n) throw DecodeError("a plane has more rare symbols than symbols");
  for (size_t i = n; i % kDigitGroup != 0; ++i) {
    if (digit_at(plane.digits, i) != 0) throw DecodeError("a spare digit is set");
  }
  const uint8_t* rare =
      decode_unsifted(input.read<uint8_t>(), input, plane.n_rare, scratch, buffer);
  // Wrong digits could ask for any number of others, so those must lie in a full-size buffer.
  if (rare != scratch) std::copy_n(rare, plane.n_rare, scratch);
  return plane;
}

const uint8_t* decode_uncut(uint8_t mode, Reader& input, size_t n, uint8_t* buffer) {
  uint8_t* const scratch = workspace().scratch;
  if (mode != kSifted) return decode_unsifted(mode, input, n, buffer, scratch);
  const Sifted plane = read_sifted(input, n, buffer, scratch);
  plane.expect_used(plane_kernels().unsift(plane.digits, ceil_div(n, kDigitGroup), plane.common,
                                           scratch, buffer));
  return buffer;
}

}  // namespace

const uint8_t* decode_plane(Reader& input, size_t n, size_t k) {
  Workspace& work = workspace();
  uint8_t* const symbols = work.planes[k];
  const uint8_t mode = input.read<uint8_t>();
  if (mode != kCut) return decode_uncut(mode, input, n, symbols);
  const auto cut = input.read<Cut>();
  if (cut.rotation > 7 || cut.bits < 1 || cut.bits > kMaxDigitBits)
    throw DecodeError("a plane is cut outside its symbols");
  const uint8_t* const bitmaps = take_bitmaps(input, cut.bits, n);
  const uint8_t* const found = decode_uncut(input.read<uint8_t>(), input, n, work.cut);
  if (found != work.cut) std::copy_n(found, n, work.cut);
  constexpr uint8_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  plane_kernels().unpack(bitmaps, n, cut.bits, kNumbers, symbols);
  for (size_t i = 0; i < n; i += 8) {
    const uint64_t high = load<uint64_t>(work.cut + i) << cut.bits & each_byte(255 << cut.bits);
    store(symbols + i, rotate_bytes(high | load<uint64_t>(symbols + i), 8 - cut.rotation));
  }
  return symbols;
}

void decode_block(Reader& input, ValueLayout layout, MutableBytes values) {
  const PlaneKernels& kernels = plane_kernels();
  const size_t n = values.size() / layout.width, last = layout.width - 1;
  const uint8_t* planes[kMaxWidth];
  for (size_t k = 0; k < last; ++k) planes[k] = decode_plane(input, n, k);
  const bool can_join_early =
      kernels.unsift_floats && layout.move_sign && layout.width <= 4 && n % kDigitGroup == 0;
  if (Reader ahead = input; can_join_early && ahead.read<uint8_t>() == kSifted) {
    Workspace& work = workspace();
    const Sifted plane = read_sifted(input = ahead, n, work.planes[last], work.scratch);
    planes[last] = work.scratch;
    return plane.expect_used(kernels.unsift_floats(plane.digits, n / kDigitGroup, plane.common,
                                                   planes, layout.width, values.data()));
  }
  planes[last] = decode_plane(input, n, last);
  kernels.join(planes, n, layout, values.data());
}

std::vector<uint8_t> read_plane(Reader& input, size_t n) {
  if (n > kBlockValues) throw DecodeError("a list is longer than a plane");
  const uint8_t* symbols = decode_plane(input, n, 0);
  return {symbols, symbols + n};
}

}  // namespace hptio
