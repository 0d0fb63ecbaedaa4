// The lossless `weights` codec, one chunk at a time. docs/format.md specifies the bytes.
#pragma once

#include "codec/reader.h"
#include "kernels/planes.h"

namespace hptio {

// The room that encode_weights needs, which is more than it ever returns.
size_t weights_bound(size_t raw_bytes);

// Returns the size of the result. Every instruction set gives the same bytes.
size_t encode_weights(Bytes values, ValueLayout layout, bool thorough, MutableBytes out);

// Fills `values` exactly, or throws DecodeError. Safe on any input.
void decode_weights(Bytes stored, MutableBytes values);

// A quick guess at whether a dictionary coder would find more than an entropy coder can.
bool looks_repetitive(Bytes data);

}  // namespace hptio
