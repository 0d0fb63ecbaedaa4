// The best instruction set against the portable kernels, without Python, so that it can be
// cross-compiled and run under an emulator.
#include <algorithm>
#include <cstdio>
#include <random>

#include "codec/weights.h"
#include "elementwise/registry.h"
#include "kernels/crc32c.h"

namespace {

using namespace hptio;
using Buffer = std::vector<uint8_t>;

std::mt19937 generator(1);
int passed = 0, failed = 0, modelled = 0;

void expect(bool holds, std::string_view what) {
  ++(holds ? passed : failed);
  if (!holds) std::printf("failed: %.*s\n", static_cast<int>(what.size()), what.data());
}

template <class Work>
auto on(Isa isa, Work work) {
  select_isa(name_of(isa));
  return work();
}

// Each of the kinds leads to another mode of plane, or another shape of tree.
uint8_t symbol(unsigned kind) {
  const unsigned r = generator(), rare = std::countr_zero(r >> 2 | 1u << 28);
  const unsigned by_kind[] = {
      r, 7, r % 4 < 3 ? r % 4 : 3 + rare, rare * 9, r % 16, r % 37 + rare, r % 300 ? 7 : r >> 16};
  return static_cast<uint8_t>(by_kind[kind % std::size(by_kind)]);
}

void check_codec(Isa isa) {
  const size_t width = size_t{1} << generator() % 4;
  const size_t count =
      generator() % (generator() % 2 ? 300 : (1 << 20) / std::max<size_t>(width, 6));
  const unsigned kind = generator() % 7;
  Buffer values(count * width), base;
  for (size_t i = 0; i < values.size(); ++i) values[i] = symbol(kind + i % width);
  const Grid grid{generator() % 700 + 1, generator()};
  // Rows of several scales, which only a model can make use of.
  for (size_t i = 0, scaled = generator() % 2; scaled && i < count; ++i)
    values[(i + 1) * width - 1] =
        static_cast<uint8_t>(symbol(3) + (grid.first + i) / grid.columns % 9 * 4);
  if (generator() % 3 == 0) {
    base = values;
    const unsigned change = generator() % 7;
    for (size_t i = 0; i < base.size(); i += width) base[i] += symbol(change) - 7;
  }
  const int mantissa_bits = width > 1 ? static_cast<int>(generator() % 3 * 5) : 0;
  const EncodeOptions options{width, mantissa_bits, generator() % 2 == 0, grid, base};
  use_gathers(generator() % 2);

  const auto encode = [&] {
    Buffer stored(weights_bound(values.size()));
    stored.resize(encode_weights(values, options, stored));
    return Buffer(stored);  // Of the exact size, for a sanitiser to watch.
  };
  Buffer stored = on(Isa::kScalar, encode);
  modelled += (stored[0] & 0x20) != 0;
  expect(on(isa, encode) == stored, "encoding");
  // Empty if the decoder refuses.
  const auto decode = [&] {
    Buffer decoded = base;
    decoded.resize(values.size());
    try {
      decode_weights(stored, !base.empty(), decoded);
    } catch (const DecodeError&) {
      decoded.clear();
    }
    return decoded;
  };
  expect(on(isa, decode) == values && on(Isa::kScalar, decode) == values, "decoding");
  const auto checksum = [&] { return crc32c(Bytes(stored).subspan(1)); };
  expect(on(isa, checksum) == on(Isa::kScalar, checksum), "CRC32C");

  stored[generator() % std::min<size_t>(stored.size(), 1 << generator() % 20)] ^=
      1 << generator() % 8;
  const Buffer found = on(isa, decode);
  expect(found == on(Isa::kScalar, decode), "decoding damage");
}

void check_cast(const Kernel& kernel) {
  const Kernel& reference = *std::ranges::find_if(all_kernels(), [&](const Kernel& other) {
    return other.operation == "cast" && other.scalars == kernel.scalars &&
           other.out.name == kernel.out.name && other.inputs[0].name == kernel.inputs[0].name;
  });
  constexpr size_t n = 300001;
  Buffer input(n * kernel.inputs[0].bytes), found((n + 1) * kernel.out.bytes), expected = found;
  // Runs of zero bytes make ties.
  for (uint8_t& byte : input) byte = generator() % 4 ? symbol(0) : 0;
  const void* inputs[] = {input.data()};
  kernel.run(&found[kernel.out.bytes], inputs, n);
  reference.run(&expected[kernel.out.bytes], inputs, n);
  expect(found == expected, kernel.out.name);
}

}  // namespace

int main() {
  const Isa isa = supported_isas().back();
  expect(isa != Isa::kScalar, "this machine has vector kernels");
  for (int round = 0; round < 500; ++round) check_codec(isa);
  expect(modelled > 30, "enough chunks are modelled");
  for (const Kernel& kernel : all_kernels()) {
    if (kernel.isa == isa && kernel.operation == "cast") check_cast(kernel);
  }
  std::printf("%s: %d passed, %d failed\n", name_of(isa).data(), passed, failed);
  return failed != 0;
}
