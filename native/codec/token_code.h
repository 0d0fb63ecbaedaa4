// The frequencies of the tokens, in a table for each context, and rANS with them.
#pragma once

#include <memory>
#include <vector>

#include "codec/reader.h"
#include "kernels/tokens.h"

namespace hptio {

class TokenCode {
 public:
  static constexpr size_t kMostTables = 16;
  static constexpr int kLeastPrecision = 9;

  // A symbol is a token in its table: table * kTokens + token. There is a count for each.
  static TokenCode fit(std::span<const uint32_t> counts, int precision);
  static TokenCode read(Reader& input);
  void write(Output& out) const;

  int tables() const { return static_cast<int>(grades_.size() / kTokens); }
  int precision() const { return precision_; }

  // The lanes' states, the size of their words, and the words.
  void encode(std::span<const uint16_t> symbols, Output& out) const;
  // The same with one table, for the token that each byte stands for.
  void encode(Bytes bytes, const std::array<uint8_t, kTokens>& token_of, Output& out) const;
  // For the decoding kernel: `tables() << precision()` of them.
  std::unique_ptr<uint32_t[]> slots() const;

 private:
  TokenCode(std::vector<uint8_t> grades, int precision);
  std::vector<uint32_t> steps() const;

  // Frequencies as they are stored, with four significant bits.
  std::vector<uint8_t> grades_;
  std::vector<uint16_t> frequencies_;
  int precision_;
};

// Reads what TokenCode's `write` and then `encode` wrote, for a code with that many tables.
class TokenReader {
 public:
  TokenReader(Reader& input, int tables);

  int precision() const { return precision_; }
  // `tables` are shifted left by the precision. Only the last `n` need not be a multiple of kLanes.
  void read(const uint16_t* tables, size_t n, uint8_t* tokens) {
    token_kernels().decode(lanes_, slots_.get(), precision_, tables, n, tokens);
  }
  void expect_end() const;

 private:
  int precision_;
  std::unique_ptr<uint32_t[]> slots_;
  RansStream lanes_;
};

}  // namespace hptio
