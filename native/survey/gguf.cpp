// The header of a GGUF file.
#include <iterator>

#include "survey/tree.h"

namespace hptio {
namespace {

constexpr uint64_t kString = 8, kArray = 9;
// By the number of the type.
constexpr uint8_t kWidths[] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class Header {
 public:
  Header(Input& input, const Bounds& bounds, Survey& found)
      : input_(input), found_(found), tree_(input, bounds, found) {}

  void survey() {
    input_.skip(4);
    big_endian_ = !input_.peek();
    input_.skip(4);
    const uint64_t tensors = number(8);
    for (uint64_t fields = number(8); fields; --fields) {
      values(kString, 1, 0);
      values(number(4), 1, 0);
    }
    for (uint64_t i = 0; i < tensors; ++i) {
      values(kString, 1, 0);
      Shape shape;
      for (uint64_t axes = number(4); axes; --axes) shape.add(static_cast<double>(number(8)));
      tree_.note(shape);
      input_.skip(12);
    }
  }

 private:
  uint64_t number(unsigned width) { return big_endian_ ? input_.big(width) : input_.little(width); }

  void values(uint64_t type, uint64_t count, unsigned depth) {
    found_.depth = std::max<uint64_t>(found_.depth, depth);
    tree_.descend(depth);
    if (type >= std::size(kWidths) || count > input_.left()) throw Abandoned{};
    if (kWidths[type]) return input_.skip(count * kWidths[type]);
    for (; count; --count) {
      if (type == kArray) {
        const uint64_t inner = number(4);
        values(inner, number(8), depth + 1);
      } else {
        input_.skip(number(8));
      }
    }
  }

  Input& input_;
  Survey& found_;
  Tree tree_;
  bool big_endian_ = false;
};

}  // namespace

void survey_gguf(Input& input, const Bounds& bounds, Survey& found) {
  Header(input, bounds, found).survey();
}

}  // namespace hptio
