// Does the direct reads of a load ahead of its decoding, on threads that do nothing else.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>

#include "pipeline/files.h"
#include "pipeline/tasks.h"

namespace hptio {

// Reads tasks into a ring buffer. They must be taken in order, but by any threads.
class ReadAhead {
 public:
  // Starts reading. `ring` must be page-aligned, and large enough for each task's reads.
  ReadAhead(std::span<const Task> tasks, MutableBytes ring);
  ~ReadAhead() { stop(); }

  // Waits for a task's reads, and returns what each gave, which is short if the file is. Returns
  // nothing once stopped. Throws std::system_error.
  std::optional<std::vector<FileRange>> take(size_t task);
  // Frees the task's part of the ring.
  void finish(size_t task);
  // Returns how many tasks from the start are finished.
  size_t finished() const;

  // Stops reading, and wakes whoever waits.
  void cancel();
  // Cancels, and waits for the reads in flight. Only one thread at a time may call it.
  void stop();

 private:
  // The state of one task.
  struct Slot {
    // Its part of the ring, before taking the offsets modulo the ring's size.
    uint64_t begin, end;
    bool is_read, is_finished = false;
    std::vector<FileRange> fetched = {};
    std::exception_ptr error = {};
  };

  bool may_read() const;
  // Reads the next task. A thread keeps only the `last` file open that it read, however many a load
  // has.
  void read_next(std::unique_lock<std::mutex>& lock, std::optional<DirectFile>& last);
  void skip_to_unread();
  void keep_reading();

  std::span<const Task> tasks_;
  MutableBytes ring_;
  std::vector<Slot> slots_;

  mutable std::mutex mutex_;
  std::condition_variable ring_freed_, changed_;
  size_t next_ = 0, finished_ = 0;
  bool is_stopped_ = false;
  IoThreads readers_;
};

}  // namespace hptio
