#include <algorithm>

#include "codec/modelled.h"
#include "codec/per_thread.h"
#include "codec/sparse.h"
#include "codec/token_code.h"
#include "kernels/filter.h"

namespace hptio {
namespace {

constexpr size_t kBatch = 8 * kLanes;

struct StripBuffers {
  alignas(64) uint16_t words[kSparseStrip + kFilterSlack];
  alignas(64) uint16_t places[kSparseStrip + kFilterSlack];
  alignas(64) uint16_t tables[kBatch];
  alignas(64) uint8_t tokens[kBatch];
};

// Vector kernels stop well before the end of the extra bits, and here there are hardly any.
std::vector<uint8_t> padded(Bytes bits) {
  std::vector<uint8_t> copy(bits.size() + 4096);
  std::ranges::copy(bits, copy.begin());
  return copy;
}

class SparseDecoder {
 public:
  SparseDecoder(const TokenCode& code, Reader& input, MutableBytes values)
      : slots_(code.slots()),
        precision_(code.precision()),
        lanes_{input.read<RansStates>(), input.take_sized()},
        stored_bits_(input.take_sized()),
        padded_bits_(padded(stored_bits_)),
        extra_{kRansBands, padded_bits_},
        values_(values) {}

  void change_small(const SmallValues& small) {
    for (size_t at = 0; at < values_.size(); at += 2 * kSparseStrip) {
      uint8_t* const strip = &values_[at];
      const size_t count = std::min(kSparseStrip, (values_.size() - at) / 2);
      const size_t found =
          filter_small(strip, count, small.limit(), buffers_.words, buffers_.places);
      const size_t next = std::min(2 * kSparseStrip, values_.size() - at - 2 * count);
      for (size_t first = 0, asked = 0; first < found; first += kBatch) {
        const size_t n = std::min(kBatch, found - first);
        // Picking waits for memory and decoding does not, so the next strip is fetched meanwhile.
        for (const size_t due = next * (first + n) / found; asked < due; asked += 64)
          __builtin_prefetch(strip + 2 * count + asked, 0, 2);
        uint16_t* const words = buffers_.words + first;
        const uint16_t* const places = buffers_.places + first;
        small.classify(words, n, precision_, buffers_.tables);
        add_residuals(words, n);
#pragma GCC unroll 8
        for (size_t i = 0; i < n; ++i) store(strip + 2 * size_t{places[i]}, words[i]);
      }
    }
  }

  void change_listed(size_t left, size_t gap_table) {
    const MutableBytes values = values_;
    uint16_t* const pairs = buffers_.words;
    for (size_t i = 0; i < kBatch; ++i)
      buffers_.tables[i] = static_cast<uint16_t>((gap_table + i % 2) << precision_);
    for (size_t at = 0, n; left > 0; left -= n) {
      n = std::min(left, kBatch / 2);
      std::fill_n(pairs, 2 * n, 0);
      add_residuals(pairs, 2 * n);
      for (size_t i = 0; i < n; ++i, at += 2) {
        at += 2 * size_t{pairs[2 * i]};
        if (at >= values.size()) throw DecodeError("a change lies outside its chunk");
        store(&values[at], static_cast<uint16_t>(load<uint16_t>(&values[at]) + pairs[2 * i + 1]));
      }
    }
  }

  void expect_end() const {
    if (lanes_.used_bytes != lanes_.words.size() ||
        ceil_div(extra_.used_bits, 8) != stored_bits_.size() ||
        std::ranges::count(lanes_.states, kLeastState) != kLanes)
      throw DecodeError("the tokens do not end with their data");
    expect_zero_fill(stored_bits_, extra_.used_bits);
  }

 private:
  // The next `n`, by the tables in the buffer.
  void add_residuals(uint16_t* to, size_t n) {
    kernels_.decode(lanes_, slots_.get(), precision_, buffers_.tables, n, buffers_.tokens);
    // The kernel always starts with its first lane.
    RansStates& states = lanes_.states;
    std::rotate(states.begin(), states.begin() + n % kLanes, states.end());
    uint8_t* const words = reinterpret_cast<uint8_t*>(to);
    kernels_.expand(buffers_.tokens, n, extra_, words, words);
  }

  const TokenKernels& kernels_ = token_kernels();
  StripBuffers& buffers_ = of_this_thread<StripBuffers>();
  std::unique_ptr<uint32_t[]> slots_;
  int precision_;
  RansStream lanes_;
  Bytes stored_bits_;
  std::vector<uint8_t> padded_bits_;
  ExtraBits extra_;
  MutableBytes values_;
};

}  // namespace

void SmallValues::classify(const uint16_t* bases, size_t n, int stride_bits,
                           uint16_t* tables_of) const {
  static uint8_t no_terms[kSparseStrip];  // Not const, to take no room in the library.
  token_kernels().classify({static_cast<uint16_t>(4 * (exponents - tables)), no_terms, n},
                           {mantissa_bits, tables - 1, stride_bits},
                           reinterpret_cast<const uint8_t*>(bases), tables_of);
}

void decode_sparse(Bytes stored, MutableBytes values) {
  Reader input(stored);
  const int mantissa_bits = input.read<uint8_t>(), exponents = input.read<uint8_t>();
  const size_t listed = input.read<uint32_t>();
  const TokenCode code = TokenCode::read(input);
  const int tables = code.tables() - kListTables;
  if (values.size() % 2 != 0 || listed > values.size() / 2)
    throw DecodeError("the changes do not fit the chunk");
  if (mantissa_bits < 1 || mantissa_bits > kMostMantissaBits ||
      exponents << mantissa_bits > 0x7FFF || tables < (exponents > 0))
    throw DecodeError("the small values have an impossible format");
  SparseDecoder decoder(code, input, values);
  input.expect_end();
  if (exponents > 0) decoder.change_small({mantissa_bits, exponents, tables});
  decoder.change_listed(listed, tables);
  decoder.expect_end();
}

}  // namespace hptio
