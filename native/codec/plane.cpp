#include "codec/plane.h"

#include <algorithm>
#include <optional>

namespace hptio {
namespace {

enum Mode : uint8_t { kStored = 0, kConstant = 1, kTree = 2, kSifted = 3 };
using Node = PrefixCode::Node;

// The stride is prime, so that the sample does not fall into step with the rows of a matrix.
constexpr size_t kSampleRun = 8, kSampleStride = 127, kLeastSampled = 4096;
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

struct Survey {
  Histogram counts;
  bool sampled;  // Then a symbol with no count may still occur.
};

// Nothing if the plane is not worth coding.
std::optional<Survey> survey(const uint8_t* symbols, size_t n, bool thorough) {
  if (!thorough && n >= kLeastSampled) {
    Histogram counts = count_runs(symbols, n, kSampleStride);
    if (is_noise(counts)) return std::nullopt;
    if (distinct(counts) <= kMostSampledSymbols) {
      for (uint32_t& count : counts)
        count = static_cast<uint32_t>(count * kSampleStride / kSampleRun);
      return Survey{counts, true};
    }
  }
  const Histogram counts = count_runs(symbols, n, kSampleRun);
  if (!thorough && is_noise(counts)) return std::nullopt;
  return Survey{counts, false};
}

// The three commonest symbols, if they and the rest make four parts so even that two bits to tell
// them apart waste little. Exponents of bell-shaped values nearly always do.
std::optional<Commonest> even_quarters(const Histogram& counts) {
  uint32_t top[3] = {};
  int64_t total = 0;
  for (uint32_t symbol = 0; symbol < 256; ++symbol) {
    if (counts[symbol] == 0) continue;
    total += counts[symbol];
    uint32_t entry = counts[symbol] << 8 | symbol;
    for (uint32_t& held : top) {
      if (entry > held) std::swap(entry, held);
    }
  }
  const int64_t parts[] = {top[0] >> 8, top[1] >> 8, top[2] >> 8,
                           total - (top[0] >> 8) - (top[1] >> 8) - (top[2] >> 8)};
  int64_t unevenness = 0;
  for (int64_t part : parts) unevenness += (4 * part - total) * (4 * part - total);
  if (unevenness * 3 > total * total) return std::nullopt;  // About 0.06 bits a symbol.
  return Commonest{static_cast<uint8_t>(top[0]), static_cast<uint8_t>(top[1]),
                   static_cast<uint8_t>(top[2])};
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

// Stores the plane as it is unless a code takes at most `worthwhile` bytes.
uint8_t* encode_unsifted(const uint8_t* symbols, size_t n, std::optional<Survey> found,
                         size_t worthwhile, uint8_t* scratch, uint8_t* out) {
  if (found && n > 0) {
    Histogram& counts = found->counts;
    if (found->sampled) plane_kernels().count_unseen(symbols, n, counts);
    if (distinct(counts) == 1) {
      out[0] = kConstant;
      out[1] = symbols[0];
      return out + 2;
    }
    const PrefixCode code = PrefixCode::fit(counts);
    if (code.coded_bits(counts) / 8 < worthwhile) {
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

uint8_t* encode_sifted(uint8_t* symbols, size_t n, Commonest commonest, uint8_t* scratch,
                       uint8_t* out) {
  const size_t groups = ceil_div(n, kDigitGroup);
  std::fill(symbols + n, symbols + groups * kDigitGroup, commonest[0]);
  uint8_t* digits = out + 1 + sizeof commonest + sizeof(uint16_t);
  const size_t n_others = plane_kernels().sift(symbols, groups, commonest, digits, scratch);
  out[0] = kSifted;
  store(out + 1, commonest);
  store(out + 1 + sizeof commonest, static_cast<uint16_t>(n_others));
  return encode_unsifted(scratch, n_others, survey(scratch, n_others, false), n_others,
                         scratch + kPlaneBytes, digits + digit_bytes(n));
}

const uint8_t* decode_unsifted(uint8_t mode, Reader& input, size_t n, uint8_t* buffer,
                               uint8_t* scratch) {
  if (mode == kStored) return input.take(n).data();
  if (mode == kConstant) {
    std::fill_n(buffer, n, input.read<uint8_t>());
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
  Commonest commonest;
  size_t n_others;
  const uint8_t* digits;

  void expect_used(size_t used) const {
    if (used != n_others)
      throw DecodeError("a plane's digits disagree with its number of rare symbols");
  }
};

Sifted read_sifted(Reader& input, size_t n, uint8_t* buffer, uint8_t* scratch) {
  const Sifted plane{input.read<Commonest>(), input.read<uint16_t>(),
                     input.take(digit_bytes(n)).data()};
  if (plane.n_others > n) throw DecodeError("a plane has more rare symbols than symbols");
  const uint8_t* others =
      decode_unsifted(input.read<uint8_t>(), input, plane.n_others, scratch, buffer);
  // Wrong digits could ask for any number of others, so those must lie in a full-size buffer.
  if (others != scratch) std::copy_n(others, plane.n_others, scratch);
  return plane;
}

}  // namespace

uint8_t* encode_plane(uint8_t* symbols, size_t n, bool thorough, uint8_t* scratch, uint8_t* out) {
  const std::optional<Survey> found = survey(symbols, n, thorough);
  if (found && !thorough && n >= kLeastSampled) {
    if (const std::optional<Commonest> commonest = even_quarters(found->counts)) {
      uint8_t* end = encode_sifted(symbols, n, *commonest, scratch, out);
      if (end <= out + n) return end;
    }
  }
  return encode_unsifted(symbols, n, found, thorough ? n : n - n / 32, scratch, out);
}

void decode_block(Reader& input, size_t n, ValueLayout layout, uint8_t (*buffers)[kPlaneBytes],
                  uint8_t* values) {
  const PlaneKernels& kernels = plane_kernels();
  const bool can_join_early =
      kernels.unsift_floats && layout.move_sign && layout.width <= 4 && n % kDigitGroup == 0;
  const size_t groups = ceil_div(n, kDigitGroup);
  uint8_t* scratch = buffers[layout.width];
  const uint8_t* planes[kMaxWidth];
  for (size_t k = 0; k < layout.width; ++k) {
    if (const uint8_t mode = input.read<uint8_t>(); mode != kSifted) {
      planes[k] = decode_unsifted(mode, input, n, buffers[k], scratch);
      continue;
    }
    const Sifted plane = read_sifted(input, n, buffers[k], scratch);
    if (can_join_early && k + 1 == layout.width) {
      planes[k] = scratch;
      return plane.expect_used(kernels.unsift_floats(plane.digits, groups, plane.commonest, planes,
                                                     layout.width, values));
    }
    plane.expect_used(kernels.unsift(plane.digits, groups, plane.commonest, scratch, buffers[k]));
    planes[k] = buffers[k];
  }
  kernels.join(planes, n, layout, values);
}

}  // namespace hptio
