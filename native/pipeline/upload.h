// Loads chunks into a GPU's memory. Each thread reads into two pinned buffers in turn and queues
// their copies, so no byte waits for the interpreter.
#pragma once

#include <list>

#include "pipeline/fetch.h"

namespace hptio {

// The functions of CUDA's driver that an upload calls, as pointers, so that nothing links to it.
// Each returns 0, or the number of an error.
struct CudaDriver {
  int (*context_of_stream)(void* stream, void** context);
  int (*set_context)(void* context);
  int (*create_event)(void** event, unsigned flags);
  int (*record_event)(void* event, void* stream);
  int (*wait_for_event)(void* event);
  int (*destroy_event)(void* event);
  int (*copy)(uint64_t device, const void* host, size_t size, void* stream);
};

// A pool of threads that do jobs whose requests name addresses on the GPU.
class Uploader {
 public:
  // Starts a thread for each two buffers of `slot` bytes that `pinned` holds.
  Uploader(CudaDriver driver, void* stream, MutableBytes pinned, size_t slot);
  ~Uploader() { close(); }

  // Queues a job. It must live until it is waited for or removed.
  void add(FetchJob& job);
  // Waits up to `time`, and returns whether the job has ended, with its copies queued. If so,
  // throws what a thread met: std::system_error from a read, or std::runtime_error from the driver.
  bool wait(FetchJob& job, std::chrono::duration<double> time);
  // Cancels the job, and returns once no thread is in it.
  void remove(FetchJob& job);
  // Cancels all jobs, and returns once no copy is in flight.
  void close();

  // The size of a pinned buffer. A job stops at a request that fills more than this.
  const size_t slot_bytes;

 private:
  struct Entry {
    FetchJob* job;
    size_t threads = 0;
    std::exception_ptr error = {};
  };

  void serve();

  const CudaDriver driver_;
  void* const stream_;

  std::mutex mutex_;
  std::condition_variable job_added_, thread_left_;
  MutableBytes unclaimed_;
  std::list<Entry> entries_;
  bool is_closed_ = false;
  IoThreads threads_;
};

}  // namespace hptio
