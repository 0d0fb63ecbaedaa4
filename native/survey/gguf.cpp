// The survey of a GGUF file's header.
#include <iterator>

#include "survey/scanner.h"

namespace hptio {
namespace {

constexpr uint64_t kString = 8, kArray = 9;
// The size of a value, by the number of its type.
constexpr uint8_t kWidths[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class GgufScanner : Scanner {
 public:
  using Scanner::Scanner;

  void survey() {
    input_.skip(4);  // The magic.
    big_endian_ = !input_.peek();
    input_.skip(4);  // The version.
    const uint64_t tensors = read_number(8);
    for (uint64_t fields = read_number(8); fields; --fields) {
      skip_values(kString, 1, 0);
      skip_values(read_number(4), 1, 0);
    }
    for (uint64_t i = 0; i < tensors; ++i) {
      skip_values(kString, 1, 0);
      Shape shape;
      for (uint64_t axes = read_number(4); axes; --axes)
        shape.add(static_cast<double>(read_number(8)));
      record_shape(shape);
      input_.skip(12);  // The type and the offset.
    }
  }

 private:
  uint64_t read_number(unsigned width) {
    return big_endian_ ? input_.big_endian(width) : input_.little_endian(width);
  }

  void skip_values(uint64_t type, uint64_t count, unsigned depth) {
    found_.depth = std::max<uint64_t>(found_.depth, depth);
    check_depth(depth);
    if (type >= std::size(kWidths) || count > input_.left()) throw StopSurvey{};
    if (kWidths[type]) return input_.skip(count * kWidths[type]);
    for (; count; --count) {
      if (type == kArray) {
        const uint64_t inner = read_number(4);
        skip_values(inner, read_number(8), depth + 1);
      } else {
        input_.skip(read_number(8));
      }
    }
  }

  bool big_endian_ = false;
};

}  // namespace

void survey_gguf(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  GgufScanner(input, limits, found).survey();
}

}  // namespace hptio
