// The portable token kernels, which the others must match byte for byte.
#include "kernels/tokens.h"

#include <algorithm>

#include "kernels/isa.h"

namespace hptio {
namespace scalar {
namespace {

// Loads a value, with zeros for what lies past the end.
template <class T>
T load_padded(Bytes bytes, size_t at) {
  if (at + sizeof(T) <= bytes.size()) return load<T>(&bytes[at]);
  T value = 0;
  if (at < bytes.size()) std::memcpy(&value, &bytes[at], bytes.size() - at);
  return value;
}

float measure(MagnitudeRange range, const uint8_t* tops, const uint8_t* bases, size_t n, float* row,
              float* columns) {
  magnitudes_of(range, tops, bases, n, row);
  return add_to_columns(row, n, columns);
}

void predict(const RowSegment& original, const TableChoice& original_choice, uint16_t* tables,
             uint8_t* predicted) {
  // No store can change these copies, so the loop can be vectorised.
  const auto [segment, choice] = std::pair(original, original_choice);
  for (size_t i = 0; i < segment.n; ++i) {
    const auto scale = static_cast<int16_t>(segment.row_term + segment.column_terms[i]);
    tables[i] = static_cast<uint16_t>(std::min(scale & 3, choice.last_table) << choice.stride_bits);
    store(predicted + 2 * i, static_cast<uint16_t>(scale >> 2 << choice.mantissa_bits));
  }
}

int table_over_base(const RowSegment& segment, const TableChoice& choice, const uint8_t* bases,
                    size_t i) {
  const auto scale = static_cast<int16_t>(segment.row_term + segment.column_terms[i]);
  const int exponent = (load<uint16_t>(bases + 2 * i) & 0x7FFF) >> choice.mantissa_bits;
  return std::min(std::max(exponent - (scale >> 2), 0), choice.last_table) << choice.stride_bits;
}

void classify(const RowSegment& original, const TableChoice& original_choice, const uint8_t* bases,
              uint16_t* tables) {
  const auto [segment, choice] = std::pair(original, original_choice);
  for (size_t i = 0; i < segment.n; ++i)
    tables[i] = static_cast<uint16_t>(table_over_base(segment, choice, bases, i));
}

void restore_tokens(const RowSegment& original, const TableChoice& original_choice,
                    const uint8_t* bases, const uint8_t* symbols, uint8_t* tokens) {
  const auto [segment, choice] = std::pair(original, original_choice);
  for (size_t i = 0; i < segment.n; ++i)
    tokens[i] = static_cast<uint8_t>(symbols[i] + table_over_base(segment, choice, bases, i));
}

void tokenise(const BandChoice& original_choice, const uint8_t* tops, const uint8_t* predicted,
              size_t n, uint16_t* symbols, BitWriter& original) {
  auto [choice, extra] = std::pair(original_choice, original);
  for (size_t i = 0; i < n; ++i) {
    const auto residual =
        static_cast<uint16_t>(load<uint16_t>(tops + 2 * i) - load<uint16_t>(predicted + 2 * i));
    const unsigned coarse = (residual + 0x1000) >> 13 & 7;
    const unsigned distance = (residual ^ -(residual >> 14 & 1)) & 0x3FFF;
    const unsigned finest =
        distance < kNear ? choice.finest[2 * coarse + std::bit_width(distance / 8)] : coarse;
    const unsigned band = std::min<unsigned>(finest, choice.last_band + symbols[i] / kTokens);
    const unsigned count = choice.bands.bits.low[band];
    symbols[i] |= static_cast<uint16_t>(band << 4 | ((residual >> count) + 8) % 16);
    extra.put(residual & ((1u << count) - 1), count);
  }
  original = extra;
}

uint8_t* encode(RansStates& states, const uint32_t* entries, int precision, const uint16_t* symbols,
                size_t n, uint8_t* end) {
  for (size_t i = n; i-- > 0;) {
    const uint32_t start = entries[symbols[i]] >> 16, frequency = entries[symbols[i]] & 0xFFFF;
    uint32_t state = states[i % kLanes];
    const uint32_t is_full = state >> (32 - precision) >= frequency;
    store(end - 2, static_cast<uint16_t>(state));
    end -= 2 * is_full;
    state >>= 16 * is_full;
    states[i % kLanes] = (state / frequency << precision) + state % frequency + start;
  }
  return end;
}

void decode(RansStream& stream, const uint32_t* slots, int precision, const uint16_t* tables,
            size_t n, uint8_t* tokens) {
  auto [states, words, used] = stream;
  for (size_t i = 0; i < n; ++i) {
    uint32_t& state = states[i % kLanes];
    const uint32_t slot = slots[tables[i] + (state & ((1u << precision) - 1))];
    tokens[i] = static_cast<uint8_t>(slot >> 12);
    state = (slot & 0xFFF) * (state >> precision) + (slot >> 20);
    // Refills the state by arithmetic, since a branch here could not be predicted.
    const uint32_t is_low = state < kMinState;
    state = state << 16 * is_low | load_padded<uint16_t>(words, used) * is_low;
    used += 2 * is_low;
  }
  stream = {states, words, used};
}

void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  auto [bands, bytes, used] = extra;
  for (size_t i = 0; i < n; ++i) {
    const unsigned count = bands.extra_bits(tokens[i]);
    const uint32_t bits = load_padded<uint16_t>(bytes, used / 8) >> used % 8 & ((1u << count) - 1);
    store(tops + 2 * i, static_cast<uint16_t>(load<uint16_t>(predicted + 2 * i) +
                                              bands.lowest_residual(tokens[i]) + bits));
    used += count;
  }
  extra.used_bits = used;
}

}  // namespace

const TokenKernels kTokenKernels = {measure,  predict, classify, restore_tokens,
                                    tokenise, encode,  decode,   expand};

}  // namespace scalar

const TokenKernels& token_kernels() {
#if defined(__x86_64__)
  if (may_use(Isa::kAvx2))
    return uses_gathers() ? avx2::kGatheringTokenKernels : avx2::kTokenKernels;
#elif defined(__aarch64__)
  static const TokenKernels with_neon = neon::with_own_kernels(scalar::kTokenKernels);
  if (may_use(Isa::kNeon)) return with_neon;
#endif
  return scalar::kTokenKernels;
}

}  // namespace hptio
