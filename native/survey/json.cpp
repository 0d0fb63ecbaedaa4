// The header of a safetensors file, or the index of an .ftz file.
#include "survey/tree.h"

namespace hptio {
namespace {

class Document {
 public:
  Document(Input& input, const Bounds& bounds, Survey& found)
      : input_(input), found_(found), tree_(input, bounds, found) {}

  void survey_ftz() { tree_.finish(value(0)); }

  // What lies deeper than a tensor's fields is no part of the tree.
  void survey_safetensors() {
    expect('{');
    members([&](const Value& name) {
      if (name.hash == hash_of("__metadata__")) return void(value(1));
      ++found_.tensors;
      if (!takes('{')) return void(value(1));
      Shape shape;
      members([&](const Value& key) { value(2, key.hash == hash_of("shape") ? &shape : nullptr); });
      tree_.note(shape);
    });
  }

 private:
  uint8_t peek() {
    while (input_.peek() <= ' ') input_.byte();
    return input_.peek();
  }

  bool takes(char expected) { return peek() == expected && input_.byte(); }

  void expect(char expected) {
    if (!takes(expected)) throw Abandoned{};
  }

  // After its first quote. An escape counts for nothing.
  Value text() {
    Value result{.hash = kEmptyText, .kind = Kind::text};
    for (uint8_t byte; (byte = input_.byte()) != '"';) {
      result.hash = hash_next(result.hash, byte);
      if (byte == '\\') {
        input_.skip(input_.byte() == 'u' ? 4 : 0);
      } else {
        result.length += byte >> 6 != 2;
      }
    }
    return result;
  }

  // The value of a natural number, and 0 for any other word.
  double word() {
    double natural = 0;
    bool is_natural = true;
    for (uint8_t byte; (byte = input_.peek()) != ',' && byte != ']' && byte != '}'; input_.byte()) {
      if (byte >= '0' && byte <= '9') {
        natural = 10 * natural + (byte - '0');
      } else if (byte > ' ') {
        is_natural = false;
      }
    }
    return is_natural ? natural : 0;
  }

  Value value(unsigned depth, Shape* shape = nullptr) {
    if (takes('"')) return text();
    if (takes('[')) return array(depth + 1, shape);
    if (takes('{')) return object(depth + 1);
    word();
    return {};
  }

  Value array(unsigned depth, Shape* shape) {
    tree_.descend(depth);
    Value result = tree_.container(Kind::list);
    if (takes(']')) return result;
    do {
      const bool is_length = shape && peek() >= '0' && peek() <= '9';
      if (is_length) shape->add(word());
      tree_.add(result, is_length ? Value{} : value(depth));
    } while (takes(','));
    expect(']');
    return result;
  }

  // After the first brace. `read` takes the value of each key.
  void members(const auto& read) {
    if (takes('}')) return;
    do {
      expect('"');
      const Value key = text();
      expect(':');
      read(key);
    } while (takes(','));
    expect('}');
  }

  // A bit for each field that the record of an .ftz tensor needs, if it has the right type.
  static unsigned record_field(uint64_t key, uint8_t first) {
    switch (key) {
      case hash_of("shape"):
        return first == '[';
      case hash_of("indices"):
        return (first == '[') << 1;
      case hash_of("size"):
        return (first >= '0' && first <= '9') << 2;
      case hash_of("dtype"):
        return (first == '"') << 3;
      case hash_of("endian"):
        return (first == '"') << 4;
      case hash_of("compress_algo"):
      case hash_of("compression_algo"):
        return (first == '"') << 5;
    }
    return 0;
  }

  Value object(unsigned depth) {
    tree_.descend(depth);
    Value result = tree_.container(Kind::mapping);
    Shape shape;
    unsigned fields = 0;
    members([&](const Value& key) {
      fields |= record_field(key.hash, peek());
      tree_.add(result, value(depth, key.hash == hash_of("shape") ? &shape : nullptr), key.length);
    });
    if (fields != 0b111111) return result;
    tree_.note(shape);
    return tree_.tensor();
  }

  Input& input_;
  Survey& found_;
  Tree tree_;
};

}  // namespace

void survey_safetensors(Input& input, const Bounds& bounds, Survey& found) {
  Document(input, bounds, found).survey_safetensors();
}

void survey_ftz(Input& input, const Bounds& bounds, Survey& found) {
  Document(input, bounds, found).survey_ftz();
}

}  // namespace hptio
