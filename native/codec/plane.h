// One plane of one block: stored, constant, Huffman-coded with a bitmap for each tree node, or
// sifted: two bits a symbol for the three commonest, and a plane of the others.
#pragma once

#include "codec/prefix_code.h"

namespace hptio {

constexpr size_t kBlockValues = 32768;
// The odd multiple of 64 keeps buffers that lie side by side out of each other's cache sets.
constexpr size_t kPlaneBytes = kBlockValues + 13 * 64;

// The encoder needs room for a run of symbols on each level of the tree.
constexpr size_t kEncodeScratchBytes = (PrefixCode::kMaxLength + 3) * kPlaneBytes;

// A plane takes at most n + 1 bytes, but an attempt that is then dropped can reach this far.
constexpr size_t plane_attempt_bytes(size_t n) { return 3 * n + 1024; }

// `thorough` counts every symbol instead of a sample, and accepts any gain however slow to decode.
// `symbols` lies in a buffer of kPlaneBytes. Returns the end of what it wrote.
uint8_t* encode_plane(uint8_t* symbols, size_t n, bool thorough, uint8_t* scratch, uint8_t* out);

// Decodes all planes of a block into its `n` values. `buffers` is one more than the planes.
void decode_block(Reader& input, size_t n, ValueLayout layout, uint8_t (*buffers)[kPlaneBytes],
                  uint8_t* values);

}  // namespace hptio
