// The `sparse` codec, for 16-bit floats of which few differ from a base.
//
// A step of training moves all weights about equally far. That changes only those whose exponent is
// low enough for the move to survive rounding. So each of these small values gets a token, in a
// table for its exponent. The other values cost nothing, except for the few changed ones, which are
// listed.
#include <algorithm>

#include "codec/buffers.h"
#include "codec/codecs.h"
#include "codec/rans.h"
#include "kernels/filter.h"

namespace hptio {
namespace {

// The tables of the small values are followed by one for gaps and one for listed changes.
constexpr int kListTables = 2;

// A strip is the values that are worked on at once.
constexpr size_t kStripValues = 16384;

// Which values are small, and the table of each.
struct SmallValues {
  int mantissa_bits;
  int exponents;  // They are those with an exponent below this.
  int tables;     // One for each of the highest exponents. The lower ones share the first.

  uint16_t limit() const { return static_cast<uint16_t>(exponents << mantissa_bits); }

  // Finds the tables of up to a strip of small values. Table t is given as `t << stride_bits`.
  void classify(const uint16_t* bases, size_t n, int stride_bits, uint16_t* tables_of) const {
    static uint8_t no_terms[kStripValues];  // Not const, to take no room in the library.
    token_kernels().classify({static_cast<uint16_t>(4 * (exponents - tables)), no_terms, n},
                             {mantissa_bits, tables - 1, stride_bits},
                             reinterpret_cast<const uint8_t*>(bases), tables_of);
  }
};

constexpr size_t kMaxValues = kMaxChunkBytes / 2, kMaxGap = 0xFFFF;
// A listed value takes two tokens. A change of 0 is listed to bridge a long gap, and its value may
// have a token as a small one too.
constexpr size_t kMaxBridges = kMaxValues / kMaxGap;
constexpr size_t kMaxTokens = 2 * (kMaxValues + kMaxBridges);
constexpr size_t kMaxStripTokens = 2 * (kStripValues + kMaxBridges);
constexpr size_t kExponents = 256, kSampleStep = 13;
// What the time to decode a token is worth, in bits.
constexpr double kTokenCost = 0.1;
// Fewer values would not pay for a table of their own.
constexpr size_t kMinTableValues = 150;

// A smaller delta has too little to gain.
constexpr size_t kMinDeltaBytes = 1024;

struct EncoderBuffers {
  alignas(64) uint16_t is_skipped[kStripValues];
  alignas(64) uint16_t words[kStripValues + kFilterSlack];
  alignas(64) uint16_t indices[kStripValues + kFilterSlack];
  alignas(64) uint16_t residuals[kMaxStripTokens];
  alignas(64) uint16_t symbols[kMaxTokens];
  alignas(64) uint8_t extra_bits[kMaxTokens * 9 / 8 + 16];
  alignas(64) uint8_t stored[kMaxTokens * 25 / 8 + (32 << 10)];
};

// Approximates log2, in arithmetic that gives the same on every machine.
double portable_log2(uint64_t count) {
  const int whole = std::bit_width(count | 1) - 1;
  const double rest = static_cast<double>(count) / static_cast<double>(uint64_t{1} << whole) - 1;
  return whole + rest * (1.4380676 + rest * (-0.6746667 + rest * (0.3179700 - rest * 0.0813709)));
}

// Returns how many bits it takes to say which `some` of `all` values are meant.
double bits_to_choose(size_t some, size_t all) {
  return all * portable_log2(all) - some * portable_log2(some) -
         (all - some) * portable_log2(all - some);
}

// Whether at most a quarter of the values differ from the base.
bool mostly_unchanged(Bytes values, Bytes base) {
  constexpr size_t kStep = 8192;
  const size_t most = values.size() / 2 / 4;
  uint32_t changed = 0;
  for (size_t first = 0; first < values.size() && changed <= most; first += kStep) {
    for (size_t at = first, end = std::min(first + kStep, values.size()); at < end; at += 2)
      changed += load<uint16_t>(&values[at]) != load<uint16_t>(&base[at]);
  }
  return changed <= most;
}

class SparseEncoder {
 public:
  SparseEncoder(Bytes values, Bytes base, int mantissa_bits)
      : values_(values), base_(base), small_{mantissa_bits, 0, 0} {}

  Bytes encode() {
    choose_small();
    if (small_.exponents > 0) tokenise_small();
    const size_t listed = tokenise_listed();
    const std::span symbols(buffers_.symbols, used_);
    const RansCode code = RansCode::fit(symbols, small_.tables + kListTables);

    ByteWriter out(buffers_.stored);
    out.write(static_cast<uint8_t>(small_.mantissa_bits));
    out.write(static_cast<uint8_t>(small_.exponents));
    out.write(static_cast<uint32_t>(listed));
    code.write(out);
    code.encode(symbols, out);
    out.write_sized({buffers_.extra_bits, extra_.end()});
    return {buffers_.stored, out.size()};
  }

 private:
  uint16_t old_value(size_t i) const { return load<uint16_t>(&base_[2 * i]); }
  uint16_t change(size_t i) const {
    return static_cast<uint16_t>(load<uint16_t>(&values_[2 * i]) - old_value(i));
  }
  size_t exponent(size_t i) const {
    return std::min<size_t>((old_value(i) & 0x7FFF) >> small_.mantissa_bits, kExponents - 1);
  }

  // Lists the changed values that are not small, in the strip from value `first` on.
  std::span<const uint16_t> changed_in(size_t first) {
    const size_t n = std::min(kStripValues, count_ - first);
    const uint8_t* __restrict const old = &base_[2 * first];
    const uint8_t* __restrict const now = &values_[2 * first];
    uint16_t* __restrict const is_skipped = buffers_.is_skipped;
    const auto limit = static_cast<int16_t>(small_.limit());
    for (size_t i = 0; i < n; ++i) {
      const auto word = load<uint16_t>(old + 2 * i);
      is_skipped[i] =
          (word == load<uint16_t>(now + 2 * i)) | (static_cast<int16_t>(word & 0x7FFF) < limit);
    }
    const auto* const words = reinterpret_cast<const uint8_t*>(is_skipped);
    return {buffers_.indices, filter_small(words, n, 1, buffers_.words, buffers_.indices)};
  }

  // Chooses the exponents that count as small, so that saying which values change costs least.
  void choose_small() {
    std::array<size_t, kExponents> changed{}, all{};
    size_t listed = 0;
    for (size_t first = 0; first < count_; first += kStripValues) {
      const std::span indices = changed_in(first);
      for (const uint16_t index : indices) ++changed[exponent(first + index)];
      listed += indices.size();
    }
    for (size_t i = 0; i < count_; i += kSampleStep) all[exponent(i)] += kSampleStep;
    const auto bits_to_list = [&] {
      return bits_to_choose(listed, count_) + 2 * kTokenCost * listed;
    };
    double fewest_bits = bits_to_list(), bits_of_small = 0;
    const int most = std::min<int>(kExponents - 1, 0x7FFF >> small_.mantissa_bits);
    for (int e = 0; e < most; ++e) {
      all[e] = std::max(all[e], changed[e]);
      bits_of_small += bits_to_choose(changed[e], all[e]) + kTokenCost * all[e];
      listed -= changed[e];
      if (bits_of_small + bits_to_list() >= fewest_bits) continue;
      fewest_bits = bits_of_small + bits_to_list();
      small_.exponents = e + 1;
    }
    // The lowest exponents share a table.
    size_t left = 0;
    for (int e = 0; e < small_.exponents; ++e) {
      left += all[e];
      small_.tables += left >= kMinTableValues || e + 1 == small_.exponents;
    }
    small_.tables = std::min<int>(small_.tables, RansCode::kMaxTables - kListTables);
  }

  void tokenise_small() {
    for (size_t first = 0; first < count_; first += kStripValues) {
      const size_t n = filter_small(&base_[2 * first], std::min(kStripValues, count_ - first),
                                    small_.limit(), buffers_.words, buffers_.indices);
      small_.classify(buffers_.words, n, std::countr_zero(kTokens), buffers_.symbols + used_);
      for (size_t i = 0; i < n; ++i) buffers_.residuals[i] = change(first + buffers_.indices[i]);
      tokenise(n);
    }
  }

  // Tokenises the other changes, and returns how many it has listed.
  size_t tokenise_listed() {
    const size_t before = used_;
    const auto gap_table = static_cast<uint16_t>(small_.tables * kTokens);
    for (size_t first = 0, next = 0; first < count_; first += kStripValues) {
      size_t n = 0;
      const auto list = [&](size_t gap, uint16_t difference) {
        buffers_.symbols[used_ + n] = gap_table;
        buffers_.residuals[n++] = static_cast<uint16_t>(gap);
        buffers_.symbols[used_ + n] = static_cast<uint16_t>(gap_table + kTokens);
        buffers_.residuals[n++] = difference;
        next += gap + 1;
      };
      for (const uint16_t index : changed_in(first)) {
        while (first + index - next > kMaxGap) list(kMaxGap, 0);
        list(first + index - next, change(first + index));
      }
      tokenise(n);
    }
    return (used_ - before) / 2;
  }

  // Tokenises the first `n` residuals, whose symbols already hold their tables.
  void tokenise(size_t n) {
    static constexpr BandChoice kBands{kRansBands, kRansBands.finest(16), 15};
    static uint8_t zeros[2 * kMaxStripTokens];  // Not const, to take no room in the library.
    token_kernels().tokenise(kBands, reinterpret_cast<const uint8_t*>(buffers_.residuals), zeros, n,
                             buffers_.symbols + used_, extra_);
    used_ += n;
  }

  Bytes values_, base_;
  size_t count_ = values_.size() / 2, used_ = 0;
  SmallValues small_;
  EncoderBuffers& buffers_ = thread_buffers<EncoderBuffers>();
  BitWriter extra_{buffers_.extra_bits};
};

}  // namespace

Bytes encode_sparse(Bytes values, Bytes base, int mantissa_bits) {
  if (values.size() != base.size() || values.size() % 2 != 0 || values.size() > kMaxChunkBytes ||
      mantissa_bits < 1 || mantissa_bits > kMaxMantissaBits)
    throw std::invalid_argument("the mantissa bits or the base do not fit the chunk");
  return SparseEncoder(values, base, mantissa_bits).encode();
}

std::optional<Bytes> sparse_if_better(Bytes values, const EncodeOptions& options,
                                      size_t delta_bytes) {
  if (options.width != 2 || options.mantissa_bits == 0 || delta_bytes < kMinDeltaBytes ||
      !mostly_unchanged(values, options.base))
    return std::nullopt;
  const Bytes sparse = encode_sparse(values, options.base, options.mantissa_bits);
  return sparse.size() <= delta_bytes * 7 / 8 ? std::optional(sparse) : std::nullopt;
}

namespace {

// How many tokens are decoded at once.
constexpr size_t kBatch = 8 * kLanes;

struct DecoderBuffers {
  alignas(64) uint16_t words[kStripValues + kFilterSlack];
  alignas(64) uint16_t indices[kStripValues + kFilterSlack];
  alignas(64) uint16_t tables[kBatch];
  alignas(64) uint8_t tokens[kBatch];
};

// Copies the extra bits with zeros behind them. Vector kernels stop well before the end of their
// input, and here there is hardly any.
std::vector<uint8_t> padded(Bytes bits) {
  std::vector<uint8_t> copy(bits.size() + 4096);
  std::ranges::copy(bits, copy.begin());
  return copy;
}

class SparseDecoder {
 public:
  SparseDecoder(const RansCode& code, ByteReader& input, MutableBytes values)
      : tokens_(code, input),
        stored_bits_(input.take_sized()),
        padded_bits_(padded(stored_bits_)),
        extra_{kRansBands, padded_bits_},
        values_(values) {}

  // Adds the residual of each small value.
  void change_small(const SmallValues& small) {
    for (size_t at = 0; at < values_.size(); at += 2 * kStripValues) {
      uint8_t* const strip = &values_[at];
      const size_t count = std::min(kStripValues, (values_.size() - at) / 2);
      const size_t found =
          filter_small(strip, count, small.limit(), buffers_.words, buffers_.indices);
      const size_t next = std::min(2 * kStripValues, values_.size() - at - 2 * count);
      for (size_t first = 0, prefetched = 0; first < found; first += kBatch) {
        const size_t n = std::min(kBatch, found - first);
        // Filtering waits for memory and decoding does not, so the next strip is fetched meanwhile.
        for (const size_t due = next * (first + n) / found; prefetched < due; prefetched += 64)
          __builtin_prefetch(strip + 2 * count + prefetched, 0, 2);
        uint16_t* const words = buffers_.words + first;
        const uint16_t* const indices = buffers_.indices + first;
        small.classify(words, n, tokens_.precision(), buffers_.tables);
        add_next_residuals(words, n);
#pragma GCC unroll 8
        for (size_t i = 0; i < n; ++i) store(strip + 2 * size_t{indices[i]}, words[i]);
      }
    }
  }

  // Applies the listed changes, each of which is a gap and a residual.
  void change_listed(size_t left, size_t gap_table) {
    const MutableBytes values = values_;
    uint16_t* const pairs = buffers_.words;
    for (size_t i = 0; i < kBatch; ++i)
      buffers_.tables[i] = static_cast<uint16_t>((gap_table + i % 2) << tokens_.precision());
    for (size_t at = 0, n; left > 0; left -= n) {
      n = std::min(left, kBatch / 2);
      std::fill_n(pairs, 2 * n, 0);
      add_next_residuals(pairs, 2 * n);
      for (size_t i = 0; i < n; ++i, at += 2) {
        at += 2 * size_t{pairs[2 * i]};
        if (at >= values.size())
          throw DecodeError("a listed change lies past the end of the chunk");
        store(&values[at], static_cast<uint16_t>(load<uint16_t>(&values[at]) + pairs[2 * i + 1]));
      }
    }
  }

  void expect_end() const {
    tokens_.expect_end();
    expect_used_up(stored_bits_, extra_.used_bits);
  }

 private:
  // Adds the next `n` residuals to `to`. Their tables are in the buffer.
  void add_next_residuals(uint16_t* to, size_t n) {
    tokens_.read(buffers_.tables, n, buffers_.tokens);
    uint8_t* const words = reinterpret_cast<uint8_t*>(to);
    kernels_.expand(buffers_.tokens, n, extra_, words, words);
  }

  const TokenKernels& kernels_ = token_kernels();
  DecoderBuffers& buffers_ = thread_buffers<DecoderBuffers>();
  RansDecoder tokens_;
  Bytes stored_bits_;
  std::vector<uint8_t> padded_bits_;
  ExtraBits extra_;
  MutableBytes values_;
};

}  // namespace

void decode_sparse(Bytes stored, MutableBytes values) {
  ByteReader input(stored);
  const int mantissa_bits = input.read<uint8_t>(), exponents = input.read<uint8_t>();
  const size_t listed = input.read<uint32_t>();
  const RansCode code = RansCode::read(input, kListTables + (exponents > 0));
  const int tables = code.tables() - kListTables;
  if (values.size() % 2 != 0) throw DecodeError("sparse changes need values of 2 bytes");
  expect_range("listed changes", listed, 0, values.size() / 2);
  expect_range("mantissa bits", mantissa_bits, 1, kMaxMantissaBits);
  expect_range("small exponents", exponents, 0, 0x7FFF >> mantissa_bits);
  SparseDecoder decoder(code, input, values);
  input.expect_end();
  if (exponents > 0) decoder.change_small({mantissa_bits, exponents, tables});
  decoder.change_listed(listed, tables);
  decoder.expect_end();
}

}  // namespace hptio
