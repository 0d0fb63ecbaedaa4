// The inner loop of a save: chooses a chunk's codec, encodes it, and checksums it while it is in
// the cache.
#pragma once

#include <vector>

#include "codec/codecs.h"

namespace hptio {

// The format's ids for those codecs that the core can choose.
enum class Codec : uint8_t {
  kNone = 0,
  kWeights = 1,
  kDelta = 6,
  kUnchanged = 7,
  kEntropy = 9,
  kSparse = 10,
  kCutWeights = 12
};

// Which codecs a chunk may have, unless it equals its base.
enum class Coding {
  kRaw,
  kRawOrDelta,
  kSmallest,  // Any codec, or raw bytes if those are smaller.
  kNeverRaw,  // The weights codec or a delta, even if raw bytes are smaller.
};

// Coding a smaller chunk would cost more than it saves, so kSmallest does not.
constexpr size_t kMinWorthCoding = 512;

// Some raw bytes of a tensor, and how to encode them.
struct RawChunk {
  Bytes raw;
  EncodeOptions options;
  Coding coding;
};

struct EncodedChunk {
  Codec codec;
  // For kNone, the size and checksum are those of the raw bytes, which are not copied.
  size_t size;
  uint32_t crc;
  uint32_t base_crc = 0;
  // The table that lets its blocks be read alone, if it gets one: the chunk's first byte, and for
  // each block where it ends and the checksum so far.
  std::vector<uint8_t> blocks = {};
};

// Encodes a chunk into `out`, which needs twice its weights_bound.
EncodedChunk encode_chunk(const RawChunk& chunk, MutableBytes out);

// Cuts a range of a tensor into chunks, and appends them.
void cut_into_chunks(const RawChunk& range, size_t chunk_bytes, std::vector<RawChunk>& chunks);

}  // namespace hptio
