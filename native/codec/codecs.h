// The core's four lossless codecs, each of which works on one chunk of a tensor.
// docs/reference/format.md and quantised-codec.md specify their bytes.
//
// Every instruction set encodes to the same bytes. Every decoder is safe on any input: it fills its
// output exactly, or throws DecodeError.
#pragma once

#include <optional>

#include "codec/buffers.h"
#include "codec/gguf_blocks.h"
#include "kernels/rounding.h"

namespace hptio {

constexpr size_t kMaxChunkBytes = 1 << 20;
constexpr int kMaxMantissaBits = 12;

// The `weights` codec, for any values, alone or as differences from a base. ----------------------

// A chunk's first byte is the width of its values plus one of these forms. The first two hold
// blocks of planes (plane.h), and the last two hold a model (modelled.h).
enum Form : uint8_t { kBlocks = 0x00, kMovedSign = 0x10, kRansTokens = 0x20, kPlaneTokens = 0x30 };

// Where a chunk lies in its tensor: the length of a row, or 0, and the index of its first value.
// Any grid gives correct results, and the true one compresses best.
struct Grid {
  size_t columns, first;
};

struct EncodeOptions {
  size_t width;  // 1, 2, 4 or 8 bytes
  // How many of a float's top 16 bits belong to its mantissa. 0 for other values, and for bytes.
  int mantissa_bits = 0;
  bool thorough = false;
  Grid grid = {};
  // Empty, or as many values as the chunk has. Then only the differences are stored.
  Bytes base = {};
};

struct EncodedWeights {
  size_t size;
  bool has_cut_planes = false;  // Such a chunk has a codec id of its own.
};

// Returns the size of the buffer that encode_weights needs, which is more than it ever keeps.
size_t weights_bound(size_t raw_bytes);

EncodedWeights encode_weights(Bytes values, const EncodeOptions& options, MutableBytes out);

// Estimates from a sample what encode_weights gives if it is not thorough and has no base.
size_t estimate_weights(Bytes values, const EncodeOptions& options);

// Decodes into `values`, which must hold the base at first if `over_base`.
void decode_weights(Bytes stored, bool over_base, MutableBytes values);

// Guesses quickly whether a dictionary coder such as zstd would beat these codecs.
bool looks_repetitive(Bytes data);

// The `entropy` codec, for float8 and integers: each byte by its frequency in the chunk. --------

// Encodes at least one byte. The result lasts until this thread's next call.
Bytes encode_entropy(Bytes values);

void decode_entropy(Bytes stored, MutableBytes values);

// The `sparse` codec, for 16-bit floats of which few differ from a base. ------------------------

// Encodes the changes from `base`. The result lasts until this thread's next call.
Bytes encode_sparse(Bytes values, Bytes base, int mantissa_bits);

// Does the same, but only if few values have changed and it clearly beats a delta of `delta_bytes`.
std::optional<Bytes> sparse_if_better(Bytes values, const EncodeOptions& options,
                                      size_t delta_bytes);

// Applies the changes to `values`, which must hold the base at first.
void decode_sparse(Bytes stored, MutableBytes values);

// The `quantised` codec, for GGUF blocks, given the weights that they were made from. -----------

// What both sides know of a chunk, which may begin and end in the middle of a block.
struct QuantisedChunk {
  const BlockType& type;
  size_t lead;   // How many bytes come before the first whole block.
  Bytes values;  // The weights of the whole blocks.
  FloatType values_type;
};

// Returns the size of the buffer that encode_quantised needs.
size_t quantised_bound(size_t raw_bytes);

// Encodes `raw` into `out`, and returns the size of the result.
size_t encode_quantised(Bytes raw, const QuantisedChunk& chunk, MutableBytes out);

void decode_quantised(Bytes stored, const QuantisedChunk& chunk, MutableBytes raw);

}  // namespace hptio
