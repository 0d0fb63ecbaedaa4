// Runs a list of kernels over one small block after another, so that what passes between them
// never leaves the cache.
#pragma once

#include "elementwise/registry.h"
#include "kernels/bytes.h"

namespace hptio {

constexpr size_t kBlockElements = 1024;

// Slots are numbered through the buffers first, and then through the registers.
struct Step {
  size_t kernel;
  // Whether all its operands are single values, so that it computes only one.
  bool once;
  size_t out;
  std::vector<size_t> inputs;
  // The step that comes next. If the two differ, the result is bool, and they say where to go if
  // any element of the block is true, and if none is.
  size_t if_any, if_none;
};

class Program {
 public:
  // Throws std::invalid_argument if a step does not fit its kernel, or leads nowhere.
  Program(std::vector<Step> steps, size_t buffers);

  // Buffer 0 is the output: n elements, or one for each block if the last kernel reduces. No other
  // is written to. Throws std::invalid_argument if a buffer is too small.
  void run(std::span<const MutableBytes> buffers, size_t n) const;

  bool loops() const { return loops_; }

 private:
  std::vector<Step> steps_;
  size_t buffers_, registers_ = 0;
  bool loops_ = false;
};

}  // namespace hptio
