// The libFuzzer target: arbitrary bytes are decoded, or sent on a round trip.
#include "fuzz_input.h"
#include "pipeline_checks.h"

namespace hptio {
namespace {

constexpr int kDecodings = static_cast<int>(Decoding::kSparse) + 1;

// Decodes the body, which is a chunk and then its base if it has one. A missing base is all zeros.
// With `thorough`, the pipeline takes it instead, in the decoding that `width` gives.
void decode(FuzzHeader header, Bytes body) {
  // Long chunks are slow, so most mutations of the size should not lead to one.
  const size_t size =
      header.raw_bytes <= kMaxChunkBytes ? header.raw_bytes : header.raw_bytes % 5000;
  if (header.thorough % 2)
    return check_pipeline_survives(body, static_cast<Decoding>(header.width % kDecodings), size);
  Buffer base(header.over_base % 2 || header.is_sparse % 2 ? size : 0);
  const size_t given = base.size() < body.size() ? base.size() : 0;
  std::ranges::copy(body.last(given), base.begin());
  const Bytes chunk = body.first(body.size() - given);
  header.is_sparse % 2 ? decoded_sparse(chunk, base) : decoded(chunk, base, size);
}

// Encodes and decodes the body, which is the values and then their base if they have one.
void round_trip(FuzzHeader header, Bytes body) {
  if (header.is_sparse % 2) {
    const size_t half = body.size() / 4 * 2;
    check_sparse_round_trip({body.begin(), body.begin() + half}, body.last(half),
                            1 + (header.mantissa_bits + kMaxMantissaBits - 1) % kMaxMantissaBits);
    return;
  }
  const size_t width = std::bit_floor(header.width % 15 + 1u);
  const bool over_base = header.over_base % 2;
  const size_t size = body.size() / (1 + over_base) / width * width;
  const Bytes base = body.last(over_base ? size : 0);
  const int mantissa_bits = width > 1 ? header.mantissa_bits % (kMaxMantissaBits + 1) : 0;
  const Buffer values(body.begin(), body.begin() + size);
  const EncodeOptions options{
      width, mantissa_bits, header.thorough % 2 == 1, {header.columns, header.first}, base};
  check_round_trips(values, options);
  check_pipeline_round_trip(values, options);
  if (width == 1 && size > 0) check_entropy_round_trip(values);
}

// Runs the quantised codec. The body is the chunk or the raw bytes, and then the values. Missing
// values are zeros.
void try_blocks(FuzzHeader header, Bytes body) {
  const BlockType& type = block_types()[header.columns % block_types().size()];
  const auto values_type = static_cast<FloatType>(header.width % 3);
  const size_t size = header.raw_bytes % 20'000, lead = header.first % (size + 1);
  Buffer values((size - lead) / type.bytes * type.values * width_of(values_type));
  const size_t given = values.size() < body.size() ? values.size() : 0;
  std::ranges::copy(body.last(given), values.begin());
  Buffer bytes(body.begin(), body.end() - given);
  const QuantisedChunk chunk{type, lead, values, values_type};
  if (header.encodes % 2) {
    bytes.resize(size);
    check_quantised_round_trip(bytes, chunk);
  } else {
    decoded_quantised(bytes, chunk, size);
  }
}

}  // namespace
}  // namespace hptio

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hptio;
  if (size < sizeof(FuzzHeader)) return 0;
  const auto header = load<FuzzHeader>(data);
  const auto plain = header.encodes % 2 ? round_trip : decode;
  (header.is_quantised % 2 ? try_blocks : plain)(header, Bytes(data, size).subspan(sizeof header));
  return 0;
}
