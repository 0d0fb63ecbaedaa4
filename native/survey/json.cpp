// Surveys of the formats that use JSON: the header of a safetensors file, and the index of an .ftz
// file.
#include "survey/scanner.h"

namespace hptio {
namespace {

class JsonScanner : Scanner {
 public:
  using Scanner::Scanner;

  void survey_ftz() { finish(value(0)); }

  // Scans a safetensors header. What lies deeper than a tensor's fields is no part of the tree.
  void survey_safetensors() {
    expect('{');
    members([&](const Summary& name) {
      if (name.hash == hash_of("__metadata__")) return void(value(1));
      ++found_.tensors;
      if (!accept('{')) return void(value(1));
      Shape shape;
      members(
          [&](const Summary& key) { value(2, key.hash == hash_of("shape") ? &shape : nullptr); });
      record_shape(shape);
    });
  }

 private:
  uint8_t peek() {
    while (input_.peek() <= ' ') input_.byte();
    return input_.peek();
  }

  bool accept(char expected) { return peek() == expected && input_.byte(); }

  void expect(char expected) {
    if (!accept(expected)) throw StopSurvey{};
  }

  // Reads a string from after its first quote. An escape adds nothing to its length.
  Summary read_string() {
    Summary result{.hash = kEmptyText, .kind = Kind::text};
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

  // Reads a number or a literal. Returns its value if it is a natural number, and else 0.
  double read_word() {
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

  Summary value(unsigned depth, Shape* shape = nullptr) {
    if (accept('"')) return read_string();
    if (accept('[')) return array(depth + 1, shape);
    if (accept('{')) return object(depth + 1);
    read_word();
    return {};
  }

  Summary array(unsigned depth, Shape* shape) {
    check_depth(depth);
    Summary result = container(Kind::list);
    if (accept(']')) return result;
    do {
      const bool is_length = shape && peek() >= '0' && peek() <= '9';
      if (is_length) shape->add(read_word());
      add(result, is_length ? Summary{} : value(depth));
    } while (accept(','));
    expect(']');
    return result;
  }

  // Scans an object from after its first brace. `read(key)` must consume each value.
  void members(const auto& read) {
    if (accept('}')) return;
    do {
      expect('"');
      const Summary key = read_string();
      expect(':');
      read(key);
    } while (accept(','));
    expect('}');
  }

  // Returns a bit for each field that the record of an .ftz tensor needs, if the first character of
  // its value fits its type.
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

  Summary object(unsigned depth) {
    check_depth(depth);
    Summary result = container(Kind::mapping);
    Shape shape;
    unsigned fields = 0;
    members([&](const Summary& key) {
      fields |= record_field(key.hash, peek());
      add(result, value(depth, key.hash == hash_of("shape") ? &shape : nullptr), key.length);
    });
    if (fields != 0b111111) return result;
    record_shape(shape);
    return tensor();
  }
};

}  // namespace

void survey_safetensors(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  JsonScanner(input, limits, found).survey_safetensors();
}

void survey_ftz(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  JsonScanner(input, limits, found).survey_ftz();
}

}  // namespace hptio
