// A list of requests, cut into what one thread takes on at once.
#pragma once

#include <vector>

#include "pipeline/request.h"

namespace hptio {

// One read past the page cache, for neighbouring requests. It begins with a page.
struct DirectRead {
  int file;
  uint64_t begin, end;

  size_t room() const { return ceil_div(end - begin, kPage) * kPage; }
};

struct Task {
  // Its requests. Whatever one of them builds on is among them.
  size_t first, end;
  // Of the memory that they fill.
  size_t bytes = 0;
  // The page cache serves the requests that these do not hold.
  std::vector<DirectRead> reads = {};

  size_t room() const;
};

struct TaskSizes {
  // Tasks fill about this much, and less towards the end, so that all threads end together.
  size_t bytes, threads;
  // The most that a task's direct reads may take.
  size_t room;
};

// The smallest tasks there can be: a request, with those before it that fill the same memory.
std::vector<Task> inseparable(std::span<const ChunkRequest> requests);

std::vector<Task> cut_into_tasks(std::span<const ChunkRequest> requests, TaskSizes sizes);

}  // namespace hptio
