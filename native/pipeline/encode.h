// The inner loop of a save: choose a chunk's codec, encode it, and sum it while it is in the cache.
#pragma once

#include <vector>

#include "codec/codecs.h"

namespace hptio {

// Those of the format's ids that the core can choose.
enum class Codec : uint8_t {
  kNone = 0,
  kWeights = 1,
  kDelta = 6,
  kUnchanged = 7,
  kEntropy = 9,
  kSparse = 10,
  kCutWeights = 12
};

// What a chunk may become, if it does not equal its base. Each allows more than the one before.
enum class Coding { kRaw, kRawOrDelta, kSmallest, kNeverRaw };

// Coding a smaller chunk would cost more than it saves, so kSmallest does not.
constexpr size_t kLeastWorthCoding = 512;

struct ToEncode {
  Bytes raw;
  EncodeOptions options;
  Coding coding;
};

struct EncodedChunk {
  Codec codec;
  // For kNone, these are of the raw bytes, which are not copied.
  size_t size;
  uint32_t crc;
  uint32_t base_crc = 0;
  // If its blocks can be read alone: its first byte, and where each ends with the checksum so far.
  std::vector<uint8_t> blocks = {};
};

// `out` needs twice the weights_bound of the chunk.
EncodedChunk encode_chunk(const ToEncode& chunk, MutableBytes out);

// Cuts a range of a tensor into chunks, and appends them.
void cut_into_chunks(const ToEncode& range, size_t chunk_bytes, std::vector<ToEncode>& chunks);

}  // namespace hptio
