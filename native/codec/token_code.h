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
  // For the decoding kernel: `tables() << precision()` of them.
  std::unique_ptr<uint32_t[]> slots() const;

 private:
  TokenCode(std::vector<uint8_t> grades, int precision);

  // Frequencies as they are stored, with four significant bits.
  std::vector<uint8_t> grades_;
  std::vector<uint16_t> frequencies_;
  int precision_;
};

}  // namespace hptio
