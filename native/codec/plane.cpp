// Planes: first the encoder, which chooses a mode for each, and then the decoder.
#include "codec/plane.h"

#include <algorithm>
#include <numeric>
#include <optional>

namespace hptio {
namespace {

using Node = HuffmanCode::Node;

// A plane's first byte.
enum Mode : uint8_t { kStored = 0, kConstant = 1, kTree = 2, kSifted = 3, kSparse = 4, kCut = 5 };

// In a sparse plane, this byte announces a gap of two bytes.
constexpr size_t kLongGap = 255;

// The odd multiple of 64 keeps buffers that lie side by side out of each other's cache sets.
constexpr size_t kPlaneBytes = kBlockValues + 13 * 64;

// A thread's buffers for the planes of one block.
struct Workspace {
  alignas(64) uint8_t planes[kMaxWidth][kPlaneBytes];
  alignas(64) uint8_t cut[kPlaneBytes];  // What is left of the symbols of a cut plane.
  // The encoder needs room for a run of symbols on each level of the tree.
  alignas(64) uint8_t scratch[(HuffmanCode::kMaxLength + 3) * kPlaneBytes];
};

// Repeats a byte eight times.
constexpr uint64_t each_byte(int byte) { return static_cast<uint8_t>(byte) * 0x0101010101010101u; }

// Rotates each of eight bytes to the left, by 0 to 8 bits.
constexpr uint64_t rotate_bytes(uint64_t bytes, int by) {
  const uint64_t stay = each_byte(255 << by);
  return (bytes << by & stay) | (bytes >> (8 - by) & ~stay);
}

inline Workspace& workspace() { return thread_buffers<Workspace>(); }

// The stride is prime, so that the sample does not fall into step with the rows of a matrix.
constexpr size_t kSampleRun = 8, kSampleStride = 127, kMinSampled = 4096;
// With more symbols than this, a sample says too little about each.
constexpr size_t kMaxSampledSymbols = 40;
// With fewer symbols than this, a Huffman tree is shallow enough, and a cut gains nothing.
constexpr size_t kMinCutSymbols = 24;

// Counts runs of kSampleRun symbols, one every `stride`. With four tables, repeated symbols need
// not wait for each other's increments. Counts of 32 bits are twice as fast as those of 16.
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

size_t count_distinct(const Histogram& counts) {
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

// Does the same on 512 symbols, which settles most planes of mantissas at a fraction of the cost.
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

struct Counts {
  Histogram counts;
  bool sampled;  // Then a symbol with no count may still occur.
};

// Counts a plane's symbols, or a sample of them. Returns nothing if they are noise.
std::optional<Counts> count_if_worth_coding(const uint8_t* symbols, size_t n, bool thorough) {
  const bool sampled = !thorough && n >= kMinSampled;
  Counts found{count_runs(symbols, n, sampled ? kSampleStride : kSampleRun), sampled};
  if (!thorough && is_noise(found.counts)) return std::nullopt;
  return found;
}

// Turns a sample into counts for the whole plane, in which no symbol is missing.
void complete_sample(const uint8_t* symbols, size_t n, Histogram& counts) {
  if (count_distinct(counts) > kMaxSampledSymbols) {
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

Histogram counts_after_cut(Cut cut, const Histogram& counts) {
  Histogram rest{};
  for (int symbol = 0; symbol < 256; ++symbol)
    rest[std::rotl(static_cast<uint8_t>(symbol), cut.rotation) >> cut.bits] += counts[symbol];
  return rest;
}

// Finds the widest cut that a sample allows, or one of no bits. A cut of under three gains no time.
Cut widest_cut(const Histogram& sample) {
  const size_t total = std::reduce(sample.begin(), sample.end());
  // A code of many symbols fits its sample better than it will fit the plane.
  const size_t max_bits =
      HuffmanCode::fit(sample).coded_bits(sample) + count_distinct(sample) * 3 / 4 + total / 12;
  for (uint8_t bits = kMaxDigitBits; bits >= 3; --bits) {
    for (uint8_t rotation = 0; rotation < 8; ++rotation) {
      if (!cuts_off_noise(sample, {rotation, bits})) continue;
      // Among few symbols, one that the sample has missed lengthens a common code.
      Histogram rest = counts_after_cut({rotation, bits}, sample);
      rest.back() = 1;
      if (bits * total + HuffmanCode::fit(rest).coded_bits(rest) <= max_bits)
        return {rotation, bits};
    }
  }
  return {};
}

// Returns the symbol that makes up over 15/16 of a plane, if there is one.
std::optional<uint8_t> dominant_symbol(const Histogram& counts) {
  uint32_t most = 0, total = 0;
  for (const uint32_t count : counts) {
    most = std::max(most, count);
    total += count;
  }
  if (most * 16 <= total * 15) return std::nullopt;
  return static_cast<uint8_t>(std::ranges::find(counts, most) - counts.begin());
}

// Returns the three most common symbols, if they and the rest make four parts so even that two bits
// to tell them apart waste little. That nearly always holds for the exponents of bell-shaped
// values.
std::optional<CommonSymbols> symbols_to_sift(const Histogram& counts) {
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

// Writes the bitmaps of a subtree. Overwrites `ranks`, and the memory from `unused` on.
//
// This and each `encode_` function below returns the end of what it wrote.
uint8_t* encode_node(const HuffmanCode& code, Node node, uint8_t* ranks, size_t n, uint8_t* unused,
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
      kernels.partition(ranks, n, static_cast<uint8_t>(right.first), !left_is_leaf, unused, out);
  uint8_t* next_unused = unused + n_right + kPlaneSlack;
  out = encode_node(code, left, ranks, n - n_right, next_unused, out + bitmap_bytes(n));
  return encode_node(code, right, unused, n_right, next_unused, out);
}

uint8_t* encode_stored(const uint8_t* symbols, size_t n, uint8_t* out) {
  out[0] = kStored;
  return std::copy_n(symbols, n, out + 1);
}

// Writes a constant plane or a tree. If that would exceed `max_bytes`, stores the plane as it is.
uint8_t* encode_unsifted(const uint8_t* symbols, size_t n, std::optional<Counts> found,
                         size_t max_bytes, uint8_t* scratch, uint8_t* out) {
  if (found && n > 0) {
    Histogram& counts = found->counts;
    if (found->sampled) complete_sample(symbols, n, counts);
    if (count_distinct(counts) == 1) {
      out[0] = kConstant;
      out[1] = symbols[0];
      return out + 2;
    }
    const HuffmanCode code = HuffmanCode::fit(counts);
    if (code.coded_bits(counts) / 8 < max_bytes) {
      out[0] = kTree;
      plane_kernels().translate(symbols, n, code.ranks(), scratch);
      uint8_t* end =
          encode_node(code, code.root(), scratch, n, scratch + kPlaneBytes, code.write(out + 1));
      if (end <= out + max_bytes) return end;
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
  return encode_unsifted(scratch, n_rare, count_if_worth_coding(scratch, n_rare, false), n_rare,
                         scratch + kPlaneBytes, digits + digit_bytes(n));
}

// Lists the symbols other than `usual`, each after the gap before it. Returns null if they are so
// many that a tree, which takes at least a bit for every symbol, might do better.
uint8_t* encode_sparse_plane(const uint8_t* symbols, size_t n, uint8_t usual, uint8_t* out) {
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

// Chooses any mode but kCut, and writes the plane. `symbols` lies in a buffer of kPlaneBytes.
uint8_t* encode_uncut(uint8_t* symbols, size_t n, const std::optional<Counts>& found, bool thorough,
                      uint8_t* scratch, uint8_t* out) {
  const std::optional<uint8_t> usual = found ? dominant_symbol(found->counts) : std::nullopt;
  if (usual) {
    if (uint8_t* end = encode_sparse_plane(symbols, n, *usual, out)) return end;
  }
  if (found && !thorough && n >= kMinSampled) {
    if (const std::optional<CommonSymbols> common = symbols_to_sift(found->counts)) {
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
  const Counts found{counts_after_cut(cut, sample), true};
  return encode_uncut(rest, n, found, false, scratch, bitmaps + cut.bits * bitmap_bytes(n));
}

// Chooses a mode, and writes the plane. It prefers a cut to a tree over many symbols, which is deep
// and slow. `cut` carries the result of the search for one from block to block.
uint8_t* encode_plane(uint8_t* symbols, size_t n, Effort effort, std::optional<Cut>& cut,
                      uint8_t* scratch, uint8_t* out) {
  const bool thorough = effort == Effort::kThorough;
  const std::optional<Counts> found = count_if_worth_coding(symbols, n, thorough);
  if (effort == Effort::kFastWithCuts && found && found->sampled &&
      count_distinct(found->counts) >= kMinCutSymbols) {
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

void PlaneEncoder::encode(Bytes values, ByteWriter& out) {
  Workspace& work = workspace();
  const size_t n = values.size() / layout_.width;
  uint8_t* buffers[kMaxWidth];
  std::copy_n(work.planes, kMaxWidth, buffers);
  // Planes that were noise in the last block are split straight to where they would be stored.
  uint8_t* const start = out.reserve(stored_planes_ * (n + 1) + kPlaneSlack);
  for (size_t k = 0; k < stored_planes_; ++k) buffers[k] = start + k * (n + 1) + 1;
  plane_kernels().split(values.data(), n, layout_, buffers);
  size_t done = 0;
  for (; done < stored_planes_ && is_clearly_noise(buffers[done], n); ++done)
    buffers[done][-1] = kStored;
  for (size_t k = done; k < stored_planes_; ++k) std::copy_n(buffers[k], n, work.planes[k]);
  out.end_at(start + done * (n + 1));

  stored_planes_ = done;
  for (size_t k = done; k < planes_; ++k) {
    uint8_t* const plane = out.reserve(plane_attempt_bytes(n));
    const bool may_be_noise = effort_ != Effort::kThorough && stored_planes_ == k;
    if (may_be_noise && k + 1 < layout_.width && is_clearly_noise(work.planes[k], n)) {
      out.end_at(encode_stored(work.planes[k], n, plane));
    } else {
      out.end_at(encode_plane(work.planes[k], n, effort_, cuts_[k], work.scratch, plane));
    }
    if (may_be_noise && *plane == kStored) ++stored_planes_;
    has_cut_ |= *plane == kCut;
  }
}

Histogram count_bytes(Bytes bytes) { return count_runs(bytes.data(), bytes.size(), kSampleRun); }

void write_planes(Bytes symbols, ByteWriter& out) {
  for (size_t at = 0; at < symbols.size(); at += kBlockValues) {
    const Bytes plane = symbols.subspan(at, std::min(kBlockValues, symbols.size() - at));
    PlaneEncoder({1, false}, 1, Effort::kThorough).encode(plane, out);
  }
}

namespace {

// Takes `count` bitmaps of `n` bits, which lie one after another.
const uint8_t* take_bitmaps(ByteReader& input, size_t count, size_t n) {
  const size_t size = bitmap_bytes(n);
  const Bytes bitmaps = input.take(count * size);
  for (size_t k = 0; k < count; ++k) expect_zero_padding(bitmaps.subspan(k * size, size), n);
  return bitmaps.data();
}

// Decodes the `n` symbols of a subtree. Its children are decoded side by side into `scratch`, with
// `out` as their scratch. The left one goes first, so a kernel only ever overruns onto bytes that
// are yet to be written.
void decode_node(const HuffmanCode& code, Node node, ByteReader& input, size_t n, uint8_t* out,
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

void decode_sparse_plane(ByteReader& input, size_t n, uint8_t* out) {
  std::fill_n(out, n, input.read<uint8_t>());
  for (size_t count = input.read<uint16_t>(), i = 0; count > 0; --count, ++i) {
    const size_t gap = input.read<uint8_t>();
    i += gap == kLongGap ? input.read<uint16_t>() : gap;
    if (i >= n) throw DecodeError("a sparse plane lists a symbol past its end");
    out[i] = input.read<uint8_t>();
  }
}

// Decodes a plane that holds no other plane. Returns `buffer`, or a part of the input.
const uint8_t* decode_unsifted(uint8_t mode, ByteReader& input, size_t n, uint8_t* buffer,
                               uint8_t* scratch) {
  if (mode == kStored) return input.take(n).data();
  if (mode == kConstant) {
    std::fill_n(buffer, n, input.read<uint8_t>());
  } else if (mode == kSparse) {
    decode_sparse_plane(input, n, buffer);
  } else if (mode == kTree) {
    const HuffmanCode code = HuffmanCode::read(input);
    decode_node(code, code.root(), input, n, buffer, scratch);
  } else {
    throw DecodeError("a plane has the unexpected mode " + std::to_string(mode));
  }
  return buffer;
}

// A sifted plane that only lacks `unsift`. Its rare symbols are in the caller's scratch buffer.
struct Sifted {
  CommonSymbols common;
  size_t n_rare;
  const uint8_t* digits;

  void expect_used(size_t used) const {
    if (used != n_rare)
      throw DecodeError("a sifted plane does not use exactly the rare symbols that it holds");
  }
};

Sifted read_sifted(ByteReader& input, size_t n, uint8_t* buffer, uint8_t* scratch) {
  const Sifted plane{input.read<CommonSymbols>(), input.read<uint16_t>(),
                     input.take(digit_bytes(n)).data()};
  expect_range("rare symbols", plane.n_rare, 0, n);
  for (size_t i = n; i % kDigitGroup != 0; ++i) {
    if (digit_at(plane.digits, i) != 0) throw DecodeError("a padding digit is set");
  }
  const uint8_t* rare =
      decode_unsifted(input.read<uint8_t>(), input, plane.n_rare, scratch, buffer);
  // Damaged digits could ask for any number of rare symbols, so those must lie in a full-size
  // buffer.
  if (rare != scratch) std::copy_n(rare, plane.n_rare, scratch);
  return plane;
}

const uint8_t* decode_uncut(uint8_t mode, ByteReader& input, size_t n, uint8_t* buffer) {
  uint8_t* const scratch = workspace().scratch;
  if (mode != kSifted) return decode_unsifted(mode, input, n, buffer, scratch);
  const Sifted plane = read_sifted(input, n, buffer, scratch);
  plane.expect_used(plane_kernels().unsift(plane.digits, ceil_div(n, kDigitGroup), plane.common,
                                           scratch, buffer));
  return buffer;
}

}  // namespace

const uint8_t* decode_plane(ByteReader& input, size_t n, size_t k) {
  Workspace& work = workspace();
  uint8_t* const symbols = work.planes[k];
  const uint8_t mode = input.read<uint8_t>();
  if (mode != kCut) return decode_uncut(mode, input, n, symbols);
  const auto cut = input.read<Cut>();
  expect_range("bits of rotation", cut.rotation, 0, 7);
  expect_range("bits cut off", cut.bits, 1, kMaxDigitBits);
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

void decode_block(ByteReader& input, ValueLayout layout, MutableBytes values) {
  const PlaneKernels& kernels = plane_kernels();
  const size_t n = values.size() / layout.width, last = layout.width - 1;
  const uint8_t* planes[kMaxWidth];
  for (size_t k = 0; k < last; ++k) planes[k] = decode_plane(input, n, k);
  const bool can_join_early =
      kernels.unsift_floats && layout.move_sign && layout.width <= 4 && n % kDigitGroup == 0;
  if (ByteReader ahead = input; can_join_early && ahead.read<uint8_t>() == kSifted) {
    input = ahead;
    Workspace& work = workspace();
    const Sifted plane = read_sifted(input, n, work.planes[last], work.scratch);
    planes[last] = work.scratch;
    return plane.expect_used(kernels.unsift_floats(plane.digits, n / kDigitGroup, plane.common,
                                                   planes, layout.width, values.data()));
  }
  planes[last] = decode_plane(input, n, last);
  kernels.join(planes, n, layout, values.data());
}

std::vector<uint8_t> read_plane(ByteReader& input, size_t n) {
  expect_range("symbols in a plane", n, 0, kBlockValues);
  const uint8_t* symbols = decode_plane(input, n, 0);
  return {symbols, symbols + n};
}

}  // namespace hptio
