#include "elementwise/program.h"

#include <memory>
#include <stdexcept>
#include <string>

namespace hptio {
namespace {

struct alignas(kMaxAlignment) Register {
  uint8_t bytes[kBlockElements * kMaxItemBytes + 3 * kMaxAlignment];  // Odd, for the cache sets.
};

// Where an operand is for the first block, and how far it moves with each.
struct Cursor {
  uint8_t* start;
  size_t stride;
};

// A step with the addresses of its operands.
struct BoundStep {
  const Kernel* kernel;
  bool once;
  Cursor out, inputs[kMaxInputs];
  size_t if_any, if_none;
};

bool any(const uint8_t* flags, size_t n) {
  uint8_t seen = 0;
  for (size_t i = 0; i < n; ++i) seen |= flags[i];
  return seen != 0;
}

}  // namespace

Program::Program(std::vector<Step> steps, size_t buffers)
    : steps_(std::move(steps)), buffers_(buffers) {
  for (const Step& step : steps_) {
    if (step.out >= buffers) registers_ = std::max(registers_, step.out - buffers + 1);
    if (step.kernel >= all_kernels().size() ||
        step.inputs.size() != all_kernels()[step.kernel].inputs.size() ||
        (step.out > 0 && step.out < buffers) ||
        std::ranges::max(step.inputs) >= buffers + registers_) {
      throw std::invalid_argument("a step names an unknown kernel, or operands that do not fit it");
    }
    const Kernel& kernel = all_kernels()[step.kernel];
    if (std::max(step.if_any, step.if_none) > steps_.size() ||
        (step.if_any != step.if_none && (kernel.reduces || kernel.out.name != "bool"))) {
      throw std::invalid_argument(
          "a step jumps past the end, or branches on a result that is not bool");
    }
    loops_ |= std::min(step.if_any, step.if_none) <= static_cast<size_t>(&step - steps_.data());
  }
}

void Program::run(std::span<const MutableBytes> buffers, size_t n) const {
  if (buffers.size() != buffers_)
    throw std::invalid_argument("expected " + std::to_string(buffers_) + " buffers, found " +
                                std::to_string(buffers.size()));
  if (n == 0) return;
  const size_t blocks = ceil_div(n, kBlockElements);
  const std::unique_ptr<Register[]> registers(new Register[registers_]);
  const auto cursor = [&](size_t slot, ElementType type, size_t count, size_t per_block) -> Cursor {
    if (slot >= buffers_) return {registers[slot - buffers_].bytes, 0};
    if (buffers[slot].size() / type.bytes < count)
      throw std::invalid_argument("a buffer is too small");
    return {buffers[slot].data(), per_block * type.bytes};
  };

  std::vector<BoundStep> bound;
  for (const Step& step : steps_) {
    const Kernel& kernel = all_kernels()[step.kernel];
    const auto column = [&](size_t slot, ElementType type, bool single) {
      return single ? cursor(slot, type, 1, 0) : cursor(slot, type, n, kBlockElements);
    };
    BoundStep& next =
        bound.emplace_back(BoundStep{&kernel, step.once, {}, {}, step.if_any, step.if_none});
    next.out = kernel.reduces ? cursor(step.out, kernel.out, blocks, 1)
                              : column(step.out, kernel.out, step.once);
    for (size_t i = 0; i < step.inputs.size(); ++i) {
      next.inputs[i] = column(step.inputs[i], kernel.inputs[i], step.once || kernel.is_scalar(i));
    }
  }

  for (size_t block = 0; block < blocks; ++block) {
    const size_t count = std::min(kBlockElements, n - block * kBlockElements);
    for (size_t at = 0; at < bound.size();) {
      const BoundStep& step = bound[at];
      const void* inputs[kMaxInputs];
      for (size_t i = 0; i < kMaxInputs; ++i)
        inputs[i] = step.inputs[i].start + block * step.inputs[i].stride;
      uint8_t* out = step.out.start + block * step.out.stride;
      const size_t length = step.once ? 1 : count;
      step.kernel->run(out, inputs, length);
      at = step.if_any == step.if_none || any(out, length) ? step.if_any : step.if_none;
    }
  }
}

}  // namespace hptio
