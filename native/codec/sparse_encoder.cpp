#include <algorithm>

#include "codec/modelled.h"
#include "codec/per_thread.h"
#include "codec/sparse.h"
#include "codec/token_code.h"
#include "kernels/filter.h"

namespace hptio {
namespace {

constexpr size_t kMostValues = kMostChunkBytes / 2, kMostGap = 0xFFFF;
// A listed value takes two. One that only bridges a long gap may be small as well.
constexpr size_t kMostBridges = kMostValues / kMostGap;
constexpr size_t kMostTokens = 2 * (kMostValues + kMostBridges);
constexpr size_t kMostOfAStrip = 2 * (kSparseStrip + kMostBridges);
constexpr size_t kExponents = 256, kSampleStep = 13;
// What the time to decode a token is worth, in bits.
constexpr double kTokenCost = 0.1;
// Fewer values would not pay for a table of their own.
constexpr size_t kLeastValuesOfATable = 150;

// A smaller delta has too little to gain.
constexpr size_t kLeastDeltaBytes = 1024;

// A thread pays only for the pages that it uses.
struct EncoderBuffers {
  alignas(64) uint16_t marks[kSparseStrip];
  alignas(64) uint16_t words[kSparseStrip + kFilterSlack];
  alignas(64) uint16_t places[kSparseStrip + kFilterSlack];
  alignas(64) uint16_t residuals[kMostOfAStrip];
  alignas(64) uint16_t symbols[kMostTokens];
  alignas(64) uint8_t extra_bits[kMostTokens * 9 / 8 + 16];
  alignas(64) uint8_t stored[kMostTokens * 25 / 8 + (32 << 10)];
};

// Nearly log2, in arithmetic that gives the same on every machine.
double bits_of(uint64_t count) {
  const int whole = std::bit_width(count | 1) - 1;
  const double rest = static_cast<double>(count) / static_cast<double>(uint64_t{1} << whole) - 1;
  return whole + rest * (1.4380676 + rest * (-0.6746667 + rest * (0.3179700 - rest * 0.0813709)));
}

// To say which `some` of `all` are meant.
double bits_to_choose(size_t some, size_t all) {
  return all * bits_of(all) - some * bits_of(some) - (all - some) * bits_of(all - some);
}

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
    std::vector<uint32_t> counts((small_.tables + kListTables) * kTokens);
    for (const uint16_t symbol : symbols) ++counts[symbol];
    const TokenCode code = TokenCode::fit(counts, kMostPrecision);

    Output out(buffers_.stored);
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

  // Of the strip from value `first` on: the places of the changed values that are not small.
  std::span<const uint16_t> changed_in(size_t first) {
    const size_t n = std::min(kSparseStrip, count_ - first);
    const uint8_t* __restrict const old = &base_[2 * first], * __restrict const now =
                                                                 &values_[2 * first];
    uint16_t* __restrict const marks = buffers_.marks;
    const auto limit = static_cast<int16_t>(small_.limit());
    for (size_t i = 0; i < n; ++i) {
      const auto word = load<uint16_t>(old + 2 * i);
      marks[i] =
          (word == load<uint16_t>(now + 2 * i)) | (static_cast<int16_t>(word & 0x7FFF) < limit);
    }
    const auto* const words = reinterpret_cast<const uint8_t*>(marks);
    return {buffers_.places, filter_small(words, n, 1, buffers_.words, buffers_.places)};
  }

  // The bound on exponents at which saying which values change costs least.
  void choose_small() {
    std::array<size_t, kExponents> changed{}, all{};
    size_t listed = 0;
    for (size_t first = 0; first < count_; first += kSparseStrip) {
      const std::span places = changed_in(first);
      for (const uint16_t place : places) ++changed[exponent(first + place)];
      listed += places.size();
    }
    for (size_t i = 0; i < count_; i += kSampleStep) all[exponent(i)] += kSampleStep;
    const auto listing = [&] { return bits_to_choose(listed, count_) + 2 * kTokenCost * listed; };
    double least = listing(), below = 0;
    const int most = std::min<int>(kExponents - 1, 0x7FFF >> small_.mantissa_bits);
    for (int e = 0; e < most; ++e) {
      all[e] = std::max(all[e], changed[e]);
      below += bits_to_choose(changed[e], all[e]) + kTokenCost * all[e];
      listed -= changed[e];
      if (below + listing() >= least) continue;
      least = below + listing();
      small_.exponents = e + 1;
    }
    // The lowest exponents share a table.
    size_t left = 0;
    for (int e = 0; e < small_.exponents; ++e) {
      left += all[e];
      small_.tables += left >= kLeastValuesOfATable || e + 1 == small_.exponents;
    }
    small_.tables = std::min<int>(small_.tables, TokenCode::kMostTables - kListTables);
  }

  void tokenise_small() {
    for (size_t first = 0; first < count_; first += kSparseStrip) {
      const size_t n = filter_small(&base_[2 * first], std::min(kSparseStrip, count_ - first),
                                    small_.limit(), buffers_.words, buffers_.places);
      small_.classify(buffers_.words, n, std::countr_zero(kTokens), buffers_.symbols + used_);
      for (size_t i = 0; i < n; ++i) buffers_.residuals[i] = change(first + buffers_.places[i]);
      tokenise(n);
    }
  }

  size_t tokenise_listed() {
    const size_t before = used_;
    const auto gap_table = static_cast<uint16_t>(small_.tables * kTokens);
    for (size_t first = 0, next = 0; first < count_; first += kSparseStrip) {
      size_t n = 0;
      const auto list = [&](size_t gap, uint16_t difference) {
        buffers_.symbols[used_ + n] = gap_table;
        buffers_.residuals[n++] = static_cast<uint16_t>(gap);
        buffers_.symbols[used_ + n] = static_cast<uint16_t>(gap_table + kTokens);
        buffers_.residuals[n++] = difference;
        next += gap + 1;
      };
      for (const uint16_t place : changed_in(first)) {
        while (first + place - next > kMostGap) list(kMostGap, 0);
        list(first + place - next, change(first + place));
      }
      tokenise(n);
    }
    return (used_ - before) / 2;
  }

  // The first `n` residuals, whose symbols hold their tables.
  void tokenise(size_t n) {
    static constexpr BandChoice kBands{kRansBands, kRansBands.finest(16), 15};
    static uint8_t zeros[2 * kMostOfAStrip];  // Not const, to take no room in the library.
    token_kernels().tokenise(kBands, reinterpret_cast<const uint8_t*>(buffers_.residuals), zeros, n,
                             buffers_.symbols + used_, extra_);
    used_ += n;
  }

  Bytes values_, base_;
  size_t count_ = values_.size() / 2, used_ = 0;
  SmallValues small_;
  EncoderBuffers& buffers_ = of_this_thread<EncoderBuffers>();
  BitWriter extra_{buffers_.extra_bits};
};

}  // namespace

Bytes encode_sparse(Bytes values, Bytes base, int mantissa_bits) {
  if (values.size() != base.size() || values.size() % 2 != 0 || values.size() > kMostChunkBytes ||
      mantissa_bits < 1 || mantissa_bits > kMostMantissaBits)
    throw std::invalid_argument("the options do not fit the data");
  return SparseEncoder(values, base, mantissa_bits).encode();
}

std::optional<Bytes> sparse_if_better(Bytes values, const EncodeOptions& options,
                                      size_t delta_bytes) {
  if (options.width != 2 || options.mantissa_bits == 0 || delta_bytes < kLeastDeltaBytes ||
      !mostly_unchanged(values, options.base))
    return std::nullopt;
  const Bytes sparse = encode_sparse(values, options.base, options.mantissa_bits);
  return sparse.size() <= delta_bytes * 7 / 8 ? std::optional(sparse) : std::nullopt;
}

}  // namespace hptio
