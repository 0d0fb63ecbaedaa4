#pragma once

#include <functional>
#include <optional>

#include "kernels/bytes.h"

namespace hptio {

constexpr size_t kMostStoredBytes = 2 << 20, kPage = 4096;

// What becomes of the stored bytes. For kDelta and kSparse, `out` holds the base at first. kCheck
// has none, and its checksum is that of `out`.
enum class Decoding { kNone, kWeights, kDelta, kCheck, kEntropy, kSparse };

// Whether to read past the page cache.
enum class Direct { kNever, kIfUncached, kAlways };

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

// Bytes of a file, from `offset` on, that are in memory already.
struct Fetched {
  uint64_t offset;
  Bytes bytes;
};

}  // namespace hptio
