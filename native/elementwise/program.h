// Runs a list of kernels over one small block after another, so that what passes between them
// never leaves the cache.
#pragma once

#include "elementwise/registry.h"
#include "kernels/bytes.h"

namespace hptio {

constexpr size_t kBlockElements = 1024;

// One call of a kernel. Its operands are slots, which are numbered through the caller's buffers
// first, and then through the registers, which each hold one block.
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

// A list of steps that computes an expression.
class Program {
 public:
  // Checks the steps. Throws std::invalid_argument if one does not fit its kernel, or leads
  // nowhere.
  Program(std::vector<Step> steps, size_t buffers);

  // Computes `n` elements. Only buffer 0 is written to: it gets them all, or one for each block if
  // the last kernel reduces. Throws std::invalid_argument if a buffer is too small.
  void run(std::span<const MutableBytes> buffers, size_t n) const;

  // Whether any step can jump backwards.
  bool loops() const { return loops_; }

 private:
  std::vector<Step> steps_;
  size_t buffers_, registers_ = 0;
  bool loops_ = false;
};

}  // namespace hptio
