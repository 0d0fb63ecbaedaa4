// A canonical Huffman code over bytes, seen as a binary tree.
#pragma once

#include "codec/buffers.h"
#include "kernels/planes.h"

namespace hptio {

class HuffmanCode {
 public:
  static constexpr int kMaxLength = 15;

  // A subtree. Symbols are ranked by code length, then by their place in the stored list, so each
  // subtree holds a range of ranks.
  struct Node {
    int first, end, depth;
  };

  // Builds the code for some counts, of which at least two must be above zero.
  static HuffmanCode fit(const Histogram& counts);
  static HuffmanCode read(ByteReader& input);
  uint8_t* write(uint8_t* out) const;

  // Returns how many bits symbols with these counts take in this code.
  size_t coded_bits(const Histogram& counts) const;
  // Maps each symbol to its rank.
  ByteMap ranks() const;

  Node root() const { return {0, size_, 0}; }
  std::pair<Node, Node> children(Node node) const;
  // Whether all leaves lie at one depth, shallow enough for a single table look-up.
  bool is_flat(Node node) const {
    return length(node.first) == length(node.end - 1) && flat_bits(node) <= kMaxDigitBits;
  }
  int flat_bits(Node node) const { return length(node.first) - node.depth; }
  // Returns the symbols of a subtree, by rank. At least 16 bytes can be read there.
  const uint8_t* symbols(Node node) const { return &symbols_[node.first]; }

 private:
  HuffmanCode(const ByteMap& lengths, int lowest, int highest);
  int length(int rank) const { return ranked_lengths_[rank]; }

  ByteMap lengths_, ranked_lengths_;  // The first is in the order of the list.
  int lowest_, highest_, size_ = 0;
  std::array<uint8_t, 256 + 16> symbols_{};
};

}  // namespace hptio
