// Jobs whose requests fill a device's memory. Each thread reads into two pinned slots in turn, and
// queues their copies, so no byte waits for the interpreter.
#pragma once

#include <list>

#include "pipeline/fetch.h"

namespace hptio {

// The functions of CUDA's driver that are used, so that nothing links to it. Each returns 0, or
// the number of an error.
struct Driver {
  int (*context_of_stream)(void* stream, void** context);
  int (*set_context)(void* context);
  int (*create_event)(void** event, unsigned flags);
  int (*record_event)(void* event, void* stream);
  int (*wait_for_event)(void* event);
  int (*destroy_event)(void* event);
  int (*copy)(uint64_t device, const void* host, size_t size, void* stream);
};

class Uploader {
 public:
  // Starts a thread for each two slots that `pinned` holds.
  Uploader(Driver driver, void* stream, MutableBytes pinned, size_t slot);
  ~Uploader() { close(); }

  // The threads take it on after those before it. It must stay until it is waited for or removed.
  void add(Fetching& job);
  // Whether the job has ended within that time, with the copies of what is done queued. If so,
  // throws what a thread met: std::system_error from a read, or std::runtime_error from the driver.
  bool wait(Fetching& job, std::chrono::duration<double> time);
  // Cancels the job, and returns once no thread is in it.
  void remove(Fetching& job);
  // Cancels all jobs, and returns once no copy is in flight.
  void close();

  // A job ends at a request that fills more.
  const size_t slot_bytes;

 private:
  struct Entry {
    Fetching* job;
    size_t threads = 0;
    std::exception_ptr error = {};
  };

  void serve();

  const Driver driver_;
  void* const stream_;

  std::mutex mutex_;
  std::condition_variable added_, left_;
  MutableBytes unclaimed_;
  std::list<Entry> entries_;
  bool is_closed_ = false;
  Threads threads_;
};

}  // namespace hptio
