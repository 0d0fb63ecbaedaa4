// Flax's msgpack tree, whose arrays are extension values.
#include "survey/msgpack.h"

namespace hptio {
namespace {

constexpr uint8_t kArray = 1;

class Document {
 public:
  Document(Input& input, const Bounds& bounds, Survey& found)
      : input_(input), tree_(input, bounds, found) {}

  void survey() { tree_.finish(node(0)); }

 private:
  Value node(unsigned depth) {
    const Token next = next_token(input_);
    if (next.type == Token::scalar) return next.value;
    if (next.type == Token::extension) return extension(next.size);
    if (next.type >= Token::array) return container(next, depth + 1);
    return tree_.text(next.size);
  }

  Value container(const Token& start, unsigned depth) {
    tree_.descend(depth);
    if (start.size > input_.left()) throw Abandoned{};
    Value result = tree_.container(Kind::mapping);
    bool is_chunked = false;
    for (uint64_t n = start.size; n; --n) {
      const Value key = start.type == Token::map ? node(depth) : Value{};
      is_chunked |= key.hash == hash_of("__msgpack_chunked_array__");
      tree_.add(result, node(depth), key.length);
    }
    return is_chunked ? tree_.tensor() : result;
  }

  Value extension(uint64_t size) {
    const uint64_t end = input_.position() + size;
    const bool is_array = input_.byte() == kArray && next_size(input_, Token::array);
    if (is_array) tree_.note(next_shape(input_));
    input_.pass_over(end - input_.position());
    return is_array ? tree_.tensor() : tree_.unique();
  }

  Input& input_;
  Tree tree_;
};

}  // namespace

void survey_flax(Input& input, const Bounds& bounds, Survey& found) {
  Document(input, bounds, found).survey();
}

}  // namespace hptio
