#include "codec/plane.h"

#include <algorithm>
#include <optional>

namespace hptio {
namespace {

enum Mode : uint8_t { kStored = 0, kConstant = 1, kTree = 2 };
using Node = PrefixCode::Node;

// The stride is prime, so that the sample does not fall into step with the rows of a matrix.
constexpr size_t kSampleRun = 8, kSampleStride = 127, kLeastSampled = 8192;
// With more symbols than this, a sample says too little about each.
constexpr size_t kMostSampledSymbols = 40;

// Counts runs of kSampleRun symbols, one every `stride`. Four tables spare repeated symbols from
// waiting for each other's increments.
Histogram count_runs(const uint8_t* symbols, size_t n, size_t stride) {
  uint16_t partial[4][256] = {};
  size_t i = 0;
  for (; i + kSampleRun <= n; i += stride) {
    for (size_t k = 0; k < kSampleRun; ++k) ++partial[k % 4][symbols[i + k]];
  }
  for (; i < n; ++i) ++partial[0][symbols[i]];
  Histogram counts;
  for (size_t s = 0; s < 256; ++s)
    counts[s] = partial[0][s] + partial[1][s] + partial[2][s] + partial[3][s];
  return counts;
}

size_t distinct(const Histogram& counts) {
  return 256 - std::count(counts.begin(), counts.end(), 0u);
}

// Whether two symbols agree so seldom (1 in 256 for noise) that the entropy exceeds 7.8 bits.
bool is_noise(const Histogram& counts) {
  uint64_t total = 0, agreeing_pairs = 0;
  for (uint64_t count : counts) {
    total += count;
    agreeing_pairs += count * count - count;
  }
  return agreeing_pairs * 223 < total * (total - 1);
}

// Estimated counts that miss no symbol of the plane, or nothing if it is not worth coding.
std::optional<Histogram> survey(const uint8_t* symbols, size_t n, bool thorough) {
  if (!thorough && n >= kLeastSampled) {
    Histogram counts = count_runs(symbols, n, kSampleStride);
    if (is_noise(counts)) return std::nullopt;
    if (distinct(counts) <= kMostSampledSymbols) {
      for (uint32_t& count : counts)
        count = static_cast<uint32_t>(count * kSampleStride / kSampleRun);
      plane_kernels().count_unseen(symbols, n, counts);
      return counts;
    }
  }
  const Histogram counts = count_runs(symbols, n, kSampleRun);
  if (!thorough && is_noise(counts)) return std::nullopt;
  return counts;
}

// `ranks` is used up. Everything from `spare` on is free.
uint8_t* encode_node(const PrefixCode& code, Node node, uint8_t* ranks, size_t n, uint8_t* spare,
                     uint8_t* out) {
  if (n == 0) return out;
  const PlaneKernels& kernels = plane_kernels();
  if (code.is_flat(node)) {
    kernels.pack(ranks, n, static_cast<uint8_t>(node.first), code.flat_bits(node), out);
    return out + code.flat_bits(node) * bitmap_bytes(n);
  }
  const auto [left, right] = code.children(node);
  const bool left_is_leaf = left.end - left.first == 1;
  const size_t n_right =
      kernels.partition(ranks, n, static_cast<uint8_t>(right.first), !left_is_leaf, spare, out);
  uint8_t* next_spare = spare + n_right + kPlaneSlack;
  out = encode_node(code, left, ranks, n - n_right, next_spare, out + bitmap_bytes(n));
  return encode_node(code, right, spare, n_right, next_spare, out);
}

// The children are decoded side by side into `scratch`, with `out` as their scratch. The left one
// goes first, so a kernel's overrun only ever lands on bytes that are yet to be written.
void decode_node(const PrefixCode& code, Node node, Reader& input, size_t n, uint8_t* out,
                 uint8_t* scratch) {
  if (n == 0) return;
  const PlaneKernels& kernels = plane_kernels();
  if (code.is_flat(node)) {
    const int bits = code.flat_bits(node);
    return kernels.unpack(input.take(bits * bitmap_bytes(n)).data(), n, bits, code.symbols(node),
                          out);
  }
  const auto [left, right] = code.children(node);
  const bool left_is_leaf = left.end - left.first == 1;
  const uint8_t* bitmap = input.take(bitmap_bytes(n)).data();
  const size_t n_left = n - kernels.count_ones(bitmap, n);
  if (!left_is_leaf) decode_node(code, left, input, n_left, scratch, out);
  decode_node(code, right, input, n - n_left, scratch + n_left, out + n_left);
  kernels.merge(bitmap, n, left_is_leaf ? nullptr : scratch, *code.symbols(left), scratch + n_left,
                out);
}

}  // namespace

uint8_t* encode_plane(const uint8_t* symbols, size_t n, bool thorough, uint8_t* scratch,
                      uint8_t* out) {
  if (const std::optional<Histogram> counts = survey(symbols, n, thorough)) {
    if (distinct(*counts) == 1) {
      out[0] = kConstant;
      out[1] = symbols[0];
      return out + 2;
    }
    const size_t worthwhile = thorough ? n : n - n / 32;
    const PrefixCode code = PrefixCode::fit(*counts);
    if (code.coded_bits(*counts) / 8 < worthwhile) {
      out[0] = kTree;
      plane_kernels().translate(symbols, n, code.ranks(), scratch);
      uint8_t* end =
          encode_node(code, code.root(), scratch, n, scratch + kPlaneBytes, code.write(out + 1));
      if (end <= out + worthwhile) return end;
    }
  }
  out[0] = kStored;
  return std::copy_n(symbols, n, out + 1);
}

const uint8_t* decode_plane(Reader& input, size_t n, uint8_t* buffer, uint8_t* scratch) {
  switch (input.read<uint8_t>()) {
    case kStored:
      return input.take(n).data();
    case kConstant:
      std::fill_n(buffer, n, input.read<uint8_t>());
      return buffer;
    case kTree: {
      const PrefixCode code = PrefixCode::read(input);
      decode_node(code, code.root(), input, n, buffer, scratch);
      return buffer;
    }
    default:
      throw DecodeError("a plane has an unknown mode");
  }
}

}  // namespace hptio
