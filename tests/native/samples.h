// Seeded values that lead to every form of chunk and every mode of plane.
#pragma once

#include <random>

#include "codec_checks.h"

namespace hptio {

inline std::mt19937 generator(1);

constexpr unsigned kNoise = 0, kConstant = 1, kKinds = 8;

// Draws a byte. Each kind leads to another mode of plane, or another shape of tree.
inline uint8_t symbol(unsigned kind) {
  const unsigned r = generator(), rare = std::countr_zero(r >> 2 | 1u << 28);
  const unsigned by_kind[kKinds] = {r,
                                    7,
                                    r % 4 < 3 ? r % 4 : 3 + rare,
                                    rare * 9,
                                    r % 16,
                                    r % 37 + rare,
                                    r % 300 ? 7 : r >> 16,
                                    rare << 3 | (r >> 24 & 0x87)};
  return static_cast<uint8_t>(by_kind[kind % kKinds]);
}

inline Buffer symbols(unsigned kind, size_t n) {
  Buffer drawn(n);
  for (uint8_t& byte : drawn) byte = symbol(kind);
  return drawn;
}

struct Sample {
  Buffer values, base;
  EncodeOptions without_base;

  EncodeOptions options() const {
    EncodeOptions all = without_base;
    all.base = base;
    return all;
  }
};

inline Sample random_sample(size_t most_values) {
  const size_t width = size_t{1} << generator() % 4;
  size_t count =
      generator() % std::min(generator() % 4 ? most_values : 300, kMaxChunkBytes / width);
  // Whole groups of digits take a path of their own.
  if (generator() % 3 == 0) count -= count % 128;
  const unsigned kind = generator() % kKinds;
  Buffer values(count * width), base;
  for (size_t i = 0; i < values.size(); ++i) values[i] = symbol(kind + i % width);
  const Grid grid{generator() % 700 + 1, generator()};
  constexpr int kMantissaBits[] = {0, 4, 7, 7, 10};
  const int mantissa_bits = width > 1 ? kMantissaBits[generator() % std::size(kMantissaBits)] : 0;
  // Floats in rows of several scales, which only a model can make use of.
  for (size_t i = 0, scaled = mantissa_bits && generator() % 2; scaled && i < count; ++i) {
    const size_t exponent = 16 + (grid.first + i) / grid.columns % 9 + symbol(2) % 2;
    const size_t sign_and_mantissa = generator() & (0x8000 | ((1 << mantissa_bits) - 1));
    store(&values[(i + 1) * width - 2],
          static_cast<uint16_t>(exponent << mantissa_bits | sign_and_mantissa));
  }
  if (generator() % 3 == 0) {
    base = values;
    const unsigned change = generator() % kKinds;
    for (size_t i = 0; i < base.size(); i += width) base[i] += symbol(change) - 7;
  }
  return {values, base, {width, mantissa_bits, generator() % 2 == 0, grid}};
}

// Draws 16-bit floats after a step of training, which changes the small ones and perhaps some
// others.
inline Sample random_step(size_t count) {
  const int mantissa_bits = generator() % 2 ? 7 : 1 + generator() % kMaxMantissaBits;
  const unsigned top = generator() % (0x8000 >> mantissa_bits), reach = generator() % 6;
  const unsigned kind = generator() % kKinds, every = 1 << generator() % 19;
  Buffer base(2 * count), values(2 * count);
  for (size_t i = 0; i < count; ++i) {
    const unsigned depth = std::countr_zero(generator() | 1u << 20);
    const unsigned old =
        (top - depth) << mantissa_bits ^ (generator() & (0x8000 | ((1 << mantissa_bits) - 1)));
    const unsigned change = generator() % every == 0 ? generator()
                            : depth >= reach         ? symbol(kind) - 7
                                                     : 0;
    store(&base[2 * i], static_cast<uint16_t>(old));
    store(&values[2 * i], static_cast<uint16_t>(old + change));
  }
  return {values, base, {2, mantissa_bits}};
}

struct BlockSample {
  const BlockType& type;
  FloatType values_type;
  size_t lead;
  Buffer raw, values;

  QuantisedChunk chunk() const { return {type, lead, values, values_type}; }
};

// Draws blocks that the values predict, and then overwrites `noise` of their bytes. Half of the
// samples have any bits for values, and the others have those of weights.
inline BlockSample random_blocks(const BlockType& type, size_t count, size_t noise) {
  const auto values_type = static_cast<FloatType>(generator() % 3);
  const size_t lead = generator() % type.bytes, width = width_of(values_type),
               ends = lead + generator() % type.bytes, n = count * type.values;
  BlockSample sample{type, values_type, lead, Buffer(ends + count * type.bytes),
                     symbols(kNoise, n * width)};
  if (generator() % 2) {
    for (size_t i = width - 1; i < n * width; i += width)
      sample.values[i] = (sample.values[i] & 0x81) | 0x3C;
  }
  // A chunk without misses: flags, the ends, and constant planes.
  Buffer stored = symbols(kNoise, 1 + ends);
  stored[0] &= type.groups() > 1 ? 1 : 3;
  const auto add_planes = [&](size_t size, uint8_t symbol, bool is_list) {
    if (size && is_list) stored.push_back(0);
    for (size_t at = 0; at < size; at += 32768) stored.insert(stored.end(), {1, symbol});
  };
  for (size_t k = 0; k < 2 * type.float16_count(); ++k) add_planes(count, 0x80, true);
  add_planes(count * type.factor_count(), 0, true);
  add_planes(n, 0, false);
  const Decoded found = decoded_quantised(stored, sample.chunk(), sample.raw.size());
  expect(found.error.empty(), "a chunk without misses");
  sample.raw = found.values;
  while (count && noise--) sample.raw[generator() % sample.raw.size()] = symbol(kNoise);
  return sample;
}

}  // namespace hptio
