// The msgpack index of an .hpt file or of a manifest.
#include <vector>

#include "survey/msgpack.h"

namespace hptio {
namespace {

class Index {
 public:
  Index(Input& input, const Bounds& bounds, Survey& found)
      : input_(input), bounds_(bounds), found_(found), tree_(input, bounds, found) {}

  void survey() {
    for (uint64_t n = size_of(Token::map); n; --n) {
      const uint64_t key = word();
      if (key == hash_of("tree")) {
        tree_.finish(node(0));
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
  uint64_t word() { return tree_.text(size_of(Token::text)).hash; }

  void skip(Token next) {
    for (uint64_t left = 0;; --left, next = token()) {
      if (next.type != Token::scalar && next.type < Token::array) input_.skip(next.size);
      if (next.type >= Token::array) left += next.type == Token::map ? 2 * next.size : next.size;
      if (!left) return;
    }
  }

  void layout() {
    for (uint64_t n = size_of(Token::map); n; --n) {
      if (word() == hash_of("shape")) {
        tree_.note(next_shape(input_));
      } else {
        skip(token());
      }
    }
  }

  [[gnu::always_inline]] Value node(unsigned depth) {
    const Token next = token();
    if (next.type == Token::scalar) return next.value;
    if (next.type == Token::text || next.type == Token::bytes) return tree_.text(next.size);
    if (next.type != Token::array) throw Abandoned{};
    return composite(next.size, depth + 1);
  }

  Value composite(uint64_t parts, unsigned depth) {
    tree_.descend(depth);
    const uint64_t kind = word();
    // A record takes two levels here for one in the object that it came from.
    if (kind != hash_of("tensor")) found_.depth = std::max<uint64_t>(found_.depth, (depth - 1) / 2);
    const auto has = [parts](uint64_t expected) {
      if (parts != expected) throw Abandoned{};
    };
    switch (kind) {
      case hash_of("tensor"):
      case hash_of("complex"):
        has(2);
        skip(token());
        return kind == hash_of("tensor") ? tree_.tensor() : tree_.unique();
      case hash_of("int"):
        has(2);
        return tree_.long_integer(size_of(Token::bytes));
      case hash_of("list"):
      case hash_of("tuple"): {
        has(2);
        Value list{.hash = kEmptyTuple, .height = 1};
        for (uint64_t n = size_of(Token::array); n; --n) tree_.add_item(list, node(depth));
        return list;
      }
      case hash_of("set"):
      case hash_of("frozenset"): {
        has(2);
        Value set = tree_.container(Kind::set);
        for (uint64_t n = size_of(Token::array); n; --n) tree_.add_key(set, node(depth));
        return set;
      }
      case hash_of("dict"):
      case hash_of("ordereddict"):
      case hash_of("counter"):
      case hash_of("defaultdict"):
        has(4);
        return mapping(depth);
    }
    // A class's name, its value and its bases. An enum's value is paired with its name.
    has(4);
    skip(token());
    Value value = node(depth);
    skip(token());
    if (kind == hash_of("enum") && value.height) --value.height, value.entries = 0;
    value.hash = input_.position();
    return value;
  }

  Value mapping(unsigned depth) {
    Value result = tree_.container(Kind::mapping);
    // The keys all come before the values. Only long ones matter there.
    std::vector<std::pair<uint64_t, uint32_t>> long_names;
    const uint64_t count = size_of(Token::array);
    for (uint64_t at = 0; at < count; ++at) {
      const Value key = node(depth);
      tree_.add_key(result, key);
      if (key.length >= bounds_.free_name_length) long_names.emplace_back(at, key.length);
    }
    if (size_of(Token::array) != count) throw Abandoned{};
    auto name = long_names.begin();
    for (uint64_t at = 0; at < count; ++at) {
      const bool is_long = name != long_names.end() && name->first == at;
      tree_.add(result, node(depth), is_long ? name++->second : 0);
    }
    Value unnamed;
    tree_.add(unnamed, node(depth));
    result.height = std::max(result.height, unnamed.height);
    return result;
  }

  Input& input_;
  const Bounds& bounds_;
  Survey& found_;
  Tree tree_;
};

}  // namespace

void survey_hpt(Input& input, const Bounds& bounds, Survey& found) {
  Index(input, bounds, found).survey();
}

}  // namespace hptio
