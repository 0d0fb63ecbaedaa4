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
};

class Program {
 public:
  // Throws std::invalid_argument if a step does not fit its kernel.
  Program(std::vector<Step> steps, size_t buffers);

  // Buffer 0 is the output: n elements, or one for each block if the last kernel reduces. No other
  // is written to. Throws std::invalid_argument if a buffer is too small.
  void run(std::span<const MutableBytes> buffers, size_t n) const;

 private:
  std::vector<Step> steps_;
  size_t buffers_, registers_ = 0;
};

}  // namespace hptio
