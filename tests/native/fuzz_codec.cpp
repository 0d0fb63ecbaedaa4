// The libFuzzer target: arbitrary bytes are decoded, or sent on a round trip.
#include "codec_checks.h"
#include "fuzz_input.h"

namespace hptio {
namespace {

Buffer repeated(Bytes pattern, size_t size) {
  Buffer filled(size);
  for (size_t at = 0; at < size; at += pattern.size())
    std::copy_n(pattern.data(), std::min(pattern.size(), size - at), &filled[at]);
  return filled;
}

void check(FuzzHeader header, Bytes body) {
  // Long chunks are slow, so most mutations of the size should not lead to one.
  const size_t size =
      header.raw_bytes <= kMostChunkBytes ? header.raw_bytes : header.raw_bytes % 5000;
  const Bytes second_half = body.subspan(body.size() / 2);
  if (header.encodes % 2 == 0) {
    decoded(body, repeated(second_half, header.over_base % 2 ? size : 0), size);
    return;
  }
  const size_t width = std::bit_floor(header.width % 15 + 1u);
  const Buffer values = repeated(body.first((body.size() + 1) / 2), size - size % width);
  const Buffer base = repeated(second_half, header.over_base % 2 ? values.size() : 0);
  const int mantissa_bits = width > 1 ? header.mantissa_bits % (kMostMantissaBits + 1) : 0;
  check_round_trips(
      values,
      {width, mantissa_bits, header.thorough % 2 == 1, {header.columns, header.first}, base});
}

}  // namespace
}  // namespace hptio

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace hptio;
  if (size > sizeof(FuzzHeader))
    check(load<FuzzHeader>(data), Bytes(data, size).subspan(sizeof(FuzzHeader)));
  return 0;
}
