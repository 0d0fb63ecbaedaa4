// The base of each format's scanner. Instead of the tree of values that an index describes, it
// keeps only a summary of each value: totals, and the hash that Python would give it.
#pragma once

#include <deque>
#include <string_view>

#include "survey/survey.h"

namespace hptio {

// What a value is.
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

// The summary of a value and all that it holds. Its counts saturate.
struct Summary {
  // Python's hash, except for text. That of an integer below 2^61 is its value.
  uint64_t hash = 0;
  uint32_t values = 1, tensors = 0, entries = 0, repeated_names = 0;
  // The number of characters of a text. pickle.cpp has other uses for it.
  uint32_t length = 0;
  uint8_t height = 0;
  Kind kind = Kind::other;
  // Whether it is or holds something that a pickle makes by a call, and so has no known hash.
  bool is_opaque = false;
};

inline constexpr uint64_t kEmptyText = 0xCBF29CE484222325, kNone = 0xFCA86420;

// These hash text with FNV-1a, so that names can be compared without being kept.
constexpr uint64_t hash_next(uint64_t hash, uint8_t byte) { return (hash ^ byte) * 0x100000001B3; }

constexpr uint64_t hash_of(std::string_view text) {
  uint64_t hash = kEmptyText;
  for (char c : text) hash = hash_next(hash, c);
  return hash;
}

constexpr uint32_t saturated(uint64_t count) { return std::min<uint64_t>(count, UINT32_MAX); }

// Adds an item to the hash of a tuple, as CPython does but for a constant.
constexpr uint64_t combine(uint64_t hash, uint64_t item) {
  return std::rotl(hash + item * 14029467366897019727u, 31) * 11400714785074694791u;
}
inline constexpr uint64_t kEmptyTuple = 2870177450012600261;

// CPython hashes a number to its residue modulo this.
constexpr uint64_t kModulus = (uint64_t{1} << 61) - 1;

inline uint64_t signed_hash(uint64_t residue, bool negative) {
  return !negative ? residue : residue == 1 ? -2 : -residue;
}

inline Summary integer(uint64_t magnitude, bool negative) {
  return {.hash = signed_hash(magnitude % kModulus, negative), .kind = Kind::integer};
}

inline Summary signed_integer(int64_t value) {
  const auto bits = static_cast<uint64_t>(value);
  return integer(value < 0 ? -bits : bits, value < 0);
}

// Summarises a float. One that is not finite gets the hash `place`, and so equals no other.
Summary number(double value, uint64_t place);

inline bool is_natural(const Summary& value) {
  return value.kind == Kind::integer && !(value.hash >> 63);
}

// The rank and size of a shape, built up one length at a time.
struct Shape {
  uint64_t rank = 0;
  double elements = 1;

  void add(double length) {
    ++rank;
    elements *= std::max(length, 1.0);
  }
};

// What the scanners of all formats share: their input, their results, and ways to make summaries.
class Scanner {
 public:
  Scanner(SurveyInput& input, const SurveyLimits& limits, Survey& found, bool has_blobs = false)
      : input_(input), limits_(limits), found_(found), has_blobs_(has_blobs) {}

 protected:
  // These summarise a value that equals no other. Its position in the file serves as its hash.
  Summary unique(Kind kind = Kind::other) const {
    return {.hash = input_.position(), .kind = kind};
  }
  Summary container(Kind kind) const {
    return {.hash = input_.position(), .height = 1, .kind = kind};
  }
  Summary opaque(Kind kind = Kind::other) const {
    return {.hash = input_.position(), .kind = kind, .is_opaque = true};
  }
  Summary tensor() const {
    return {.hash = input_.position(), .tensors = 1, .kind = Kind::tensor, .is_opaque = true};
  }

  // Reads `size` bytes of UTF-8.
  Summary text(uint64_t size) {
    // Longer texts are not read.
    constexpr uint64_t kLongText = 1024;
    Summary value = unique(Kind::text);
    if (size >= kLongText) {
      has_blobs_ ? input_.skip_data(size) : input_.skip(size);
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
  // Reads an integer of `size` bytes, in little-endian two's complement.
  Summary long_integer(uint64_t size);

  // Adds a child's totals to those of its container.
  void add(Summary& parent, const Summary& child, uint32_t name_length = 0) const {
    const uint64_t prefix = uint64_t{name_length} + 1, free = limits_.free_name_length;
    const uint64_t repeats = prefix > free ? saturated((prefix - free) * child.entries) : 0;
    parent.repeated_names = saturated(repeats + parent.repeated_names + child.repeated_names);
    parent.values = saturated(uint64_t{parent.values} + child.values);
    parent.tensors = saturated(uint64_t{parent.tensors} + child.tensors);
    parent.entries = saturated(uint64_t{parent.entries} + child.entries + 1);
    parent.height = std::clamp<int>(child.height + 1, parent.height, UINT8_MAX);
  }
  // Adds an item to a tuple, and to the tuple's hash.
  void add_item(Summary& tuple, const Summary& item) const {
    add(tuple, item);
    tuple.hash = combine(tuple.hash, item.hash);
    tuple.is_opaque |= item.is_opaque;
    if (item.kind == Kind::long_integer) tuple.kind = item.kind;
  }
  // Adds a key to a mapping or a set.
  void add_key(Summary& parent, const Summary& key);
  void record_shape(const Shape& shape);
  // Ends the survey if the nesting is too deep. Call it before each level of recursion.
  void check_depth(unsigned depth);
  // Records the totals of the whole tree.
  void finish(const Summary& root);

  SurveyInput& input_;
  const SurveyLimits& limits_;
  Survey& found_;

 private:
  // Whether a long text may be an array, and so no part of the index.
  bool has_blobs_;
  // For each key, a digest of its hash and its container. Equal ones are keys that collide in a
  // dict.
  std::deque<uint32_t> fingerprints_;
};

}  // namespace hptio
