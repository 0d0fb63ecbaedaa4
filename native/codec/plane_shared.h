// What the encoder and the decoder of planes share.
#pragma once

#include "codec/per_thread.h"
#include "codec/plane.h"

namespace hptio {

enum Mode : uint8_t { kStored = 0, kConstant = 1, kTree = 2, kSifted = 3, kSparse = 4, kCut = 5 };

// In a sparse plane, this byte announces a gap of two bytes.
constexpr size_t kLongGap = 255;

// The odd multiple of 64 keeps buffers that lie side by side out of each other's cache sets.
constexpr size_t kPlaneBytes = kBlockValues + 13 * 64;

struct Workspace {
  alignas(64) uint8_t planes[kMaxWidth][kPlaneBytes];
  alignas(64) uint8_t cut[kPlaneBytes];  // What is left of the symbols of a cut plane.
  // The encoder needs room for a run of symbols on each level of the tree.
  alignas(64) uint8_t scratch[(PrefixCode::kMaxLength + 3) * kPlaneBytes];
};

constexpr uint64_t each_byte(int byte) { return static_cast<uint8_t>(byte) * 0x0101010101010101u; }

// Each of eight bytes to the left, by 0 to 8 bits.
constexpr uint64_t rotate_bytes(uint64_t bytes, int by) {
  const uint64_t stay = each_byte(255 << by);
  return (bytes << by & stay) | (bytes >> (8 - by) & ~stay);
}

inline Workspace& workspace() { return of_this_thread<Workspace>(); }

}  // namespace hptio
