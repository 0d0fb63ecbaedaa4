// The `entropy` codec: each byte is a token, and all are coded by one rANS table.
#include "codec/buffers.h"
#include "codec/codecs.h"
#include "codec/plane.h"
#include "codec/rans.h"
#include "kernels/filter.h"

namespace hptio {
namespace {

// A table gives each of its tokens a slot at least, which wastes much on the long tail of a float8.
// So bytes that would earn fewer slots than this share one token, the escape, and follow in planes.
constexpr size_t kMinSlots = 3;

struct EntropyBuffers {
  uint8_t escaped[kMaxChunkBytes + kFilterSlack];
  uint8_t stored[2 * kMaxChunkBytes];
};

}  // namespace

Bytes encode_entropy(Bytes values) {
  if (values.empty() || values.size() > kMaxChunkBytes)
    throw std::invalid_argument("expected a chunk of 1 byte to 1 MiB");
  const Histogram counts = count_bytes(values);
  const auto escape = static_cast<uint8_t>(std::ranges::min_element(counts) - counts.begin());
  Histogram token_counts = {};
  ByteMap token_of;
  std::bitset<kTokens> is_escaped;
  for (size_t value = 0; value < kTokens; ++value) {
    is_escaped[value] =
        value == escape || size_t{counts[value]} << kMaxPrecision < kMinSlots * values.size();
    token_of[value] = is_escaped[value] ? escape : static_cast<uint8_t>(value);
    token_counts[token_of[value]] += counts[value];
  }
  EntropyBuffers& buffers = thread_buffers<EntropyBuffers>();
  const size_t n_escaped = filter_bytes(values.data(), values.size(), is_escaped, buffers.escaped);

  ByteWriter out(buffers.stored);
  const RansCode code = RansCode::fit(token_counts);
  code.write(out);
  code.encode(values, token_of, out);
  out.write(escape);
  out.write(static_cast<uint32_t>(n_escaped));
  write_planes({buffers.escaped, n_escaped}, out);
  return {buffers.stored, out.size()};
}

void decode_entropy(Bytes stored, MutableBytes values) {
  ByteReader input(stored);
  RansDecoder tokens(RansCode::read(input, 1, 1), input);
  constexpr size_t kStripValues = 2048;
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
