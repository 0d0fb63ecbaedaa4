#include <algorithm>
#include <optional>

#include "codec/plane_shared.h"

namespace hptio {
namespace {

using Node = PrefixCode::Node;

// The stride is prime, so that the sample does not fall into step with the rows of a matrix.
constexpr size_t kSampleRun = 8, kSampleStride = 127, kLeastSampled = 4096;
// With more symbols than this, a sample says too little about each.
constexpr size_t kMostSampledSymbols = 40;

// Counts runs of kSampleRun symbols, one every `stride`. Four tables spare repeated symbols from
// waiting for each other's increments, and counts of 32 bits are twice as fast as those of 16.
Histogram count_runs(const uint8_t* symbols, size_t n, size_t stride) {
  Histogram partial[4] = {};
  size_t i = 0;
  for (; i + kSampleRun <= n; i += stride) {
    const auto run = load<uint64_t>(symbols + i);
    for (size_t k = 0; k < kSampleRun; ++k) ++partial[k % 4][run >> 8 * k & 255];
  }
  for (; i < n; ++i) ++partial[0][symbols[i]];
  for (size_t s = 0; s < 256; ++s) partial[0][s] += partial[1][s] + partial[2][s] + partial[3][s];
  return partial[0];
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

// A glance at a few symbols, which settles most planes of mantissas at a fraction of the cost.
bool is_clearly_noise(const uint8_t* symbols, size_t n) {
  constexpr size_t kRuns = 64, kTaken = kRuns * kSampleRun;
  if (n < kLeastSampled) return false;
  uint16_t counts[256] = {};
  size_t agreeing_pairs = 0;
  for (size_t run = 0, stride = (n / kRuns - 2) | 1; run < kRuns; ++run) {
    for (size_t k = 0; k < kSampleRun; ++k) agreeing_pairs += counts[symbols[run * stride + k]]++;
  }
  return agreeing_pairs * 237 < kTaken * (kTaken - 1) / 2;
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

std::optional<uint8_t> nearly_all(const Histogram& counts) {
  uint32_t most = 0, total = 0;
  for (const uint32_t count : counts) {
    most = std::max(most, count);
    total += count;
  }
  if (most * 16 <= total * 15) return std::nullopt;
  return static_cast<uint8_t>(std::ranges::find(counts, most) - counts.begin());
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

// Lists the symbols other than `usual`, each after the gap before it. Nothing if they are so many
// that a tree, which takes at least a bit for every symbol, might do better.
uint8_t* encode_sparse(const uint8_t* symbols, size_t n, uint8_t usual, uint8_t* out) {
  const uint64_t eight_usual = usual * 0x0101010101010101u;
  uint8_t* end = out + 2 + sizeof(uint16_t);
  uint16_t count = 0;
  for (size_t i = 0, next = 0; i < n; ++i) {
    while (i + 8 < n && load<uint64_t>(symbols + i) == eight_usual) i += 8;
    if (symbols[i] == usual) continue;
    if (end > out + n / 8) return nullptr;
    *end++ = static_cast<uint8_t>(std::min(i - next, kLongGap));
    if (i - next >= kLongGap) {
      store(end, static_cast<uint16_t>(i - next));
      end += sizeof(uint16_t);
    }
    *end++ = symbols[i];
    next = i + 1;
    ++count;
  }
  out[0] = count ? kSparse : kConstant;
  out[1] = usual;
  store(out + 2, count);
  return count ? end : out + 2;
}

// `symbols` lies in a buffer of kPlaneBytes. Returns the end of what it wrote.
uint8_t* encode_plane(uint8_t* symbols, size_t n, bool thorough, uint8_t* scratch, uint8_t* out) {
  const std::optional<Survey> found = survey(symbols, n, thorough);
  if (const std::optional<uint8_t> usual = found ? nearly_all(found->counts) : std::nullopt) {
    if (uint8_t* end = encode_sparse(symbols, n, *usual, out)) return end;
  }
  if (found && !thorough && n >= kLeastSampled) {
    if (const std::optional<Commonest> commonest = even_quarters(found->counts)) {
      uint8_t* end = encode_sifted(symbols, n, *commonest, scratch, out);
      if (end <= out + n) return end;
    }
  }
  return encode_unsifted(symbols, n, found, thorough ? n : n - n / 32, scratch, out);
}

}  // namespace

void PlaneEncoder::encode(Bytes values, Output& out) {
  Workspace& work = workspace();
  const size_t n = values.size() / layout_.width;
  uint8_t* buffers[kMaxWidth];
  std::copy_n(work.planes, kMaxWidth, buffers);
  // Planes that were noise in the last block are split straight to where they would be stored.
  uint8_t* const start = out.room(noisy_ * (n + 1) + kPlaneSlack);
  for (size_t k = 0; k < noisy_; ++k) buffers[k] = start + k * (n + 1) + 1;
  plane_kernels().split(values.data(), n, layout_, buffers);
  size_t done = 0;
  for (; done < noisy_ && is_clearly_noise(buffers[done], n); ++done) buffers[done][-1] = kStored;
  for (size_t k = done; k < noisy_; ++k) std::copy_n(buffers[k], n, work.planes[k]);
  out.end_at(start + done * (n + 1));

  noisy_ = done;
  for (size_t k = done; k < planes_; ++k) {
    uint8_t* const plane = out.room(plane_attempt_bytes(n));
    out.end_at(encode_plane(work.planes[k], n, thorough_, work.scratch, plane));
    if (!thorough_ && noisy_ == k && *plane == kStored) ++noisy_;
  }
}

Histogram count_bytes(Bytes bytes) { return count_runs(bytes.data(), bytes.size(), kSampleRun); }

void write_plane(Bytes symbols, Output& out) {
  PlaneEncoder({1, false}, 1, true).encode(symbols, out);
}

}  // namespace hptio
