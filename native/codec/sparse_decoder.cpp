#include <algorithm>

#include "codec/modelled.h"
#include "codec/per_thread.h"
#include "codec/sparse.h"
#include "codec/token_code.h"
#include "kernels/pick.h"

namespace hptio {
namespace {

struct StripBuffers {
  alignas(64) uint16_t words[kSparseStrip + kPickSlack];
  alignas(64) uint16_t places[kSparseStrip + kPickSlack];
  alignas(64) uint16_t tables[kSparseStrip];
  alignas(64) uint8_t tokens[kSparseStrip];
};

class SparseDecoder {
 public:
  SparseDecoder(const TokenCode& code, Reader& input, MutableBytes values)
      : slots_(code.slots()),
        precision_(code.precision()),
        lanes_{input.read<States>(), input.take_sized()},
        extra_{kRansBands, input.take_sized()},
        values_(values) {}

  void change_small(const SmallValues& small) {
    for (size_t at = 0; at < values_.size(); at += 2 * kSparseStrip) {
      uint8_t* const strip = &values_[at];
      const size_t count = std::min(kSparseStrip, (values_.size() - at) / 2);
      const size_t n = pick_small(strip, count, small.limit(), buffers_.words, buffers_.places);
      small.classify(buffers_.words, n, precision_, buffers_.tables);
      add_residuals(n);
      const uint16_t *const places = buffers_.places, *const words = buffers_.words;
#pragma GCC unroll 4
      for (size_t i = 0; i < n; ++i) store(strip + 2 * size_t{places[i]}, words[i]);
    }
  }

  void change_listed(size_t left) {
    const MutableBytes values = values_;
    const uint16_t* const pairs = buffers_.words;
    for (size_t at = 0, n; left > 0; left -= n) {
      n = std::min(left, kSparseStrip / 2);
      for (size_t i = 0; i < 2 * n; ++i)
        buffers_.tables[i] = static_cast<uint16_t>(i % 2 ? kChangeTable << precision_ : kGapTable);
      std::fill_n(buffers_.words, 2 * n, 0);
      add_residuals(2 * n);
      for (size_t i = 0; i < n; ++i, at += 2) {
        at += 2 * size_t{pairs[2 * i]};
        if (at >= values.size()) throw DecodeError("a change lies outside its chunk");
        store(&values[at], static_cast<uint16_t>(load<uint16_t>(&values[at]) + pairs[2 * i + 1]));
      }
    }
  }

  void expect_end() const {
    if (lanes_.used_bytes != lanes_.words.size() ||
        ceil_div(extra_.used_bits, 8) != extra_.bytes.size() ||
        std::ranges::count(lanes_.states, kLeastState) != kLanes)
      throw DecodeError("the tokens do not end with their data");
    expect_zero_fill(extra_.bytes, extra_.used_bits);
  }

 private:
  // The next `n`, from the buffers' tables and to their words.
  void add_residuals(size_t n) {
    kernels_.decode(lanes_, slots_.get(), precision_, buffers_.tables, n, buffers_.tokens);
    // The kernel always starts with its first lane.
    std::ranges::rotate(lanes_.states, lanes_.states.begin() + n % kLanes);
    uint8_t* const words = reinterpret_cast<uint8_t*>(buffers_.words);
    kernels_.expand(buffers_.tokens, n, extra_, words, words);
  }

  const TokenKernels& kernels_ = token_kernels();
  StripBuffers& buffers_ = of_this_thread<StripBuffers>();
  std::unique_ptr<uint32_t[]> slots_;
  int precision_;
  Lanes lanes_;
  ExtraBits extra_;
  MutableBytes values_;
};

}  // namespace

void SmallValues::classify(const uint16_t* __restrict bases, size_t n, int stride_bits,
                           uint16_t* __restrict tables_of) const {
  // All in 16 bits, and with products for shifts, so that the loop is vectorised at that width.
  const auto highest = static_cast<int16_t>(exponents - 1 + kFirstSmallTable);
  const auto last = static_cast<int16_t>(tables - 1);
  const auto per_octave = static_cast<uint16_t>(1 << (16 - mantissa_bits));
  const auto stride = static_cast<uint16_t>(1 << stride_bits);
  for (size_t i = 0; i < n; ++i) {
    const auto magnitude = static_cast<uint16_t>(bases[i] & 0x7FFF);
    const auto exponent = static_cast<int16_t>(uint32_t{magnitude} * per_octave >> 16);
    const int16_t table = std::min(static_cast<int16_t>(highest - exponent), last);
    tables_of[i] = static_cast<uint16_t>(table * stride);
  }
}

void decode_sparse(Bytes stored, MutableBytes values) {
  Reader input(stored);
  const int mantissa_bits = input.read<uint8_t>(), exponents = input.read<uint8_t>();
  const size_t listed = input.read<uint32_t>();
  const TokenCode code = TokenCode::read(input);
  if (values.size() % 2 != 0 || listed > values.size() / 2)
    throw DecodeError("the changes do not fit the chunk");
  if (mantissa_bits < 1 || mantissa_bits > kMostMantissaBits ||
      exponents << mantissa_bits > 0x7FFF || code.tables() < kFirstSmallTable + (exponents > 0))
    throw DecodeError("the small values have an impossible format");
  SparseDecoder decoder(code, input, values);
  input.expect_end();
  if (exponents > 0) decoder.change_small({mantissa_bits, exponents, code.tables()});
  decoder.change_listed(listed);
  decoder.expect_end();
}

}  // namespace hptio
