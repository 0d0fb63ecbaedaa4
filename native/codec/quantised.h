// The `quantised` codec: GGUF blocks, given the weights that they were made of.
// docs/reference/quantised-codec.md specifies the bytes.
#pragma once

#include "codec/gguf_blocks.h"
#include "kernels/rounding.h"

namespace hptio {

// A chunk is any range of at most kMostChunkBytes in a run of blocks.
struct QuantisedChunk {
  const BlockType& type;
  size_t lead;   // How many bytes come before the first whole block.
  Bytes values;  // The weights of the whole blocks.
  FloatType values_type;
};

// The room that encode_quantised needs.
size_t quantised_bound(size_t raw_bytes);

// Returns the size of the result. Every instruction set gives the same bytes.
size_t encode_quantised(Bytes raw, const QuantisedChunk& chunk, MutableBytes out);

// Fills `raw` exactly, or throws DecodeError. Safe on any input.
void decode_quantised(Bytes stored, const QuantisedChunk& chunk, MutableBytes raw);

}  // namespace hptio
