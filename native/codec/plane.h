// One plane of one block: stored, constant, sparse, Huffman-coded with a bitmap for each tree node,
// sifted: two bits a symbol for the three commonest, and a plane of the others,
// or cut: the bits that are noise as they are, and a plane of the others.
#pragma once

#include <optional>
#include <vector>

#include "codec/prefix_code.h"

namespace hptio {

constexpr size_t kBlockValues = 32768;

// A plane takes at most n + 1 bytes, but an attempt that is then dropped can reach this far.
constexpr size_t plane_attempt_bytes(size_t n) { return 3 * n + 1024; }

enum class Effort {
  kFastWithCuts,
  // Judges by a sample, and passes over gains that are slow to decode.
  kFast,
  kThorough
};

// Of a symbol that is rotated left so far, so many of the lowest bits are noise.
struct Cut {
  uint8_t rotation = 0, bits = 0;
};

// Writes the lowest `planes` planes of each block of a chunk.
class PlaneEncoder {
 public:
  PlaneEncoder(ValueLayout layout, size_t planes, Effort effort)
      : layout_(layout), planes_(planes), effort_(effort) {}

  void encode(Bytes values, Output& out);
  bool has_cut() const { return has_cut_; }

 private:
  ValueLayout layout_;
  size_t planes_;
  Effort effort_;
  size_t noisy_ = 0;  // How many planes, from the lowest on, the last block stored as they were.
  std::optional<Cut> cuts_[kMaxWidth];  // For each plane, what the last search found.
  bool has_cut_ = false;
};

// Decodes all planes of a block.
void decode_block(Reader& input, ValueLayout layout, MutableBytes values);

// Plane `k` of a block alone. The symbols last until this thread next decodes a plane `k`.
const uint8_t* decode_plane(Reader& input, size_t n, size_t k);

Histogram count_bytes(Bytes bytes);

// A list of at most kBlockValues bytes, as a plane.
void write_plane(Bytes symbols, Output& out);
std::vector<uint8_t> read_plane(Reader& input, size_t n);

}  // namespace hptio
