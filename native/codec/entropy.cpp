#include "codec/entropy.h"

#include "codec/modelled.h"
#include "codec/token_code.h"

namespace hptio {
namespace {

// A table gives each of its tokens a slot at least, which wastes much on the long tail of a float8.
// So bytes that would earn fewer slots than this share one token, the escape, and follow in planes.
constexpr size_t kLeastSlots = 3;

}  // namespace

std::vector<uint8_t> encode_entropy(Bytes values) {
  if (values.empty() || values.size() > kMostChunkBytes)
    throw std::invalid_argument("the data does not fit a chunk");
  std::array<uint32_t, kTokens> counts = {}, token_counts = {};
  for (const uint8_t value : values) ++counts[value];
  const auto escape = static_cast<uint8_t>(std::ranges::min_element(counts) - counts.begin());
  std::array<uint8_t, kTokens> token_of;
  for (size_t value = 0; value < kTokens; ++value) {
    const bool is_rare = size_t{counts[value]} << kMostPrecision < kLeastSlots * values.size();
    token_of[value] = is_rare ? escape : static_cast<uint8_t>(value);
    token_counts[token_of[value]] += counts[value];
  }
  std::vector<uint16_t> tokens(values.size());
  std::vector<uint8_t> escaped(token_counts[escape] + 1);
  for (size_t i = 0, n = 0; i < values.size(); ++i) {
    escaped[n] = values[i];
    n += (tokens[i] = token_of[values[i]]) == escape;
  }
  escaped.pop_back();

  std::vector<uint8_t> stored(2 * weights_bound(values.size()));
  Output out(stored);
  const TokenCode code = TokenCode::fit(token_counts, kMostPrecision);
  code.write(out);
  code.encode(tokens, out);
  out.write(escape);
  out.write(static_cast<uint32_t>(escaped.size()));
  for (size_t at = 0; at < escaped.size(); at += kBlockValues)
    write_plane({&escaped[at], std::min(kBlockValues, escaped.size() - at)}, out);
  stored.resize(out.size());
  return stored;
}

void decode_entropy(Bytes stored, MutableBytes values) {
  Reader input(stored);
  TokenReader tokens(input, 1);
  static constexpr uint16_t kOnlyTable[kStripValues] = {};
  for (size_t at = 0; at < values.size(); at += kStripValues)
    tokens.read(kOnlyTable, std::min(kStripValues, values.size() - at), &values[at]);
  tokens.expect_end();

  const uint8_t escape = input.read<uint8_t>();
  MutableBytes rest = values;
  const auto next_escape = [&]() -> uint8_t* {
    void* found = rest.empty() ? nullptr : std::memchr(rest.data(), escape, rest.size());
    if (found) rest = rest.subspan(static_cast<uint8_t*>(found) - rest.data() + 1);
    return static_cast<uint8_t*>(found);
  };
  for (size_t left = input.read<uint32_t>(), n; left > 0; left -= n) {
    n = std::min(left, kBlockValues);
    for (const uint8_t value : Bytes(decode_plane(input, n, 0), n)) {
      uint8_t* place = next_escape();
      if (!place) throw DecodeError("there are more rare bytes than escapes");
      *place = value;
    }
  }
  if (next_escape()) throw DecodeError("there are more escapes than rare bytes");
  input.expect_end();
}

}  // namespace hptio
