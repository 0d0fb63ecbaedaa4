// The totals of a tree, which are all that is kept of each value in it.
#pragma once

#include <deque>
#include <string_view>

#include "survey/survey.h"

namespace hptio {

enum class Kind : uint8_t {
  other,
  integer,
  long_integer,  // Or a tuple that holds one.
  text,
  list,
  mapping,
  set,
  // Only in a pickle.
  global,
  storage,
  tensor,
};

// Counts saturate.
struct Value {
  // Python's, but for text. That of an integer below 2^61 is its value.
  uint64_t hash = 0;
  uint32_t values = 1, tensors = 0, entries = 0, repeated_names = 0;
  // The characters of a text. A pickle has other uses for it.
  uint32_t length = 0;
  uint8_t height = 0;
  Kind kind = Kind::other;
  // Whether it is or holds something that a pickle makes by a call. It may then be no key.
  bool is_opaque = false;
};

inline constexpr uint64_t kEmptyText = 0xCBF29CE484222325, kNone = 0xFCA86420;

constexpr uint64_t hash_next(uint64_t hash, uint8_t byte) { return (hash ^ byte) * 0x100000001B3; }

constexpr uint64_t hash_of(std::string_view text) {
  uint64_t hash = kEmptyText;
  for (char c : text) hash = hash_next(hash, c);
  return hash;
}

constexpr uint32_t saturated(uint64_t count) { return std::min<uint64_t>(count, UINT32_MAX); }

// As CPython combines the hashes of a tuple's items, but for a constant.
constexpr uint64_t combine(uint64_t hash, uint64_t item) {
  return std::rotl(hash + item * 14029467366897019727u, 31) * 11400714785074694791u;
}
inline constexpr uint64_t kEmptyTuple = 2870177450012600261;

// CPython hashes a number to its residue.
constexpr uint64_t kModulus = (uint64_t{1} << 61) - 1;

inline uint64_t signed_hash(uint64_t residue, bool negative) {
  return !negative ? residue : residue == 1 ? -2 : -residue;
}

inline Value integer(uint64_t magnitude, bool negative) {
  return {.hash = signed_hash(magnitude % kModulus, negative), .kind = Kind::integer};
}

inline Value signed_integer(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  return integer(value < 0 ? -bits : bits, value < 0);
}

Value number(double value, uint64_t place);

inline bool is_natural(const Value& value) {
  return value.kind == Kind::integer && !(value.hash >> 63);
}

// The lengths of a shape, one by one.
struct Shape {
  uint64_t rank = 0;
  double elements = 1;

  void add(double length) {
    ++rank;
    elements *= std::max(length, 1.0);
  }
};

class Tree {
 public:
  Tree(Input& input, const Bounds& bounds, Survey& found, bool has_blobs = false)
      : input_(input), bounds_(bounds), found_(found), has_blobs_(has_blobs) {}

  // A value that equals no other.
  Value unique(Kind kind = Kind::other) const { return {.hash = input_.position(), .kind = kind}; }
  Value container(Kind kind) const {
    return {.hash = input_.position(), .height = 1, .kind = kind};
  }
  Value opaque(Kind kind = Kind::other) const {
    return {.hash = input_.position(), .kind = kind, .is_opaque = true};
  }
  Value tensor() const {
    return {.hash = input_.position(), .tensors = 1, .kind = Kind::tensor, .is_opaque = true};
  }

  // These read so many bytes: UTF-8, and two's complement.
  Value text(uint64_t size) {
    // Longer texts are not read.
    constexpr uint64_t kLongText = 1024;
    Value value = unique(Kind::text);
    if (size >= kLongText) {
      has_blobs_ ? input_.pass_over(size) : input_.skip(size);
      value.length = saturated(size / 4);
      return value;
    }
    value.hash = kEmptyText;
    for (uint64_t i = 0; i < size; ++i) {
      const uint8_t byte = input_.byte();
      value.hash = hash_next(value.hash, byte);
      value.length += byte >> 6 != 2;
    }
    return value;
  }
  Value long_integer(uint64_t size);

  void add(Value& parent, const Value& child, uint32_t name_length = 0) const {
    const uint64_t prefix = uint64_t{name_length} + 1, free = bounds_.free_name_length;
    const uint64_t repeats = prefix > free ? saturated((prefix - free) * child.entries) : 0;
    parent.repeated_names = saturated(repeats + parent.repeated_names + child.repeated_names);
    parent.values = saturated(uint64_t{parent.values} + child.values);
    parent.tensors = saturated(uint64_t{parent.tensors} + child.tensors);
    parent.entries = saturated(uint64_t{parent.entries} + child.entries + 1);
    parent.height = std::clamp<int>(child.height + 1, parent.height, UINT8_MAX);
  }
  // To a tuple, which has a hash.
  void add_item(Value& tuple, const Value& item) const {
    add(tuple, item);
    tuple.hash = combine(tuple.hash, item.hash);
    tuple.is_opaque |= item.is_opaque;
    if (item.kind == Kind::long_integer) tuple.kind = item.kind;
  }
  // To a mapping or a set.
  void add_key(Value& parent, const Value& key);
  void note(const Shape& shape);
  // Before each level of recursion.
  void descend(unsigned depth);
  void finish(const Value& root);

 private:
  Input& input_;
  const Bounds& bounds_;
  Survey& found_;
  // Whether a long text may be an array, and so no part of the index.
  bool has_blobs_;
  // Of each key's hash together with its container.
  std::deque<uint32_t> fingerprints_;
};

}  // namespace hptio
