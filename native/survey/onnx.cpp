// The survey of an ONNX model: those of its protobuf messages that can lead to weights.
#include "survey/scanner.h"

namespace hptio {
namespace {

// Protobuf's wire types.
constexpr uint64_t kVarint = 0, kFixed64 = 1, kSized = 2, kFixed32 = 5;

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

// Returns which message a field of another holds, by the numbers in onnx.proto.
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

class OnnxScanner : Scanner {
 public:
  using Scanner::Scanner;

  // Scans a message of `size` bytes, which lies inside so many `graphs`.
  void message(Message kind, uint64_t size, unsigned graphs) {
    if (size > input_.left()) throw StopSurvey{};
    if (kind == Message::graph) {
      found_.depth = std::max<uint64_t>(found_.depth, graphs);
      check_depth(3 * ++graphs);
    }
    found_.tensors += kind == Message::initialiser;
    Shape shape;
    for (const uint64_t end = input_.position() + size; input_.position() < end;) {
      if (++found_.opcodes > limits_.opcodes) throw StopSurvey{};
      const uint64_t key = varint(), field = key >> 3, type = key & 7;
      if (!field) throw StopSurvey{};
      if (type == kVarint) {
        const uint64_t value = varint();
        if (kind == Message::initialiser && field == 1)
          shape.add(static_cast<double>(static_cast<int64_t>(value)));
      } else if (type == kFixed64 || type == kFixed32) {
        input_.skip_data(type == kFixed64 ? 8 : 4);
      } else if (type != kSized) {
        throw StopSurvey{};
      } else if (const Message child = inner(kind, field); child != Message::other) {
        message(child, varint(), graphs);
      } else {
        input_.skip_data(varint());
      }
    }
    record_shape(shape);
  }

 private:
  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 64; shift += 7) {
      const uint8_t byte = input_.byte();
      value |= uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) return value;
    }
    throw StopSurvey{};
  }
};

}  // namespace

void survey_onnx(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  OnnxScanner(input, limits, found).message(Message::model, input.left(), 0);
}

}  // namespace hptio
