// The inner loop of a load: reads a chunk, then checks and decodes it while it is still in the
// cache.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <string>

#include "pipeline/read_ahead.h"

namespace hptio {

// Which request found a damaged chunk, and what is wrong with it.
struct DamagedChunk {
  size_t request;
  std::string what;
};

// Does the requests in order, through the page cache, and stops at the first damaged chunk. Throws
// std::system_error if a read fails.
std::optional<DamagedChunk> fetch_chunks(std::span<const ChunkRequest> requests);

// Does the same from memory that holds every requested range.
std::optional<DamagedChunk> fetch_chunks(std::span<const ChunkRequest> requests, FileRange held);

// A list of requests that any number of threads work on together. A request may build on what those
// just before it have left in its output.
class FetchJob {
 public:
  // Does some requests, and returns whether all were undamaged.
  using Fill = std::function<bool(std::span<const ChunkRequest>)>;
  // Points a task's requests at other memory, and passes them to the Fill. Uploads use this.
  using Redirect = std::function<bool(std::span<const ChunkRequest>, const Fill&)>;

  // Cuts the requests into tasks. Direct reads go into `ring`; if it is empty, there are none.
  FetchJob(std::span<const ChunkRequest> requests, size_t task_bytes, size_t threads,
           MutableBytes ring);

  // Does tasks for about that long. Throws std::system_error if a read fails.
  void work(std::chrono::duration<double> time, const Redirect& redirect = {});
  // Returns how many bytes all threads have filled since the last call.
  size_t take_progress() { return progress_.exchange(0); }
  // Whether another call of `work` would find a task. After damage or an error, none does.
  bool has_work() const { return next_ < tasks_.size(); }
  // Returns how many requests from the start are done.
  size_t done() const;

  // Stops new tasks from starting.
  void cancel();
  // Cancels, and waits for the reads in flight. Only one thread at a time may call it.
  void stop();

 private:
  bool run(size_t task, const Redirect& redirect);

  std::span<const ChunkRequest> requests_;
  MutableBytes ring_;
  std::vector<Task> tasks_;
  ReadAhead ahead_;
  std::atomic<size_t> next_ = 0, progress_ = 0;
};

}  // namespace hptio
