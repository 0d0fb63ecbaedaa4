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
int passed = 0, failed = 0;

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
  const unsigned by_kind[] = {r, 7, r % 4 < 3 ? r % 4 : 3 + rare, rare * 9, r % 16, r % 37 + rare};
  return static_cast<uint8_t>(by_kind[kind % std::size(by_kind)]);
}

void check_codec(Isa isa) {
  const size_t width = size_t{1} << generator() % 4,
               count = generator() % (generator() % 2 ? 300 : 70000);
  const ValueLayout layout{width, width > 1 && generator() % 2};
  const unsigned kind = generator() % 6;
  const bool thorough = generator() % 4 == 0;
  Buffer values(count * width);
  for (size_t i = 0; i < values.size(); ++i) values[i] = symbol(kind + i % width);

  const auto encode = [&] {
    Buffer stored(weights_bound(values.size()));
    stored.resize(encode_weights(values, layout, thorough, stored));
    return stored;
  };
  const Buffer stored = on(Isa::kScalar, encode);
  expect(on(isa, encode) == stored, "encoding");
  Buffer decoded(values.size());
  on(isa, [&] { decode_weights(stored, decoded); });
  expect(decoded == values, "decoding");
  const auto checksum = [&] { return crc32c(Bytes(stored).subspan(1)); };
  expect(on(isa, checksum) == on(Isa::kScalar, checksum), "CRC32C");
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
  for (const Kernel& kernel : all_kernels()) {
    if (kernel.isa == isa && kernel.operation == "cast") check_cast(kernel);
  }
  std::printf("%s: %d passed, %d failed\n", name_of(isa).data(), passed, failed);
  return failed != 0;
}
