// What a load asks for, as a request for each chunk, and how the requests are cut into tasks for
// threads.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "kernels/bytes.h"

namespace hptio {

constexpr size_t kMaxStoredBytes = 2 << 20, kPage = 4096;

// What is done with a chunk's stored bytes. For kDelta and kSparse, `out` holds the base at first.
// kCheck reads nothing, and verifies the checksum of `out` itself.
enum class Decoding { kNone, kWeights, kDelta, kCheck, kEntropy, kSparse };

// Whether to read with direct I/O, which bypasses the page cache.
enum class Direct { kNever, kIfUncached, kAlways };

// Says where a chunk is stored, and where its decoded bytes go.
struct ChunkRequest {
  int file;
  Direct direct;
  uint64_t offset;
  size_t size;
  std::optional<uint32_t> crc;
  Decoding decoding;
  MutableBytes out;  // Of the stored size, if there is no decoding.
  // For kCheck: what is first done to `out`, such as a cast.
  const std::function<void(MutableBytes)>* change = nullptr;
};

// The bytes of a file from `offset` on, already in memory.
struct FileRange {
  uint64_t offset;
  Bytes bytes;
};

// One direct read that serves neighbouring requests. It begins at a page boundary.
struct DirectRead {
  int file;
  uint64_t begin, end;

  size_t ring_bytes() const { return ceil_div(end - begin, kPage) * kPage; }
};

// The requests that one thread does at once.
struct Task {
  // The range of requests. If one builds on the output of another, both are in the same task.
  size_t first, end;
  // The size of the memory that they fill.
  size_t bytes = 0;
  // Requests that these do not cover are read through the page cache.
  std::vector<DirectRead> reads = {};

  size_t ring_bytes() const;
};

struct TaskSizes {
  // Tasks fill about this much, and less towards the end, so that all threads end together.
  size_t bytes, threads;
  // The most memory that a task's direct reads may take.
  size_t ring_bytes;
};

// Makes the smallest possible tasks: each is a request, with those before it that fill the same
// memory.
std::vector<Task> group_by_output(std::span<const ChunkRequest> requests);

std::vector<Task> cut_into_tasks(std::span<const ChunkRequest> requests, TaskSizes sizes);

}  // namespace hptio
