// The inner loop of a save: choose a chunk's codec, encode it, and sum it while it is in the cache.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "codec/weights.h"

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

// Consecutive chunks of a tensor, by column.
struct EncodedRun {
  // How much of `out` holds their stored bytes. Nothing, if those are the raw ones.
  std::optional<size_t> used;
  std::vector<Codec> codecs;
  std::vector<uint32_t> sizes, crcs, base_crcs;
  // Whether a dictionary coder is worth a try.
  std::vector<uint8_t> look_repetitive;
  // For the chunks that have them, each with its number in the run.
  std::vector<std::pair<size_t, std::vector<uint8_t>>> blocks;
};

// `out` needs room for all chunks, and for the last what encode_chunk needs.
EncodedRun encode_run(const ToEncode& run, size_t chunk_bytes, MutableBytes out);

}  // namespace hptio
