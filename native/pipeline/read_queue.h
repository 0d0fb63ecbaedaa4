// Direct reads that the kernel carries on by itself. Threads could do that too, but while every
// core is decoding, each would wait a time slice before it even asked the disk.
#pragma once

#include <map>
#include <optional>

#include "kernels/bytes.h"

namespace hptio {

class ReadQueue {
 public:
  static constexpr size_t kMostReads = 8;

  ReadQueue() = default;
  ReadQueue(const ReadQueue&) = delete;
  // Waits for the reads that are under way.
  ~ReadQueue();

  // Returns false where the system has no such reads. `out` must stay until the read has ended.
  bool start(int file, uint64_t offset, MutableBytes out);

  // How many bytes the read into `out` gave: 0 after an error, which a plain read will meet again.
  size_t wait(MutableBytes out);

 private:
  void collect();

  // 0 if none is to be had.
  std::optional<unsigned long> context_;
  size_t under_way_ = 0;
  std::map<uint64_t, size_t> ended_;
};

}  // namespace hptio
