// Compares each instruction set with the portable kernels. It needs no Python, so that it can run
// under sanitisers or an emulator.
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "codec_checks.h"
#include "elementwise/registry.h"
#include "kernels/crc32c.h"
#include "kernels/planes.h"
#include "pipeline_checks.h"
#include "samples.h"

namespace hptio {
namespace {

// Flips a random bit, most often near the start, where the headers are.
void flip_a_bit(Buffer& stored) {
  stored[generator() % std::min<size_t>(stored.size(), 1 << generator() % 20)] ^=
      1 << generator() % 8;
}

// Checks a round trip and a damaged copy. Returns whether the chunk is modelled.
bool check_codec(const Sample& sample) {
  Buffer stored = check_round_trips(sample.values, sample.options());
  const bool is_modelled = stored[0] & kModelledForm;
  same_on_every_isa("CRC32C", [&] { return crc32c(Bytes(stored).subspan(1)); });
  flip_a_bit(stored);
  decoded(stored, sample.base, sample.values.size());
  return is_modelled;
}

// Checks the shortest and longest rows in the shortest and longest chunks, with the fewest and most
// tokens.
void check_extremes() {
  for (const size_t count : {size_t{2048}, kMaxChunkBytes / 2}) {
    for (const size_t columns : {32, 32768}) {
      for (const unsigned kind : {kNoise, kConstant}) {
        const Buffer values = symbols(kind, 2 * count), base = symbols(kind, 2 * count);
        check_round_trips(values, {2, 10, true, {columns, columns - 1}});
        check_round_trips(values, {2, 7, false, {columns, columns - 1}, base});
      }
    }
  }
}

// Checks a round trip and a damaged copy. Returns whether any value is small.
bool check_sparse(const Sample& step) {
  Buffer stored = check_sparse_round_trip(step.values, step.base, step.without_base.mantissa_bits);
  const bool has_small = stored[1] != 0;
  flip_a_bit(stored);
  decoded_sparse(stored, step.base);
  return has_small;
}

void check_sparse_chunks() {
  int with_small = 0;
  for (int round = 0; round < 60; ++round)
    with_small += check_sparse(random_step(generator() % (round % 10 ? 3000 : 80'000)));
  expect(with_small >= 10 && with_small <= 55, "chunks with small values and without");
  // The most tokens and extra bits that a chunk can take, and the longest gap.
  const Buffer noise = symbols(kNoise, kMaxChunkBytes);
  check_sparse_round_trip(noise, Buffer(kMaxChunkBytes, 0xFF), 7);
  Buffer last(kMaxChunkBytes, 0x7F);
  last.back() = 0;
  check_sparse_round_trip(last, Buffer(kMaxChunkBytes, 0x7F), 7);
}

// Builds a chunk of one value of scale -4. Its only token has nine extra bits and a lowest residual
// of 0.
Buffer handmade_model(uint8_t mantissa_bits, uint8_t extra_high_byte) {
  Buffer chunk = {0x22, mantissa_bits, 0xFC, 0xFF, 32, 0, 0, 0, 1, 0, 1, 0, 1, 9};
  chunk.insert(chunk.end(), {4, 0, 1, 0, 0x08, 255, 138, 0, 0, 0});
  for (size_t lane = 0; lane < kLanes; ++lane) chunk.insert(chunk.end(), {0, 0, 1, 0});
  chunk.insert(chunk.end(), {0, 0, 0, 0, 2, 0, 0, 0, 0, extra_high_byte});
  return chunk;
}

Buffer handmade_block(const Buffer& plane) {
  Buffer chunk = {1, static_cast<uint8_t>(plane.size()), 0, 0, 0};
  std::ranges::copy(plane, std::back_inserter(chunk));
  return chunk;
}

// Checks corners of the specification that the encoder never visits.
void check_handmade() {
  expect(decoded(handmade_model(1, 0), {}, 2).values == Buffer{0xFE, 0xFF}, "a negative scale");
  expect(decoded(handmade_model(1, 2), {}, 2).error == "a padding bit is set", "spare extra bits");

  const auto tree = [](uint8_t bitmap) {
    return decoded(handmade_block({2, 0, 1, 0x11, bitmap}), {}, 2);
  };
  expect(tree(0b010).values == Buffer{0, 0x80}, "a tree");
  expect(tree(0b110).error == "a padding bit is set", "spare bits of a bitmap");

  const auto three_lengths = [](uint8_t last) {
    return decoded(handmade_block({2, 0, 2, 0x01, last, 0b10}), {}, 2);
  };
  expect(three_lengths(0x01).values == Buffer{0, 1}, "an odd number of lengths");
  expect(three_lengths(0x11).error == "a padding bit is set", "a spare length");

  const auto sifted = [](uint8_t first_digits) {
    Buffer plane = {3, 7, 8, 9, 0, 0, first_digits};
    plane.resize(6 + digit_bytes(1) + 1);
    return decoded(handmade_block(plane), {}, 1);
  };
  expect(sifted(0b0001).values == Buffer{8}, "a sifted plane");
  expect(sifted(0b0101).error == "a padding digit is set", "spare digits");

  const auto cut = [](uint8_t rotation, uint8_t bits) {
    return decoded(handmade_block({5, rotation, bits, 0b01, 0b11, 0, 0x10, 0xC1}), {}, 2);
  };
  expect(cut(1, 2).values == Buffer{0xA1, 0x03}, "a plane cut over a stored one");
  expect(cut(8, 2).error == "expected 0 to 7 bits of rotation, found 8", "too long a rotation");
  expect(cut(0, 0).error == "expected 1 to 4 bits cut off, found 0", "an empty cut");
  expect(cut(0, 5).error == "expected 1 to 4 bits cut off, found 5", "too wide a cut");
}

void check_entropy() {
  for (unsigned kind = 0; kind < kKinds; ++kind) {
    for (const size_t size : {1, 33, 5001}) {
      const Buffer values = symbols(kind, size);
      Buffer stored = check_entropy_round_trip(values);
      for (int round = 0; round < 8; ++round) {
        Buffer damaged = stored;
        damaged[generator() % damaged.size()] ^= 1 << generator() % 8;
        check_pipeline_survives(damaged, Decoding::kEntropy, size);
      }
    }
  }
  // With more rare bytes than one plane holds.
  Buffer values = symbols(kNoise, 200'000);
  for (uint8_t& value : values) value = generator() % 4 ? value % 3 : value;
  check_entropy_round_trip(values);
}

void check_quantised() {
  for (const BlockType& type : block_types()) {
    for (int round = 0; round < 12; ++round) {
      const size_t count = generator() % ((round ? 6000 : 80'000) / type.values);
      const BlockSample sample = random_blocks(type, count, round % 3 * (round % 2 ? 2 : 2000));
      Buffer stored = check_quantised_round_trip(sample.raw, sample.chunk());
#if defined(__x86_64__)
      const unsigned mode = _mm_getcsr();
      _mm_setcsr(mode | 0x8040);
      expect(check_quantised_round_trip(sample.raw, sample.chunk()) == stored,
             "flushing subnormals to zero changes nothing");
      _mm_setcsr(mode);
#endif
      stored[generator() % stored.size()] ^= 1 << generator() % 8;
      decoded_quantised(stored, sample.chunk(), sample.raw.size());
    }
  }
  // The most values that a chunk can hold, all missed.
  const BlockType& densest = *std::ranges::find(block_types(), "Q2_K", &BlockType::name);
  const Buffer raw = symbols(kNoise, kMaxChunkBytes),
               zeros(2 * (raw.size() / densest.bytes * densest.values));
  Buffer room(quantised_bound(raw.size()));
  encode_quantised(raw, {densest, 0, zeros, FloatType::kFloat16}, room);
}

void check_pipeline() {
  std::vector<Saved> chunks;
  for (int round = 0; round < 60; ++round) {
    Sample sample = random_sample(round % 4 ? 10'000 : kMaxChunkBytes);
    if (round % 20 == 1) sample.base = sample.values;
    chunks.push_back(
        {sample.values, sample.base, check_pipeline_round_trip(sample.values, sample.options())});
  }
  check_pipeline_on_a_file(chunks);
}

void check_cast(const Kernel& kernel) {
  const Kernel& reference = *std::ranges::find_if(all_kernels(), [&](const Kernel& other) {
    return other.operation == "cast" && other.scalars == kernel.scalars &&
           other.out.name == kernel.out.name && other.inputs[0].name == kernel.inputs[0].name;
  });
  constexpr size_t n = 300001;
  Buffer input(n * kernel.inputs[0].bytes), found((n + 1) * kernel.out.bytes), expected = found;
  // Runs of zero bytes make ties.
  for (uint8_t& byte : input) byte = generator() % 4 ? symbol(kNoise) : 0;
  const void* inputs[] = {input.data()};
  kernel.run(&found[kernel.out.bytes], inputs, n);
  reference.run(&expected[kernel.out.bytes], inputs, n);
  expect(found == expected, kernel.out.name);
}

}  // namespace
}  // namespace hptio

int main() {
  using namespace hptio;
  const Isa isa = supported_isas().back();
  expect(isa != Isa::kScalar, "this machine has vector kernels");
  check_handmade();
  check_extremes();
  check_entropy();
  check_pipeline();
  check_sparse_chunks();
  check_quantised();
  int modelled = 0;
  for (int round = 0; round < 200; ++round)
    modelled += check_codec(random_sample(round % 8 ? 10'000 : kMaxChunkBytes / 6));
  expect(modelled >= 5, "enough chunks are modelled");
  for (const Kernel& kernel : all_kernels()) {
    if (kernel.isa != Isa::kScalar && kernel.operation == "cast") check_cast(kernel);
  }
  std::printf("%s agrees with the portable kernels; %d random chunks were modelled\n",
              name_of(isa).data(), modelled);
}
