// Direct writes of a growing file, kept in flight by threads that do nothing else.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <vector>

#include "pipeline/files.h"
#include "pipeline/threads.h"

namespace hptio {

// Gathers ranges into blocks, in a ring. A failed write comes back from a later call, as a
// std::system_error.
class WriteBehind {
 public:
  static constexpr size_t kBlockBytes = 2 << 20;

  // The file ends at `start`.
  WriteBehind(int file, uint64_t start, MutableBytes room);
  ~WriteBehind() { stop(); }

  // False if the file system refuses direct writes, or lies in memory.
  bool is_direct() const { return file_.is_direct(); }

  // Takes the parts, end to end, from any thread. It may wait for the ranges before them.
  void write(uint64_t offset, std::span<const Bytes> parts);
  // Once all ranges up to `end` have been given: waits for them, and makes the file end there.
  void finish(uint64_t end);

  // Wakes whoever waits. Nothing more is written.
  void cancel();
  // Also waits for the writes that are in flight. For one thread at a time.
  void stop();

 private:
  struct Slot {
    uint64_t block;
    size_t filled = 0;
  };

  Slot& slot_of(uint64_t block) { return slots_[block % slots_.size()]; }
  uint8_t* place_of(uint64_t offset) const { return &room_[offset % room_.size()]; }
  bool take(uint64_t offset, Bytes part);
  void write_next(std::unique_lock<std::mutex>& lock);
  void free_slot(uint64_t block);
  void write_range(uint64_t begin, uint64_t end);
  void reserve(uint64_t end);
  void keep_writing();

  // After Ctrl-C, a write may be in flight while the caller closes the file.
  Duplicate own_;
  DirectFile file_;
  uint64_t start_;
  MutableBytes room_;
  std::vector<Slot> slots_;

  std::mutex reserving_;
  uint64_t reserved_;

  std::mutex mutex_;
  std::condition_variable block_filled_, block_written_;
  std::deque<uint64_t> full_;
  uint64_t taken_ = 0;
  size_t unwritten_ = 0;
  bool is_stopped_ = false;
  std::exception_ptr error_;
  Threads writers_;
};

}  // namespace hptio
