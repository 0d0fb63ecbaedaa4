// Memory for results. Touching fresh 4 KiB pages costs more than decoding into them, so the tensors
// of one load share a mapping of huge pages. Each page goes back to the system with the last tensor
// on it, so a survivor pins at most two pages beyond its own size.
#pragma once

#include <memory>
#include <vector>

#include "kernels/bytes.h"

namespace hptio {

class Arena;

// Uninitialised bytes, aligned to 64.
class Block {
 public:
  Block(std::shared_ptr<Arena> arena, MutableBytes bytes);
  Block(Block&&) = default;
  ~Block();
  MutableBytes bytes() const { return bytes_; }

 private:
  std::shared_ptr<Arena> arena_;
  MutableBytes bytes_;
};

// Throws std::bad_alloc.
std::vector<Block> allocate_blocks(std::span<const size_t> sizes);

}  // namespace hptio
