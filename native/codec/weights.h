// The lossless `weights` codec, one chunk at a time. docs/reference/format.md specifies the bytes.
#pragma once

#include "codec/scales.h"

namespace hptio {

constexpr size_t kMostChunkBytes = 1 << 20;

// A chunk's first byte is its width plus one of these.
enum Form : uint8_t { kBlocks = 0x00, kMovedSign = 0x10, kRansTokens = 0x20, kPlaneTokens = 0x30 };

struct EncodeOptions {
  size_t width;  // 1, 2, 4 or 8 bytes
  // How many of a float's top 16 bits belong to its mantissa. 0 for other values, and for bytes.
  int mantissa_bits = 0;
  bool thorough = false;
  Grid grid = {};
  // Empty, or as many values, of which only the differences are stored.
  Bytes base = {};
};

// The room that encode_weights needs, which is more than it ever returns.
size_t weights_bound(size_t raw_bytes);

struct EncodedWeights {
  size_t size;
  // Such a chunk has a codec number of its own.
  bool has_cut_planes = false;
};

// Every instruction set gives the same bytes.
EncodedWeights encode_weights(Bytes values, const EncodeOptions& options, MutableBytes out);

// About what encode_weights returns if it is not thorough and has no base, judged by a sample.
size_t estimate_weights(Bytes values, const EncodeOptions& options);

// Fills `values` exactly, or throws DecodeError. Safe on any input. With `over_base`, `values`
// holds the base at first.
void decode_weights(Bytes stored, bool over_base, MutableBytes values);

// A quick guess at whether a dictionary coder would find more than an entropy coder can.
bool looks_repetitive(Bytes data);

}  // namespace hptio
