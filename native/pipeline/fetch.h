// The inner loop of a load: read a chunk, check it and decode it while it is still in the cache.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <string>

#include "pipeline/read_ahead.h"

namespace hptio {

struct Damage {
  size_t request;
  std::string what;
};

// Both do the requests in order, and stop at the first damaged chunk.

// From their files, through the page cache. Throws std::system_error if a read fails.
std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests);

// From memory that holds every requested range.
std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests, Fetched held);

// Requests that any number of threads work on together. A request may build on what those just
// before it have left in its memory.
class Fetching {
 public:
  // Does requests, and says whether all were sound.
  using Fill = std::function<bool(std::span<const ChunkRequest>)>;
  // Has a task's requests done by a Fill, in other memory than they name.
  using Relay = std::function<bool(std::span<const ChunkRequest>, const Fill&)>;

  // Direct reads go into `room`. Without that, all goes through the page cache.
  Fetching(std::span<const ChunkRequest> requests, size_t task_bytes, size_t threads,
           MutableBytes room);

  // Does tasks for about that long. Throws std::system_error if a read fails.
  void work(std::chrono::duration<double> time, const Relay& relay = {});
  // The bytes that any thread has filled since the last call.
  size_t take_progress() { return progress_.exchange(0); }
  // Whether another call of `work` would find a task. After damage or an error, none does.
  bool has_work() const { return next_ < tasks_.size(); }
  // How many requests are done, with all before them.
  size_t done() const;

  // No more tasks are started.
  void cancel();
  // Also waits for the reads that are in flight. For one thread at a time.
  void stop();

 private:
  bool run(size_t task, const Relay& relay);

  std::span<const ChunkRequest> requests_;
  MutableBytes room_;
  std::vector<Task> tasks_;
  ReadAhead ahead_;
  std::atomic<size_t> next_ = 0, progress_ = 0;
};

}  // namespace hptio
