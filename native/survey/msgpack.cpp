// Surveys of the formats that use msgpack: .hpt and Flax.
#include <vector>

#include "survey/scanner.h"

namespace hptio {
namespace {

// The header of a msgpack value.
struct Token {
  enum Type { scalar, text, bytes, extension, array, map } type;
  // How many bytes, items or entries follow. An extension's code counts as a byte.
  uint64_t size = 0;
  Summary value = {};
};

// Reads the next header, and with it the value if that is a scalar.
[[gnu::always_inline]] inline Token next_token(SurveyInput& input) {
  const uint8_t first = input.byte();
  const auto sized = [&](uint8_t narrowest) { return input.big_endian(1 << (first - narrowest)); };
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
  return {first < 0xDE ? Token::array : Token::map, input.big_endian(2 << (first & 1))};
}

// Reads a header that must be of that type, and returns its size.
uint64_t next_size(SurveyInput& input, Token::Type type) {
  const Token next = next_token(input);
  if (next.type != type) throw StopSurvey{};
  return next.size;
}

Shape next_shape(SurveyInput& input) {
  Shape shape;
  for (uint64_t axes = next_size(input, Token::array); axes; --axes) {
    const Summary length = next_token(input).value;
    if (!is_natural(length)) throw StopSurvey{};
    shape.add(static_cast<double>(length.hash));
  }
  return shape;
}

// Scans the index of an .hpt file or of a manifest.
class HptScanner : Scanner {
 public:
  using Scanner::Scanner;

  void survey() {
    for (uint64_t n = size_of(Token::map); n; --n) {
      const uint64_t key = name_hash();
      if (key == hash_of("tree")) {
        finish(node(0));
      } else if (key == hash_of("layouts")) {
        for (uint64_t layouts = size_of(Token::array); layouts; --layouts) layout();
      } else if (key == hash_of("tensors")) {
        const Token table = token();
        if (table.type == Token::array) found_.tensors = std::max(found_.tensors, table.size);
        skip(table);
      } else {
        skip(token());
      }
    }
  }

 private:
  [[gnu::always_inline]] Token token() { return next_token(input_); }
  uint64_t size_of(Token::Type type) { return next_size(input_, type); }
  uint64_t name_hash() { return text(size_of(Token::text)).hash; }

  // Skips a value whose header has been read, with all that it holds.
  void skip(Token next) {
    for (uint64_t left = 0;; --left, next = token()) {
      if (next.type != Token::scalar && next.type < Token::array) input_.skip(next.size);
      if (next.type >= Token::array) left += next.type == Token::map ? 2 * next.size : next.size;
      if (!left) return;
    }
  }

  void layout() {
    for (uint64_t n = size_of(Token::map); n; --n) {
      if (name_hash() == hash_of("shape")) {
        record_shape(next_shape(input_));
      } else {
        skip(token());
      }
    }
  }

  [[gnu::always_inline]] Summary node(unsigned depth) {
    const Token next = token();
    if (next.type == Token::scalar) return next.value;
    if (next.type == Token::text || next.type == Token::bytes) return text(next.size);
    if (next.type != Token::array) throw StopSurvey{};
    return composite(next.size, depth + 1);
  }

  // Scans a node of the tree that is an array: its kind, and then its parts.
  Summary composite(uint64_t parts, unsigned depth) {
    check_depth(depth);
    const uint64_t kind = name_hash();
    // A record takes two levels here for one in the object that it came from.
    if (kind != hash_of("tensor")) found_.depth = std::max<uint64_t>(found_.depth, (depth - 1) / 2);
    const auto expect_parts = [parts](uint64_t expected) {
      if (parts != expected) throw StopSurvey{};
    };
    switch (kind) {
      case hash_of("tensor"):
      case hash_of("complex"):
        expect_parts(2);
        skip(token());
        return kind == hash_of("tensor") ? tensor() : unique();
      case hash_of("int"):
        expect_parts(2);
        return long_integer(size_of(Token::bytes));
      case hash_of("list"):
      case hash_of("tuple"): {
        expect_parts(2);
        Summary list{.hash = kEmptyTuple, .height = 1};
        for (uint64_t n = size_of(Token::array); n; --n) add_item(list, node(depth));
        return list;
      }
      case hash_of("set"):
      case hash_of("frozenset"): {
        expect_parts(2);
        Summary set = container(Kind::set);
        for (uint64_t n = size_of(Token::array); n; --n) add_key(set, node(depth));
        return set;
      }
      case hash_of("dict"):
      case hash_of("ordereddict"):
      case hash_of("counter"):
      case hash_of("defaultdict"):
        expect_parts(4);
        return mapping(depth);
    }
    // Any other kind has a class's name, its value and its bases. An enum's value is paired with
    // its name.
    expect_parts(4);
    skip(token());
    Summary value = node(depth);
    skip(token());
    if (kind == hash_of("enum") && value.height) {
      --value.height;
      value.entries = 0;
    }
    value.hash = input_.position();
    return value;
  }

  Summary mapping(unsigned depth) {
    Summary result = container(Kind::mapping);
    // The keys all come before the values. Only long ones matter there.
    std::vector<std::pair<uint64_t, uint32_t>> long_names;
    const uint64_t count = size_of(Token::array);
    for (uint64_t at = 0; at < count; ++at) {
      const Summary key = node(depth);
      add_key(result, key);
      if (key.length >= limits_.free_name_length) long_names.emplace_back(at, key.length);
    }
    if (size_of(Token::array) != count) throw StopSurvey{};
    auto name = long_names.begin();
    for (uint64_t at = 0; at < count; ++at) {
      const bool is_long = name != long_names.end() && name->first == at;
      add(result, node(depth), is_long ? name++->second : 0);
    }
    Summary unnamed;
    add(unnamed, node(depth));
    result.height = std::max(result.height, unnamed.height);
    return result;
  }
};

}  // namespace

void survey_hpt(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  HptScanner(input, limits, found).survey();
}

namespace {

constexpr uint8_t kArray = 1;

// Scans Flax's tree, whose arrays are extension values.
class FlaxScanner : Scanner {
 public:
  using Scanner::Scanner;

  // Scans the items of an array, or the entries of a map.
  void items(uint64_t count, bool has_keys, unsigned depth, uint64_t name_length) {
    if (count > input_.left()) throw StopSurvey{};
    found_.depth = std::max<uint64_t>(found_.depth, depth);
    check_depth(depth);
    if (name_length > limits_.free_name_length)
      found_.repeated_names += count * (name_length - limits_.free_name_length);
    for (; count; --count) {
      const uint64_t inner_length = name_length + 1 + (has_keys ? key_length() : 0);
      const Token next = next_token(input_);
      if (next.type >= Token::array) {
        items(next.size, next.type == Token::map, depth + 1, depth ? inner_length : 0);
      } else if (next.type == Token::extension) {
        extension(next.size);
      } else {
        input_.skip(next.size);
      }
    }
  }

 private:
  uint64_t key_length() {
    const Token key = next_token(input_);
    if (key.type > Token::bytes) throw StopSurvey{};
    return text(key.size).length;
  }

  void extension(uint64_t size) {
    const uint64_t end = input_.position() + size;
    if (input_.byte() == kArray && next_size(input_, Token::array)) {
      record_shape(next_shape(input_));
      ++found_.tensors;
    }
    input_.skip_data(end - input_.position());
  }
};

}  // namespace

void survey_flax(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  FlaxScanner(input, limits, found).items(1, false, 0, 0);
}

}  // namespace hptio
