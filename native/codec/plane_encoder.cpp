#include <algorithm>
#include <numeric>
#include <optional>

#include "codec/plane_shared.h"

namespace hptio {
namespace {

using Node = PrefixCode::Node;

// The stride is prime, so that the sample does not fall into step with the rows of a matrix.
constexpr size_t kSampleRun = 8, kSampleStride = 127, kLeastSampled = 4096;
// With more symbols than this, a sample says too little about each.
constexpr size_t kMostSampledSymbols = 40;
// With fewer, a tree is shallow enough.
constexpr size_t kLeastCutSymbols = 24;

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
  if (n < 2 * kTaken) return false;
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
  const bool sampled = !thorough && n >= kLeastSampled;
  Survey found{count_runs(symbols, n, sampled ? kSampleStride : kSampleRun), sampled};
  if (!thorough && is_noise(found.counts)) return std::nullopt;
  return found;
}

// Turns a sample into counts for the whole plane, in which no symbol is missing.
void complete(const uint8_t* symbols, size_t n, Histogram& counts) {
  if (distinct(counts) > kMostSampledSymbols) {
    counts = count_runs(symbols, n, kSampleRun);
    return;
  }
  for (uint32_t& count : counts) count = static_cast<uint32_t>(count * kSampleStride / kSampleRun);
  plane_kernels().count_unseen(symbols, n, counts);
}

// Whether symbols that differ only in the bits that are cut off are about equally common, so that
// storing those bits wastes under 0.1 bits a symbol. The waste is about chi-squared over 2 ln 2.
bool cuts_off_noise(const Histogram& counts, Cut cut) {
  int64_t chi_squared = 0, total = 0;
  const int size = 1 << cut.bits;
  for (int first = 0; first < 256; first += size) {
    uint32_t sum = 0, squares = 0;
    for (int symbol = first; symbol < first + size; ++symbol) {
      const uint32_t count = counts[std::rotr(static_cast<uint8_t>(symbol), cut.rotation)];
      sum += count;
      squares += count * count;
    }
    if (sum) chi_squared += int64_t{(squares << cut.bits) / sum} - sum - (size - 1);
    total += sum;
  }
  return 7 * chi_squared < total;
}

Histogram counts_after(Cut cut, const Histogram& counts) {
  Histogram rest{};
  for (int symbol = 0; symbol < 256; ++symbol)
    rest[std::rotl(static_cast<uint8_t>(symbol), cut.rotation) >> cut.bits] += counts[symbol];
  return rest;
}

// The widest cut that a sample allows, or one of no bits. One of under three gains no time.
Cut widest_cut(const Histogram& sample) {
  const size_t total = std::reduce(sample.begin(), sample.end());
  // A code of many symbols fits its sample better than it will fit the plane.
  const size_t most_bits =
      PrefixCode::fit(sample).coded_bits(sample) + distinct(sample) * 3 / 4 + total / 12;
  for (uint8_t bits = kMaxDigitBits; bits >= 3; --bits) {
    for (uint8_t rotation = 0; rotation < 8; ++rotation) {
      if (!cuts_off_noise(sample, {rotation, bits})) continue;
      // Among few symbols, one that the sample has missed lengthens a common code.
      Histogram rest = counts_after({rotation, bits}, sample);
      rest.back() = 1;
      if (bits * total + PrefixCode::fit(rest).coded_bits(rest) <= most_bits)
        return {rotation, bits};
    }
  }
  return {};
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
std::optional<CommonSymbols> even_quarters(const Histogram& counts) {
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
  return CommonSymbols{static_cast<uint8_t>(top[0]), static_cast<uint8_t>(top[1]),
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

uint8_t* encode_stored(const uint8_t* symbols, size_t n, uint8_t* out) {
  out[0] = kStored;
  return std::copy_n(symbols, n, out + 1);
}

// Stores the plane as it is unless a code takes at most `worthwhile` bytes.
uint8_t* encode_unsifted(const uint8_t* symbols, size_t n, std::optional<Survey> found,
                         size_t worthwhile, uint8_t* scratch, uint8_t* out) {
  if (found && n > 0) {
    Histogram& counts = found->counts;
    if (found->sampled) complete(symbols, n, counts);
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
  return encode_stored(symbols, n, out);
}

uint8_t* encode_sifted(uint8_t* symbols, size_t n, CommonSymbols common, uint8_t* scratch,
                       uint8_t* out) {
  const size_t groups = ceil_div(n, kDigitGroup);
  std::fill(symbols + n, symbols + groups * kDigitGroup, common[0]);
  uint8_t* digits = out + 1 + sizeof common + sizeof(uint16_t);
  const size_t n_rare = plane_kernels().sift(symbols, groups, common, digits, scratch);
  out[0] = kSifted;
  store(out + 1, common);
  store(out + 1 + sizeof common, static_cast<uint16_t>(n_rare));
  return encode_unsifted(scratch, n_rare, survey(scratch, n_rare, false), n_rare,
                         scratch + kPlaneBytes, digits + digit_bytes(n));
}

// Lists the symbols other than `usual`, each after the gap before it. Nothing if they are so many
// that a tree, which takes at least a bit for every symbol, might do better.
uint8_t* encode_sparse(const uint8_t* symbols, size_t n, uint8_t usual, uint8_t* out) {
  const uint64_t eight_usual = each_byte(usual);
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
uint8_t* encode_uncut(uint8_t* symbols, size_t n, const std::optional<Survey>& found, bool thorough,
                      uint8_t* scratch, uint8_t* out) {
  if (const std::optional<uint8_t> usual = found ? nearly_all(found->counts) : std::nullopt) {
    if (uint8_t* end = encode_sparse(symbols, n, *usual, out)) return end;
  }
  if (found && !thorough && n >= kLeastSampled) {
    if (const std::optional<CommonSymbols> common = even_quarters(found->counts)) {
      uint8_t* end = encode_sifted(symbols, n, *common, scratch, out);
      if (end <= out + n) return end;
    }
  }
  return encode_unsifted(symbols, n, found, thorough ? n : n - n / 32, scratch, out);
}

uint8_t* encode_cut(const uint8_t* symbols, size_t n, const Histogram& sample, Cut cut,
                    uint8_t* scratch, uint8_t* out) {
  uint8_t* const rest = workspace().cut;
  out[0] = kCut;
  store(out + 1, cut);
  uint8_t* const bitmaps = out + 1 + sizeof cut;
  for (size_t i = 0; i < n; i += 8) {
    const uint64_t rotated = rotate_bytes(load<uint64_t>(symbols + i), cut.rotation);
    store(scratch + i, rotated);
    store(rest + i, rotated >> cut.bits & each_byte(255 >> cut.bits));
  }
  plane_kernels().pack(scratch, n, 0, cut.bits, bitmaps);
  const Survey found{counts_after(cut, sample), true};
  return encode_uncut(rest, n, found, false, scratch, bitmaps + cut.bits * bitmap_bytes(n));
}

// A tree over many symbols is deep, and so slow both ways. `cut` is that of the last block, if one
// was looked for.
uint8_t* encode_plane(uint8_t* symbols, size_t n, Effort effort, std::optional<Cut>& cut,
                      uint8_t* scratch, uint8_t* out) {
  const bool thorough = effort == Effort::kThorough;
  const std::optional<Survey> found = survey(symbols, n, thorough);
  if (effort == Effort::kFastWithCuts && found && found->sampled &&
      distinct(found->counts) >= kLeastCutSymbols) {
    if (!cut || (cut->bits && !cuts_off_noise(found->counts, *cut)))
      cut = widest_cut(found->counts);
    if (cut->bits) {
      uint8_t* end = encode_cut(symbols, n, found->counts, *cut, scratch, out);
      return end <= out + n - n / 32 ? end : encode_stored(symbols, n, out);
    }
  }
  return encode_uncut(symbols, n, found, thorough, scratch, out);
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
    const bool may_be_noise = effort_ != Effort::kThorough && noisy_ == k;
    if (may_be_noise && k + 1 < layout_.width && is_clearly_noise(work.planes[k], n)) {
      out.end_at(encode_stored(work.planes[k], n, plane));
    } else {
      out.end_at(encode_plane(work.planes[k], n, effort_, cuts_[k], work.scratch, plane));
    }
    if (may_be_noise && *plane == kStored) ++noisy_;
    has_cut_ |= *plane == kCut;
  }
}

Histogram count_bytes(Bytes bytes) { return count_runs(bytes.data(), bytes.size(), kSampleRun); }

void write_plane(Bytes symbols, Output& out) {
  PlaneEncoder({1, false}, 1, Effort::kThorough).encode(symbols, out);
}

}  // namespace hptio
