#include "codec/entropy.h"

#include "codec/modelled.h"
#include "codec/per_thread.h"
#include "codec/token_code.h"
#include "kernels/filter.h"

namespace hptio {
namespace {

// A table gives each of its tokens a slot at least, which wastes much on the long tail of a float8.
// So bytes that would earn fewer slots than this share one token, the escape, and follow in planes.
constexpr size_t kLeastSlots = 3;

struct Buffers {
  uint8_t escaped[kMostChunkBytes + kFilterSlack];
  uint8_t stored[2 * kMostChunkBytes];
};

}  // namespace

Bytes encode_entropy(Bytes values) {
  if (values.empty() || values.size() > kMostChunkBytes)
    throw std::invalid_argument("the data does not fit a chunk");
  const Histogram counts = count_bytes(values);
  const auto escape = static_cast<uint8_t>(std::ranges::min_element(counts) - counts.begin());
  Histogram token_counts = {};
  ByteMap token_of;
  std::bitset<kTokens> is_escaped;
  for (size_t value = 0; value < kTokens; ++value) {
    is_escaped[value] =
        value == escape || size_t{counts[value]} << kMostPrecision < kLeastSlots * values.size();
    token_of[value] = is_escaped[value] ? escape : static_cast<uint8_t>(value);
    token_counts[token_of[value]] += counts[value];
  }
  Buffers& buffers = of_this_thread<Buffers>();
  const size_t n_escaped = filter_bytes(values.data(), values.size(), is_escaped, buffers.escaped);

  Output out(buffers.stored);
  const TokenCode code = TokenCode::fit(token_counts, kMostPrecision);
  code.write(out);
  code.encode(values, token_of, out);
  out.write(escape);
  out.write(static_cast<uint32_t>(n_escaped));
  for (size_t at = 0; at < n_escaped; at += kBlockValues)
    write_plane({buffers.escaped + at, std::min(kBlockValues, n_escaped - at)}, out);
  return {buffers.stored, out.size()};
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
