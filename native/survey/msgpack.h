// msgpack, one token at a time.
#pragma once

#include "survey/tree.h"

namespace hptio {

struct Token {
  enum Type { scalar, text, bytes, extension, array, map } type;
  // Of what follows. An extension's code is counted.
  uint64_t size = 0;
  Value value = {};
};

[[gnu::always_inline]] inline Token next_token(Input& input) {
  const uint8_t first = input.byte();
  const auto sized = [&](uint8_t narrowest) { return input.big(1 << (first - narrowest)); };
  if (first < 0x80) return {Token::scalar, 0, {.hash = first, .kind = Kind::integer}};
  if (first >= 0xE0) return {Token::scalar, 0, signed_integer(static_cast<int8_t>(first))};
  if (first < 0xA0) return {first < 0x90 ? Token::map : Token::array, first & 15u};
  if (first < 0xC0) return {Token::text, first & 31u};
  if (first < 0xC4) return {Token::scalar, 0, {first < 0xC2 ? kNone : first & 1u}};
  if (first < 0xC7) return {Token::bytes, sized(0xC4)};
  if (first < 0xCA) return {Token::extension, sized(0xC7) + 1};
  if (first < 0xCC) {
    const uint64_t bits = sized(0xC8);
    const double value = first == 0xCA ? std::bit_cast<float>(static_cast<uint32_t>(bits))
                                       : std::bit_cast<double>(bits);
    return {Token::scalar, 0, number(value, input.position())};
  }
  if (first < 0xD0) return {Token::scalar, 0, integer(sized(0xCC), false)};
  if (first < 0xD4) {
    const unsigned unused = 64 - (8 << (first - 0xD0));
    return {Token::scalar, 0,
            signed_integer(static_cast<int64_t>(sized(0xD0) << unused) >> unused)};
  }
  if (first < 0xD9) return {Token::extension, (1u << (first - 0xD4)) + 1};
  if (first < 0xDC) return {Token::text, sized(0xD9)};
  return {first < 0xDE ? Token::array : Token::map, input.big(2 << (first & 1))};
}

inline uint64_t next_size(Input& input, Token::Type type) {
  const Token next = next_token(input);
  if (next.type != type) throw Abandoned{};
  return next.size;
}

inline Shape next_shape(Input& input) {
  Shape shape;
  for (uint64_t axes = next_size(input, Token::array); axes; --axes) {
    const Value length = next_token(input).value;
    if (!is_natural(length)) throw Abandoned{};
    shape.add(static_cast<double>(length.hash));
  }
  return shape;
}

}  // namespace hptio
