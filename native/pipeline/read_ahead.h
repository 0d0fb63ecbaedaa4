// The direct reads of all tasks, kept in flight by threads that do nothing else.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>

#include "pipeline/files.h"
#include "pipeline/tasks.h"
#include "pipeline/threads.h"

namespace hptio {

// Tasks must be taken in order, by any threads. `room` is used as a ring.
class ReadAhead {
 public:
  // `room` begins with a page, and every task's reads fit it.
  ReadAhead(std::span<const Task> tasks, MutableBytes room);
  ~ReadAhead() { stop(); }

  // What each of a task's reads gave, which falls short where the file does. Nothing once stopped.
  // Throws std::system_error.
  std::optional<std::vector<Fetched>> take(size_t task);
  // Frees the task's room.
  void finish(size_t task);
  // How many tasks are finished, with all before them.
  size_t finished() const;

  // Wakes whoever waits, and returns once no read is in flight. For one thread at a time.
  void stop();
  // The first half of that, for any thread.
  void cancel();

 private:
  struct Slot {
    // In a ring that never wraps.
    uint64_t begin, end;
    bool is_read, is_finished = false;
    std::vector<Fetched> fetched = {};
    std::exception_ptr error = {};
  };

  bool may_read() const;
  // A thread keeps only the `last` file open that it read, however many a load has.
  void read_next(std::unique_lock<std::mutex>& lock, std::optional<DirectFile>& last);
  void skip_to_unread();
  void keep_reading();

  std::span<const Task> tasks_;
  MutableBytes room_;
  std::vector<Slot> slots_;

  mutable std::mutex mutex_;
  std::condition_variable room_freed_, changed_;
  size_t next_ = 0, finished_ = 0;
  bool is_stopped_ = false;
  Threads readers_;
};

}  // namespace hptio
