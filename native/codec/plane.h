// Codes the planes of a block of values. Plane k holds byte k of each value, and has one of these
// modes:
//
//   stored    its bytes, called symbols, as they are
//   constant  one symbol
//   sparse    the usual symbol, and a list of the exceptions
//   tree      a Huffman code, with a bitmap for each node of its tree
//   sifted    two bits a symbol to name one of three common ones, and a plane of the rest
//   cut       the bits that are noise as they are, and a plane of the other bits
#pragma once

#include <optional>
#include <vector>

#include "codec/huffman.h"

namespace hptio {

// A chunk is cut into blocks of this many values, each of which can be decoded alone.
constexpr size_t kBlockValues = 32768;

// Returns how far encoding `n` symbols may write. The result takes at most n + 1 bytes, but an
// attempt that is dropped can take more.
constexpr size_t plane_attempt_bytes(size_t n) { return 3 * n + 1024; }

enum class Effort {
  kFast,          // Judges by a sample, and passes over gains that are slow to decode.
  kFastWithCuts,  // The same, and may cut planes.
  kThorough,      // Counts every symbol.
};

// Which bits of a symbol are noise: the lowest `bits`, once it is rotated left by `rotation`.
struct Cut {
  uint8_t rotation = 0, bits = 0;
};

// Writes the lowest `planes` planes of each block of a chunk.
class PlaneEncoder {
 public:
  PlaneEncoder(ValueLayout layout, size_t planes, Effort effort)
      : layout_(layout), planes_(planes), effort_(effort) {}

  void encode(Bytes values, ByteWriter& out);
  bool has_cut() const { return has_cut_; }

 private:
  ValueLayout layout_;
  size_t planes_;
  Effort effort_;
  // How many planes, from the lowest on, the last block stored as they were.
  size_t stored_planes_ = 0;
  std::optional<Cut> cuts_[kMaxWidth];  // For each plane, what the last search found.
  bool has_cut_ = false;
};

// Decodes all planes of a block.
void decode_block(ByteReader& input, ValueLayout layout, MutableBytes values);

// Decodes plane `k` of a block. The symbols last until this thread next decodes a plane `k`.
const uint8_t* decode_plane(ByteReader& input, size_t n, size_t k);

Histogram count_bytes(Bytes bytes);

// Writes a list of bytes, as one plane for each kBlockValues of them.
void write_planes(Bytes symbols, ByteWriter& out);
// Reads such a list, which must fit one plane.
std::vector<uint8_t> read_plane(ByteReader& input, size_t n);

}  // namespace hptio
