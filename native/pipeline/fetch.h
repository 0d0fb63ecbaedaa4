// The inner loop of a load: read a chunk, check it and decode it while it is still in the cache.
#pragma once

#include <string>

#include "pipeline/request.h"

namespace hptio {

struct Damage {
  size_t request;
  std::string what;
};

// Both do the requests in order, and stop at the first damaged chunk.

// From their files. Without `room` for a ReadAhead, all goes through the page cache. Throws
// std::system_error if a read fails.
std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests, MutableBytes room);

// From memory that holds every requested range.
std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests, Fetched held);

}  // namespace hptio
