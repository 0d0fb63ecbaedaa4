// Decodes tokens and their residuals. The 32 lanes of the format's rANS are those of a warp.
#pragma once

#include "planes.cuh"

constexpr unsigned kMostTables = 16, kLeastState = 1 << 16, kMostMantissaBits = 12;

// The first slot of each token, and the end of the last. The token of each slot is in `symbols`.
__shared__ uint16_t starts[kMostTables][257];
__shared__ uint32_t states[kWarp];

struct Tables {
  unsigned count, precision;
};

// Reads the frequency tables into `starts` and `symbols`. Each thread takes one token.
inline Tables read_tables(Reader& input) {
  const unsigned count = input.read(1), precision = input.read(1), token = threadIdx.x;
  if (!input.expect(count >= 1 && count <= kMostTables && precision >= 9 && precision <= 11))
    return {};
  decode_plane(input, 256 * count);
  for (unsigned table = 0, slots = 1 << precision; input.ok && table < count; ++table) {
    const unsigned grade = symbol_at(256 * table + token);
    // Whatever is beyond 8 × 2^9 is too large for any table.
    const unsigned frequency = grade < 8 ? grade : (8 + grade % 8) << std::min(grade / 8 - 1, 9u);
    // The bits from 22 on count the tokens that take the rest.
    const Sums sums = sum_in_block(grade == 255 ? 1 << 22 : frequency);
    const unsigned rest = slots - (sums.total - (1 << 22));
    input.expect(sums.total >> 22 == 1 && sums.total % (1 << 22) < slots);
    starts[table][token] = sums.before % (1 << 22) + (sums.before >> 22) * rest;
    if (token == 0) starts[table][256] = slots;
  }
  __syncthreads();
  for (unsigned table = 0; input.ok && table < count; ++table) {
    for (unsigned slot = starts[table][token], end = starts[table][token + 1]; slot < end; ++slot)
      symbols[table << precision | slot] = token;
  }
  __syncthreads();
  return {count, precision};
}

// The raw bits that complete tokens. Past their end it reads zeros, and `is_used_up` is then false.
struct ExtraBits {
  Reader bytes;
  bool is_rans;
  unsigned used = 0;

  // The number of extra bits of a token. The constants have a hex digit for each band from 8 on.
  unsigned count_of(unsigned token) const {
    return token < 128 ? 9 : (is_rans ? 0x02345577 : 0x02345677) >> (token / 16 - 8) * 4 & 15;
  }
  uint16_t residual(unsigned token, unsigned bits_ahead) const {
    const unsigned band = token / 16, count = count_of(token), first = used + bits_ahead;
    const bool flips_sign = is_rans ? band == 9 || band == 11 : band == 8;
    const unsigned middle = band < 8 ? 8192 * band : flips_sign ? 32768 : 0;
    const unsigned bits = first + count <= 8 * bytes.left ? bits_at(bytes.at, first, count) : 0;
    return middle + ((token % 16 - 8) << count) + bits % (1 << count);
  }
  bool is_used_up() {
    bytes.take_bits(used);
    return !bytes.faults_at_end();
  }
};

// The rANS decoder, which only the first warp runs.
class Rans {
 public:
  Rans(Tables tables, const uint8_t* first_states, Reader words, ExtraBits extra)
      : tables_(tables), words_(words), extra_(extra) {
    states[threadIdx.x] = bits_at(first_states, 32 * threadIdx.x, 32);
  }

  // The next residuals, one for each lane that wants one, in the order of the lanes.
  uint16_t next(bool wanted, unsigned table) {
    const uint32_t below = (1u << threadIdx.x) - 1, wanting = __ballot_sync(kAllLanes, wanted);
    uint32_t& kept = states[(tokens_ + __popc(wanting & below)) % kWarp];
    __syncwarp();
    uint32_t state = kLeastState, token = 255;  // Which has no extra bits.
    if (wanted) {
      const unsigned slot = kept % (1 << tables_.precision);
      token = symbols[table << tables_.precision | slot];
      const unsigned start = starts[table][token], frequency = starts[table][token + 1] - start;
      state = frequency * (kept >> tables_.precision) + slot - start;
    }
    const uint32_t low = __ballot_sync(kAllLanes, state < kLeastState);
    if (state < kLeastState) {
      const unsigned at = used_ + 2 * __popc(low & below);
      state = state << 16 | (at + 2 <= words_.left ? bits_at(words_.at + at, 0, 16) : 0);
    }
    if (wanted) kept = state;
    tokens_ += __popc(wanting), used_ += 2 * __popc(low);
    // Four votes, which need not wait for each other as the shuffles of a prefix sum do.
    Sums bits{};
    for (unsigned j = 0, count = extra_.count_of(token); j < 4; ++j) {
      const uint32_t votes = __ballot_sync(kAllLanes, count >> j & 1);
      bits.before += __popc(votes & below) << j, bits.total += __popc(votes) << j;
    }
    const uint16_t residual = extra_.residual(token, bits.before);
    extra_.used += bits.total;
    return residual;
  }

  bool is_used_up() {
    __syncwarp();
    return states[threadIdx.x] == kLeastState && used_ == words_.left && extra_.is_used_up();
  }

 private:
  Tables tables_;
  Reader words_;
  ExtraBits extra_;
  unsigned tokens_ = 0, used_ = 0;
};

// Reads states, words and extra bits, and lets the first warp `use` them, which returns success.
template <class Use>
void with_rans(Reader& input, Tables tables, Use use) {
  const uint8_t* const first_states = input.take(4 * kWarp);
  const Reader words = input.take_sized(), extra = input.take_sized();
  bool ok = true;
  if (input.ok && threadIdx.x < kWarp) {
    Rans rans(tables, first_states, words, {extra, true});
    ok = use(rans) && rans.is_used_up();
  }
  input.expect(!__syncthreads_or(!ok));
}
