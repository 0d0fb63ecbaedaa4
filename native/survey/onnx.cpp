// The protobuf messages of an ONNX model that can lead to weights.
#include "survey/tree.h"

namespace hptio {
namespace {

enum class Message {
  other,
  model,
  training,
  function,
  graph,
  node,
  attribute,
  sparse,
  constant,
  initialiser
};

// By the numbers in onnx.proto.
Message inner(Message outer, uint64_t field) {
  using enum Message;
  switch (outer) {
    case model:
      return field == 7 ? graph : field == 20 ? training : field == 25 ? function : other;
    case training:
      return field == 1 || field == 2 ? graph : other;
    case function:
      return field == 7 ? node : other;
    case graph:
      return field == 1 ? node : field == 5 ? initialiser : field == 15 ? sparse : other;
    case node:
      return field == 5 ? attribute : other;
    case attribute:
      if (field == 5 || field == 10) return constant;
      return field == 6 || field == 11 ? graph : field == 22 || field == 23 ? sparse : other;
    case sparse:
      return field == 1 || field == 2 ? initialiser : other;
    default:
      return other;
  }
}

class Model {
 public:
  Model(Input& input, const Bounds& bounds, Survey& found)
      : input_(input), bounds_(bounds), found_(found), tree_(input, bounds, found) {}

  // `graphs` is the number of those that enclose it.
  void message(Message kind, uint64_t size, unsigned graphs) {
    if (size > input_.left()) throw Abandoned{};
    if (kind == Message::graph) {
      found_.depth = std::max<uint64_t>(found_.depth, graphs);
      tree_.descend(3 * ++graphs);
    }
    found_.tensors += kind == Message::initialiser;
    Shape shape;
    for (const uint64_t end = input_.position() + size; input_.position() < end;) {
      if (++found_.opcodes > bounds_.opcodes) throw Abandoned{};
      const uint64_t key = varint(), field = key >> 3, type = key & 7;
      if (!field) throw Abandoned{};
      if (type == 0) {
        const uint64_t value = varint();
        if (kind == Message::initialiser && field == 1)
          shape.add(static_cast<double>(static_cast<int64_t>(value)));
      } else if (type == 1 || type == 5) {
        input_.pass_over(type == 1 ? 8 : 4);
      } else if (type != 2) {
        throw Abandoned{};
      } else if (const Message child = inner(kind, field); child != Message::other) {
        message(child, varint(), graphs);
      } else {
        input_.pass_over(varint());
      }
    }
    tree_.note(shape);
  }

 private:
  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const uint8_t byte = input_.byte();
      value |= uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) return value;
    }
    throw Abandoned{};
  }

  Input& input_;
  const Bounds& bounds_;
  Survey& found_;
  Tree tree_;
};

}  // namespace

void survey_onnx(Input& input, const Bounds& bounds, Survey& found) {
  Model(input, bounds, found).message(Message::model, input.left(), 0);
}

}  // namespace hptio
