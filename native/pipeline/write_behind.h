// Writes a growing file with direct I/O, on threads that do nothing else.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <vector>

#include "pipeline/files.h"

namespace hptio {

// Gathers ranges of a file into the blocks of a ring buffer, and writes each block once it is full.
// A failed write is thrown by a later call, as a std::system_error.
class WriteBehind {
 public:
  static constexpr size_t kBlockBytes = 2 << 20;

  // Starts to append to a file that ends at `start`.
  WriteBehind(int file, uint64_t start, MutableBytes ring);
  ~WriteBehind() { stop(); }

  // False if the file system refuses direct writes, or lies in memory.
  bool is_direct() const { return file_.is_direct(); }

  // Takes the parts, to be written end to end. Any thread may call it, and it may wait for the
  // ranges before them.
  void write(uint64_t offset, std::span<const Bytes> parts);
  // Waits for the writes, and makes the file end at `end`. All ranges up to there must have been
  // given.
  void finish(uint64_t end);

  // Stops writing, and wakes whoever waits.
  void cancel();
  // Cancels, and waits for the writes in flight. Only one thread at a time may call it.
  void stop();

 private:
  // A block's place in the ring: the number of the block that it holds, and how much of that is
  // there.
  struct Slot {
    uint64_t block;
    size_t filled = 0;
  };

  Slot& slot_of(uint64_t block) { return slots_[block % slots_.size()]; }
  uint8_t* address_of(uint64_t offset) const { return &ring_[offset % ring_.size()]; }
  bool copy_in(uint64_t offset, Bytes part);
  void write_next(std::unique_lock<std::mutex>& lock);
  void free_slot(uint64_t block);
  void write_range(uint64_t begin, uint64_t end);
  void reserve(uint64_t end);
  void keep_writing();

  // After Ctrl-C, a write may be in flight while the caller closes the file.
  DuplicateDescriptor descriptor_;
  DirectFile file_;
  uint64_t start_;
  MutableBytes ring_;
  std::vector<Slot> slots_;

  std::mutex reserving_;
  uint64_t reserved_;

  std::mutex mutex_;
  std::condition_variable block_filled_, block_written_;
  std::deque<uint64_t> full_;
  uint64_t copied_bytes_ = 0;
  size_t unwritten_ = 0;
  bool is_stopped_ = false;
  std::exception_ptr error_;
  IoThreads writers_;
};

}  // namespace hptio
