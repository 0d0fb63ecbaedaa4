#include "codec/gguf_blocks.h"

#include <algorithm>
#include <array>
#include <utility>

namespace hptio {
namespace {

// Where some bits of a block's numbers are stored: `bits` bits, from bit `shift` up, of `count`
// numbers from `first` on. They fill the bits from `start` up in `run` bytes from `offset` on, then
// the next bits of the same bytes, and when those are full, the next `run` bytes.
struct Field {
  size_t offset = 0, bits = 0, run = 1, shift = 0, first = 0, count = 0, start = 0;
};

// Where a type stores its float16s, codes and factors.
struct Layout {
  BlockType type;
  std::array<size_t, 2> float16s;
  // Without a count, a field is for all the codes, or all the factors.
  std::array<Field, 2> codes;
  std::array<Field, 6> factors = {};
};

constexpr std::array<Field, 6> kSixBitFactors = {{{4, 6, 4, 0, 0, 4},
                                                  {8, 6, 4, 0, 8, 4},
                                                  {12, 4, 4, 0, 4, 4},
                                                  {12, 4, 4, 0, 12, 4, 4},
                                                  {4, 2, 4, 4, 4, 4, 6},
                                                  {8, 2, 4, 4, 12, 4, 6}}};

// clang-format off
constexpr Layout kLayouts[] = {
    {{"Q8_0", 32, 34, 32, {-127, 127}}, {0}, {{{2, 8, 32}}}},
    {{"Q4_0", 32, 18, 32, {-8, 7, 8}}, {0}, {{{2, 4, 16}}}},
    {{"Q4_1", 32, 20, 32, {0, 15}}, {0, 2}, {{{4, 4, 16}}}},
    {{"Q5_0", 32, 22, 32, {-16, 15, 16}}, {0}, {{{6, 4, 16}, {2, 1, 1, 4}}}},
    {{"Q5_1", 32, 24, 32, {0, 31}}, {0, 2}, {{{8, 4, 16}, {4, 1, 1, 4}}}},
    {{"Q2_K", 256, 84, 16, {0, 3}, {0, 15}}, {80, 82}, {{{16, 2, 32}}}, {{{0, 4, 16}}}},
    {{"Q3_K", 256, 110, 16, {-4, 3, 4}, {-32, 31, 32}}, {108}, {{{32, 2, 32}, {0, 1, 32, 2}}},
     {{{96, 4, 8}, {104, 2, 4, 4}}}},
    {{"Q4_K", 256, 144, 32, {0, 15}, {0, 63}}, {0, 2}, {{{16, 4, 32}}}, kSixBitFactors},
    {{"Q5_K", 256, 176, 32, {0, 31}, {0, 63}}, {0, 2}, {{{48, 4, 32}, {16, 1, 32, 4}}},
     kSixBitFactors},
    {{"Q6_K", 256, 210, 16, {-32, 31, 32}, {-128, 127}}, {208}, {{{0, 4, 64}, {128, 2, 32, 4}}},
     {{{192, 8, 16}}}},
};
// clang-format on

// Copies a field's bits into `to`: from the numbers to the block if it `packs`, or else back.
template <bool packs, Field field, size_t all>
void move_field(const uint8_t* __restrict from, uint8_t* __restrict to) {
  constexpr size_t count = field.count ? field.count : all;
  constexpr uint64_t kOnes = 0x0101010101010101;
  if constexpr (field.bits == 1 && field.run == 1) {
    // One multiplication gathers a bit from each of eight bytes, or spreads eight bits.
    static_assert(count == 32);
    if constexpr (packs) {
      const auto eight = [from](size_t i) {
        return (load<uint64_t>(from + i) & kOnes << field.shift) *
                   (0x0102040810204080 >> field.shift) >>
               56 << i;
      };
      store(to + field.offset, static_cast<uint32_t>(eight(0) | eight(8) | eight(16) | eight(24)));
    } else {
      for (size_t i = 0; i < count / 8; ++i) {
        const uint64_t spread = (from[field.offset + i] * kOnes & 0x8040201008040201) + 127 * kOnes;
        store(to + 8 * i, load<uint64_t>(to + 8 * i) | (spread >> 7 & kOnes) << field.shift);
      }
    }
  } else if constexpr (field.bits > 0) {
    constexpr size_t layers = std::min(8 / field.bits, count / field.run);
    constexpr unsigned mask = (1 << field.bits) - 1;
    for (size_t row = 0; row < count / field.run / layers; ++row) {
      for (size_t i = 0; i < field.run; ++i) {
        for (size_t layer = 0; layer < layers; ++layer) {
          const size_t byte = field.offset + row * field.run + i,
                       bit = field.start + layer * field.bits,
                       number = field.first + (row * layers + layer) * field.run + i;
          if constexpr (packs) {
            to[byte] |= static_cast<uint8_t>((from[number] >> field.shift & mask) << bit);
          } else {
            to[number] |= static_cast<uint8_t>((from[byte] >> bit & mask) << field.shift);
          }
        }
      }
    }
  }
}

template <bool packs, auto fields, size_t all, size_t k = 0>
void move_fields(const uint8_t* from, uint8_t* to) {
  move_field<packs, fields[k], all>(from, to);
  if constexpr (k + 1 < fields.size()) move_fields<packs, fields, all, k + 1>(from, to);
}

template <size_t index>
void unpack(const uint8_t* blocks, size_t count, BlockNumbers& numbers) {
  constexpr Layout layout = kLayouts[index];
  constexpr size_t values = layout.type.values, factors = layout.type.factor_count();
  std::fill_n(numbers.codes, count * values, 0);
  std::fill_n(numbers.factors, count * factors, 0);
  for (size_t b = 0; b < count; ++b, blocks += layout.type.bytes) {
    for (size_t k = 0; k < layout.type.float16_count(); ++k)
      numbers.float16s[k][b] = load<uint16_t>(blocks + layout.float16s[k]);
    move_fields<false, layout.codes, values>(blocks, numbers.codes + b * values);
    move_fields<false, layout.factors, factors>(blocks, numbers.factors + b * factors);
  }
}

template <size_t index>
void pack(const BlockNumbers& numbers, size_t count, uint8_t* blocks) {
  constexpr Layout layout = kLayouts[index];
  constexpr size_t values = layout.type.values, factors = layout.type.factor_count();
  std::fill_n(blocks, count * layout.type.bytes, 0);
  for (size_t b = 0; b < count; ++b, blocks += layout.type.bytes) {
    move_fields<true, layout.codes, values>(numbers.codes + b * values, blocks);
    move_fields<true, layout.factors, factors>(numbers.factors + b * factors, blocks);
    for (size_t k = 0; k < layout.type.float16_count(); ++k)
      store(blocks + layout.float16s[k], numbers.float16s[k][b]);
  }
}

template <size_t... index>
constexpr auto with_functions(std::index_sequence<index...>) {
  std::array types{kLayouts[index].type...};
  ((types[index].unpack = unpack<index>, types[index].pack = pack<index>), ...);
  return types;
}

constexpr auto kTypes = with_functions(std::make_index_sequence<std::size(kLayouts)>());

}  // namespace

std::span<const BlockType> block_types() { return kTypes; }

}  // namespace hptio
