// Codes tokens with rANS (range asymmetric numeral systems), by one of several frequency tables.
#pragma once

#include <memory>
#include <vector>

#include "codec/buffers.h"
#include "kernels/tokens.h"

namespace hptio {

// A set of frequency tables, each of which shares 2^precision slots among the tokens.
class RansCode {
 public:
  static constexpr size_t kMaxTables = 16;
  static constexpr int kMinPrecision = 9;

  // Builds the tables from a count for each symbol. A symbol is table * kTokens + token.
  static RansCode fit(std::span<const uint32_t> counts);
  static RansCode fit(std::span<const uint16_t> symbols, size_t tables);
  static RansCode read(ByteReader& input, size_t min_tables = 1, size_t max_tables = kMaxTables);
  void write(ByteWriter& out) const;

  int tables() const { return static_cast<int>(grades_.size() / kTokens); }
  int precision() const { return precision_; }

  // Writes the final states, and then the sized words.
  void encode(std::span<const uint16_t> symbols, ByteWriter& out) const;
  // Does the same with one table, for the token that each byte stands for.
  void encode(Bytes bytes, const std::array<uint8_t, kTokens>& token_of, ByteWriter& out) const;
  // Builds the decoding kernel's table, of `tables() << precision()` slots.
  std::unique_ptr<uint32_t[]> slots() const;

 private:
  RansCode(std::vector<uint8_t> grades, int precision);
  std::vector<uint32_t> encoder_entries() const;

  // Frequencies as they are stored: one byte each, with four significant bits.
  std::vector<uint8_t> grades_;
  std::vector<uint16_t> frequencies_;
  int precision_;
};

// Reads the states and words that RansCode::encode wrote.
RansStream read_stream(ByteReader& input);
// Checks that decoding has used up exactly a stream's words, or the extra bits.
void expect_used_up(const RansStream& stream);
void expect_used_up(Bytes extra_bits, size_t used_bits);

// Decodes the tokens that follow their code in the input.
class RansDecoder {
 public:
  RansDecoder(const RansCode& code, ByteReader& input)
      : precision_(code.precision()), slots_(code.slots()), stream_(read_stream(input)) {}

  int precision() const { return precision_; }
  // Decodes the next `n` tokens. `tables` are shifted left by the precision.
  void read(const uint16_t* tables, size_t n, uint8_t* tokens);
  void expect_end() const { expect_used_up(stream_); }

 private:
  const TokenKernels& kernels_ = token_kernels();
  int precision_;
  std::unique_ptr<uint32_t[]> slots_;
  RansStream stream_;
};

}  // namespace hptio
