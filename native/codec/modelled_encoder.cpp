#include <algorithm>
#include <optional>

#include "codec/modelled.h"
#include "codec/residual.h"
#include "codec/token_code.h"

namespace hptio {
namespace {

using TokenMap = std::array<uint8_t, 1 << 16>;

// For each residual, its token in the finest of the first `count` bands that holds it.
template <const Bands& bands, size_t count>
const TokenMap& token_map() {
  static const TokenMap map = [] {
    TokenMap tokens;
    for (size_t number = 0; number < 16 * count; ++number) {
      const auto token = static_cast<uint8_t>(number);
      std::fill_n(&tokens[bands.least_residual(token)], 1 << bands.extra_bits(token), token);
    }
    return tokens;
  }();
  return map;
}

struct Plan {
  Form form;
  int tables;
  int offset;  // Of the scales, in quarters of an octave.
  const TokenMap& (*tokens)();
};

Plan plan_for(const EncodeOptions& options) {
  // The prediction is put where the values thin out fastest, since tokens are finest there. It is
  // never nearly exact, so the finest bands would only make more tokens to describe.
  if (options.base.empty()) return {kRansTokens, 4, 6, token_map<kRansBands, 12>};
  // The first tables are for a base that is smaller than its change.
  if (options.thorough) return {kRansTokens, 12, -9, token_map<kRansBands, 16>};
  // Parts as wide as a typical change leave three common symbols, which planes decode fastest.
  return {kPlaneTokens, kPlaneTables, 1 + 4 * (options.mantissa_bits - 7),
          token_map<kPlaneBands, 16>};
}

uint8_t* bytes_of(uint16_t* words) { return reinterpret_cast<uint8_t*>(words); }

std::vector<uint16_t> tops_of(Bytes values, size_t width) {
  std::vector<uint16_t> tops(values.size() / width);
  copy_tops(values, width, tops.data());
  return tops;
}

// The token in its table's band, or else in the finest of the coarser bands that holds it.
uint8_t plane_token(uint16_t residual, unsigned table, uint8_t finest) {
  const auto in_band = static_cast<uint8_t>((kFirstTablesBand + table) << 4);
  const unsigned part = ((residual >> kPlaneBands.extra_bits(in_band)) + 8) & 15;
  // Arithmetic, since a branch here could not be predicted.
  return static_cast<uint8_t>(finest + (finest >= in_band) * (in_band + part - finest));
}

void write_extra_bits(const Bands& bands, const uint16_t* symbols,
                      std::span<const uint16_t> residuals, Output& out) {
  uint16_t counts[kTokens], masks[kTokens];
  for (size_t token = 0; token < kTokens; ++token) {
    counts[token] = static_cast<uint16_t>(bands.extra_bits(static_cast<uint8_t>(token)));
    masks[token] = static_cast<uint16_t>((1 << counts[token]) - 1);
  }
  const size_t begin = out.begin_sized();
  uint8_t* end = out.room(residuals.size_bytes() + sizeof(uint64_t));
  uint64_t pending = 0;
  unsigned held = 0;
  for (size_t i = 0; i < residuals.size();) {
    for (const size_t stop = std::min(i + 6, residuals.size()); i < stop; ++i) {
      const auto token = static_cast<uint8_t>(symbols[i]);
      pending |= static_cast<uint64_t>(residuals[i] & masks[token]) << held;
      held += counts[token];
    }
    store(end, pending);
    end += held / 8;
    pending >>= held & ~7u;
    held %= 8;
  }
  out.end_at(end + (held > 0));
  out.end_sized(begin);
}

// `symbols` are given if their tokens go into planes.
void write_blocks(Bytes values, const uint16_t* symbols, const EncodeOptions& options,
                  Output& out) {
  const size_t width = options.width, count = values.size() / width;
  PlaneEncoder low({width, false}, width - 2, options.thorough), tokens({1, false}, 1, false);
  std::vector<uint8_t> plane(kBlockValues);
  for (size_t first = 0; first < count; first += kBlockValues) {
    const size_t n = std::min(kBlockValues, count - first);
    if (width > 2) low.encode(values.subspan(first * width, n * width), out);
    if (!symbols) continue;
    std::transform(symbols + first, symbols + first + n, plane.begin(), [](uint16_t symbol) {
      return static_cast<uint8_t>(symbol - (symbol >> 8 << kPlaneStrideBits));
    });
    tokens.encode({plane.data(), n}, out);
  }
}

}  // namespace

void encode_modelled(Bytes values, Bytes residuals, const EncodeOptions& options, Output& out) {
  const size_t width = options.width, count = values.size() / width;
  const bool over_base = !options.base.empty();
  const Bytes coded = over_base ? residuals : values;
  const Plan plan = plan_for(options);
  std::vector<uint16_t> tops = tops_of(values, width), symbols(count);
  std::vector<uint16_t> predicted = tops_of(options.base, width);
  const Scales scales =
      Scales::fit(tops, predicted, options.mantissa_bits, options.grid, plan.offset);

  const TableChoice choice{options.mantissa_bits, plan.tables - 1, std::countr_zero(kTokens)};
  predicted.resize(count);
  scales.for_runs(0, count, [&](size_t i, const Run& run) {
    if (over_base)
      return token_kernels().classify(run, choice, bytes_of(&predicted[i]), &symbols[i]);
    token_kernels().predict(run, choice, &symbols[i], bytes_of(&predicted[i]));
  });
  if (over_base) {
    copy_tops(residuals, width, tops.data());
  } else {
    std::ranges::transform(tops, predicted, tops.begin(), std::minus<uint16_t>());
  }
  const TokenMap& tokens = plan.tokens();
  const bool in_planes = plan.form == kPlaneTokens;
  std::ranges::transform(symbols, tops, symbols.begin(), [&](uint16_t table, uint16_t residual) {
    return table |
           (in_planes ? plane_token(residual, table >> 8, tokens[residual]) : tokens[residual]);
  });

  out.write(static_cast<uint8_t>(width | plan.form));
  out.write(static_cast<uint8_t>(options.mantissa_bits));
  scales.write(out);
  std::optional<TokenCode> code;
  if (!in_planes) code.emplace(TokenCode::fit(symbols, plan.tables, kMostPrecision)).write(out);
  for (size_t first = 0; first < count; first += kSpanValues) {
    const size_t n = std::min(kSpanValues, count - first);
    const size_t size_at = out.begin_sized();
    if (code) code->encode({&symbols[first], n}, out);
    write_extra_bits(in_planes ? kPlaneBands : kRansBands, &symbols[first], {&tops[first], n}, out);
    write_blocks(coded.subspan(first * width, n * width), in_planes ? &symbols[first] : nullptr,
                 options, out);
    out.end_sized(size_at);
  }
}

}  // namespace hptio
