// Flax's msgpack tree, whose arrays are extension values.
#include "survey/msgpack.h"

namespace hptio {
namespace {

constexpr uint8_t kArray = 1;

class Document {
 public:
  Document(Input& input, const Bounds& bounds, Survey& found)
      : input_(input), bounds_(bounds), found_(found), tree_(input, bounds, found) {}

  // The items of an array, or the entries of a map.
  void items(uint64_t count, bool has_keys, unsigned depth, uint64_t name_length) {
    if (count > input_.left()) throw Abandoned{};
    if (depth > found_.depth) tree_.descend(found_.depth = depth);
    if (name_length > bounds_.free_name_length)
      found_.repeated_names += count * (name_length - bounds_.free_name_length);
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
    if (key.type > Token::bytes) throw Abandoned{};
    return tree_.text(key.size).length;
  }

  void extension(uint64_t size) {
    const uint64_t end = input_.position() + size;
    if (input_.byte() == kArray && next_size(input_, Token::array)) {
      tree_.note(next_shape(input_));
      ++found_.tensors;
    }
    input_.pass_over(end - input_.position());
  }

  Input& input_;
  const Bounds& bounds_;
  Survey& found_;
  Tree tree_;
};

}  // namespace

void survey_flax(Input& input, const Bounds& bounds, Survey& found) {
  Document(input, bounds, found).items(1, false, 0, 0);
}

}  // namespace hptio
