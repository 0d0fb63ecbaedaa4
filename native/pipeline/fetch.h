// The inner loop of a load: read a chunk, check it and decode it while it is still in the cache.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "kernels/bytes.h"

namespace hptio {

// What becomes of the stored bytes. For kDelta, `out` holds the base at first.
enum class Decoding { kNone, kWeights, kDelta };

struct ChunkRequest {
  uint64_t offset;
  size_t size;
  std::optional<uint32_t> crc;
  Decoding decoding;
  MutableBytes out;  // Of the stored size, if there is no decoding.
};

// Bytes of a file, from `offset` on, that are in memory already.
struct Fetched {
  uint64_t offset;
  Bytes bytes;
};

struct Damage {
  size_t request;
  std::string what;
};

// `source` is a file descriptor, or holds every requested range. Stops at the first damaged chunk.
// Throws std::system_error if a read fails.
std::optional<Damage> fetch_chunks(std::variant<int, Fetched> source,
                                   std::span<const ChunkRequest> requests);

}  // namespace hptio
