// The survey of pickles. It runs the opcodes on summaries, and counts plain containers and tensors.
// What lies in any other object is not counted.
#include <unordered_set>
#include <vector>

#include "survey/scanner.h"

namespace hptio {
namespace {

constexpr uint64_t global_hash(std::string_view module, std::string_view name) {
  return combine(hash_of(module), hash_of(name));
}

// Returns the element size of a torch storage class, by the hash of its name.
uint32_t element_bytes(uint64_t name) {
  switch (name) {
    case hash_of("HalfStorage"):
    case hash_of("BFloat16Storage"):
    case hash_of("ShortStorage"):
      return 2;
    case hash_of("FloatStorage"):
    case hash_of("IntStorage"):
    case hash_of("QInt32Storage"):
      return 4;
    case hash_of("DoubleStorage"):
    case hash_of("LongStorage"):
    case hash_of("ComplexFloatStorage"):
      return 8;
    case hash_of("ComplexDoubleStorage"):
      return 16;
  }
  return 1;
}

// An unpickler of summaries. It reuses their `length`: for a container, that is its place in the
// memo, counted from 1. For a storage, its identifier and its class, it is the size of an element.
class PickleScanner : Scanner {
 public:
  using Scanner::Scanner;

  // Scans so many pickles, or as many as there are.
  void survey(uint64_t count) {
    Summary all;
    for (; count && input_.left(); --count) add(all, run());
    if (all.height) {  // The list that holds them is not counted.
      --all.height;
      --all.values;
    }
    finish(all);
    // A view in an object may be left out, and then costs nothing. Arrays in the pickle add to
    // what is free.
    if (all.tensors >= views_.size())
      found_.view_bytes = view_bytes_ - static_cast<double>(limits_.free_views * input_.position());
  }

 private:
  // Runs one pickle, and returns its value.
  Summary run() {
    stack_.clear();
    marks_.clear();
    memo_.clear();
    while (++found_.opcodes <= limits_.opcodes) {
      const uint8_t opcode = input_.byte();
      if (opcode == '.') return pop();
      step(opcode);
    }
    throw StopSurvey{};
  }

  Summary& top() { return stack_[start_of_last(1)]; }

  Summary pop() {
    const Summary value = top();
    stack_.pop_back();
    return value;
  }

  // Returns where the top `count` items of the stack start.
  size_t start_of_last(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) throw StopSurvey{};
    return stack_.size() - count;
  }

  size_t pop_mark() {
    if (marks_.empty()) throw StopSurvey{};
    const size_t first = marks_.back();
    marks_.pop_back();
    return first;
  }

  void replace(size_t first, Summary value) {
    stack_.resize(first);
    stack_.push_back(value);
  }

  void push(Summary value) { stack_.push_back(value); }

  // Reads a line, as protocols 0 and 1 spell values, and returns its hash. If it is a small natural
  // number, sets `natural` to that.
  uint64_t line(Summary* natural = nullptr) {
    uint64_t hash = kEmptyText, value = 0, length = 0;
    for (uint8_t byte; (byte = input_.byte()) != '\n'; ++length) {
      hash = hash_next(hash, byte);
      if (byte < '0' || byte > '9' || length > 17) natural = nullptr;
      value = 10 * value + (byte - '0');
    }
    if (natural) *natural = integer(value, false);
    return hash;
  }

  Summary decimal() {
    Summary value = unique();
    line(&value);
    return value;
  }

  static Summary global(uint64_t module, uint64_t name) {
    return {.hash = combine(module, name),
            .length = element_bytes(name),
            .kind = Kind::global,
            .is_opaque = true};
  }

  // Stores the top of the stack in the memo.
  void put(uint64_t index) {
    // Picklers count up from 0 or 1. Any other index would leave a gap that takes memory.
    if (index > memo_.size() + 1) return;
    if (index >= memo_.size()) memo_.resize(index + 1, opaque());
    if (top().kind >= Kind::list && top().kind <= Kind::set) top().length = index + 1;
    memo_[index] = top();
  }

  void get(uint64_t index) { push(index < memo_.size() ? memo_[index] : opaque()); }

  // Moves the items from `first` on from the stack into a container.
  void fill(Summary& target, size_t first) {
    const size_t stride = target.kind == Kind::mapping ? 2 : 1;
    for (size_t at = first; at + stride <= stack_.size(); at += stride) {
      const Summary& item = stack_[at];
      if (target.kind == Kind::list) add(target, item);
      if (target.kind != Kind::mapping && target.kind != Kind::set) continue;
      target.is_opaque |= item.is_opaque;
      if (item.is_opaque) continue;
      add_key(target, item);
      if (stride == 2) add(target, stack_[at + 1], item.kind == Kind::text ? item.length : 0);
    }
    stack_.resize(first);
  }

  // Fills the container that lies below those items, and updates its copy in the memo.
  void extend(size_t first) {
    if (!first) throw StopSurvey{};
    Summary target = stack_[first - 1];
    fill(target, first);
    stack_.back() = target;
    const bool is_kept = target.kind >= Kind::list && target.kind <= Kind::set && target.length;
    if (is_kept && memo_[target.length - 1].hash == target.hash) memo_[target.length - 1] = target;
  }

  void collect(Kind kind) {
    Summary result = container(kind);
    fill(result, pop_mark());
    push(result);
  }

  // Makes a tuple of the items from `first` on, and notes what it says about a torch tensor.
  void tuple(size_t first) {
    Summary result{.hash = kEmptyTuple, .height = 1};
    const auto items = stack_.begin() + first;
    const size_t count = stack_.size() - first;
    for (auto item = items; item != stack_.end(); ++item) add_item(result, *item);
    if (first >= 2 && items[-2].kind == Kind::storage && items[-1].kind == Kind::integer) {
      // A shape, which follows a storage and an offset.
      view_ = {.elements = 1};
      for (auto item = items; item != stack_.end() && is_natural(*item); ++item) {
        view_.shape.add(static_cast<double>(item->hash));
        view_.elements *= static_cast<double>(item->hash);
      }
    } else if (count >= 5 && items[0].hash == hash_of("storage") && items[1].kind == Kind::global &&
               is_natural(items[4])) {
      // A storage's identifier: ("storage", class, key, device, elements).
      result.length = items[1].length;
      const double bytes = static_cast<double>(items[4].hash) * result.length;
      if (storages_.insert(items[2].hash).second) view_bytes_ -= limits_.free_views * bytes;
    } else if (count >= 4 && items[0].kind == Kind::storage) {
      // A tensor's arguments: (storage, offset, shape, strides, ...).
      view_.arguments = result.hash;
      view_.width = items[0].length;
      for (int i = 0; i < 4; ++i) view_.hash = combine(view_.hash, items[i].hash);
    }
    replace(first, result);
  }

  // Summarises the result of a call. Only ordered dicts and tensors are understood.
  Summary call(const Summary& function, const Summary& arguments) {
    if (function.kind != Kind::global) return opaque();
    switch (function.hash) {
      case global_hash("collections", "OrderedDict"):
        return container(Kind::mapping);
      case global_hash("torch._utils", "_rebuild_tensor"):
      case global_hash("torch._utils", "_rebuild_tensor_v2"):
      case global_hash("torch._utils", "_rebuild_tensor_v3"):
        if (arguments.hash == view_.arguments) {
          record_shape(view_.shape);
          if (views_.insert(view_.hash).second) view_bytes_ += view_.elements * view_.width;
          view_ = {};
        }
        return tensor();
      case global_hash("torch._utils", "_rebuild_parameter"):
        if (arguments.tensors) return tensor();
    }
    return opaque();
  }

  void step(uint8_t opcode);

  std::deque<Summary> stack_, memo_;
  std::deque<uint32_t> marks_;
  std::unordered_set<uint64_t> storages_, views_;
  // The bytes of all views, less the free allowance of their storages.
  double view_bytes_ = 0;
  // What the last tuples say of a tensor, should one be made of them.
  struct View {
    Shape shape = {};
    double elements = 0;
    uint64_t width = 0, hash = 0, arguments = 0;
  } view_;
};

void PickleScanner::step(uint8_t opcode) {
  // clang-format off
  switch (opcode) {
    case 0x80: return input_.skip(1);                                   // PROTO
    case 0x95: return input_.skip(8);                                   // FRAME
    case '(': return marks_.push_back(stack_.size());                   // MARK
    case '0': case 'b': return stack_.resize(start_of_last(1));                  // POP, BUILD
    case '1': return stack_.resize(pop_mark());                           // POP_MARK
    case '2': return push(top());                                       // DUP

    case 'p': return put(decimal().hash);                               // PUT
    case 'q': return put(input_.byte());
    case 'r': return put(input_.little_endian(4));
    case 0x94: return put(memo_.size());                                // MEMOIZE
    case 'g': return get(decimal().hash);                               // GET
    case 'h': return get(input_.byte());
    case 'j': return get(input_.little_endian(4));

    case 'N': return push({kNone});                                     // NONE
    case 0x88: case 0x89: return push({opcode == 0x88});                // NEWTRUE, NEWFALSE
    case 'I': case 'L': case 'F': case 'S':                             // Lines.
      return push(decimal());
    case 'P': return line(), push(opaque());                      // PERSID
    case 'V': return push({.hash = line(), .kind = Kind::text});        // UNICODE
    case 'K': return push(integer(input_.byte(), false));               // BININT
    case 'M': return push(integer(input_.little_endian(2), false));
    case 'J': return push(long_integer(4));
    case 0x8A: return push(long_integer(input_.byte()));          // LONG
    case 0x8B: return push(long_integer(input_.little_endian(4)));
    case 'G':                                                           // BINFLOAT
      return push(number(std::bit_cast<double>(input_.big_endian(8)), found_.opcodes));
    case 'U': case 'C': case 0x8C: return push(text(input_.byte()));  // Strings and bytes.
    case 'T': case 'B': case 'X': return push(text(input_.little_endian(4)));
    case 0x8D: case 0x8E: case 0x96: return push(text(input_.little_endian(8)));

    case ']': return push(container(Kind::list));                 // EMPTY_LIST and so on
    case '}': return push(container(Kind::mapping));
    case 0x8F: return push(container(Kind::set));
    case 'l': return collect(Kind::list);                               // LIST, DICT, FROZENSET
    case 'd': return collect(Kind::mapping);
    case 0x91: return collect(Kind::set);
    case ')': return tuple(start_of_last(0));                                    // TUPLE
    case 0x85: case 0x86: case 0x87: return tuple(start_of_last(opcode - 0x84));
    case 't': return tuple(pop_mark());
    case 'a': return extend(start_of_last(1));                                   // APPEND, SETITEM
    case 's': return extend(start_of_last(2));
    case 'e': case 'u': case 0x90: return extend(pop_mark());             // Several of those.

    case 'c': {                                                         // GLOBAL
      const uint64_t module = line();
      return push(global(module, line()));
    }
    case 0x93: {                                                        // STACK_GLOBAL
      const uint64_t name = pop().hash;
      return push(global(pop().hash, name));
    }
    case 0x82: case 0x83: case 0x84:                                    // EXT
      input_.skip(1 << (opcode - 0x82));
      return push(opaque());
    case 'Q': {                                                         // BINPERSID
      Summary storage = opaque(Kind::storage);
      storage.hash = top().hash;
      storage.length = top().length;
      return replace(start_of_last(1), storage);
    }
    case 'R': {                                                         // REDUCE
      const Summary arguments = pop();
      return push(call(pop(), arguments));
    }
    case 0x81: return replace(start_of_last(2), opaque());                 // NEWOBJ
    case 0x92: return replace(start_of_last(3), opaque());
    case 'i': line(), line(); [[fallthrough]];                          // INST, OBJ
    case 'o': return replace(pop_mark(), opaque());
  }
  // clang-format on
  throw StopSurvey{};
}

}  // namespace

void survey_pickle(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  PickleScanner(input, limits, found, false).survey(1);
}

void survey_legacy_torch(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  PickleScanner(input, limits, found, false).survey(5);
}

void survey_pickles(SurveyInput& input, const SurveyLimits& limits, Survey& found) {
  PickleScanner(input, limits, found, true).survey(UINT64_MAX);
}

}  // namespace hptio
