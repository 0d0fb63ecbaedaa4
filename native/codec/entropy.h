// The `entropy` codec, for float8 and integers: each byte by its frequency in the chunk, with rANS.
// docs/reference/format.md specifies the bytes.
#pragma once

#include "codec/weights.h"

namespace hptio {

// Of 1 to kMostChunkBytes bytes. Every instruction set gives the same result, which lasts until
// this thread next encodes with this codec.
Bytes encode_entropy(Bytes values);

// Fills `values` exactly, or throws DecodeError. Safe on any input.
void decode_entropy(Bytes stored, MutableBytes values);

}  // namespace hptio
