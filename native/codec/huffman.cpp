#include "codec/huffman.h"

#include <algorithm>
#include <numeric>

namespace hptio {
namespace {

// Returns the symbol at a place of the stored list. The list is rotated by one bit: once the sign
// has moved, an exponent's lowest bit is on top, and so a plane of exponents needs only a short
// list.
uint8_t symbol_at(int place) { return std::rotr(static_cast<uint8_t>(place), 1); }

// Sorts the leaves. For many, a radix sort is faster, since it has no branches to mispredict.
void sort_by_count(std::span<uint32_t> leaves) {
  if (leaves.size() < 32) return std::sort(leaves.begin(), leaves.end());
  const int bits = std::bit_width(std::ranges::max(leaves));
  for (int shift = 8; shift < bits; shift += 6) {
    uint32_t starts[65] = {}, sorted[256];
    for (const uint32_t leaf : leaves) ++starts[(leaf >> shift & 63) + 1];
    std::partial_sum(starts, starts + 64, starts);
    for (const uint32_t leaf : leaves) sorted[starts[leaf >> shift & 63]++] = leaf;
    std::copy_n(sorted, leaves.size(), leaves.begin());
  }
}

// Finds the code lengths by Huffman's algorithm with two queues, and returns the greatest. `leaves`
// holds count << 8 | place, sorted.
int assign_lengths(std::span<const uint32_t> leaves, uint32_t min_count, ByteMap& lengths) {
  const size_t n = leaves.size(), root = 2 * n - 2;
  // Each queue ends with a weight that is never taken, so that choosing needs no branch.
  uint32_t leaf_weight[257], inner_weight[256];
  uint16_t parent[511];
  for (size_t i = 0; i < n; ++i) leaf_weight[i] = std::max(leaves[i] >> 8, min_count);
  leaf_weight[n] = UINT32_MAX;
  for (size_t node = 0, leaf = 0, inner = 0; node + 1 < n; ++node) {
    inner_weight[node] = UINT32_MAX;
    uint32_t weight = 0;
    for (int side = 0; side < 2; ++side) {
      const size_t take_leaf = leaf_weight[leaf] <= inner_weight[inner];
      weight += std::min(leaf_weight[leaf], inner_weight[inner]);
      parent[take_leaf * leaf + (1 - take_leaf) * (n + inner)] = static_cast<uint16_t>(n + node);
      leaf += take_leaf;
      inner += 1 - take_leaf;
    }
    inner_weight[node] = weight;
  }
  uint8_t depth[511];
  depth[root] = 0;
  for (size_t node = root; node-- > 0;) depth[node] = static_cast<uint8_t>(depth[parent[node]] + 1);
  for (size_t i = 0; i < n; ++i) lengths[leaves[i] & 255] = depth[i];
  return *std::max_element(depth, depth + n);
}

}  // namespace

HuffmanCode::HuffmanCode(const ByteMap& lengths, int lowest, int highest)
    : lengths_(lengths), lowest_(lowest), highest_(highest) {
  int per_length[kMaxLength + 1] = {}, next_rank[kMaxLength + 1], code_space = 0;
  // Lists the used places without a branch, since the gaps cannot be predicted.
  uint8_t places[256];
  size_t used = 0;
  for (int place = lowest; place <= highest; ++place) {
    places[used] = static_cast<uint8_t>(place);
    used += lengths[place] != 0;
  }
  for (const uint8_t place : Bytes(places, used)) ++per_length[lengths[place]];
  for (int length = 1; length <= kMaxLength; ++length) {
    next_rank[length] = size_;
    size_ += per_length[length];
    code_space += per_length[length] << (kMaxLength - length);
  }
  if (code_space != 1 << kMaxLength)
    throw DecodeError("the lengths of a Huffman code do not form a complete tree");
  for (const uint8_t place : Bytes(places, used)) {
    const int rank = next_rank[lengths[place]]++;
    symbols_[rank] = symbol_at(place);
    ranked_lengths_[rank] = lengths[place];
  }
}

HuffmanCode HuffmanCode::fit(const Histogram& counts) {
  uint32_t leaves[256];
  size_t n = 0;
  for (int place = 0; place < 256; ++place) {
    if (const uint32_t count = counts[symbol_at(place)]) leaves[n++] = count << 8 | place;
  }
  const int lowest = leaves[0] & 255, highest = leaves[n - 1] & 255;
  sort_by_count({leaves, n});
  // Overrating the rarest symbols costs almost nothing, and gathers them in a few flat subtrees.
  ByteMap lengths{};
  for (uint32_t min_count = 4; assign_lengths({leaves, n}, min_count, lengths) > kMaxLength;)
    min_count *= 2;
  return {lengths, lowest, highest};
}

HuffmanCode HuffmanCode::read(ByteReader& input) {
  const int lowest = input.read<uint8_t>(), highest = input.read<uint8_t>();
  if (highest <= lowest) throw DecodeError("a Huffman code has fewer than two symbols");
  const Bytes nibbles = input.take((highest - lowest) / 2 + 1);
  expect_zero_padding(nibbles, 4 * (highest - lowest + 1));
  ByteMap lengths{};
  for (int i = 0; i <= highest - lowest; ++i)
    lengths[lowest + i] = (nibbles[i / 2] >> (i % 2 * 4)) & 15;
  return {lengths, lowest, highest};
}

uint8_t* HuffmanCode::write(uint8_t* out) const {
  *out++ = static_cast<uint8_t>(lowest_);
  *out++ = static_cast<uint8_t>(highest_);
  for (int place = lowest_; place <= highest_; place += 2) {
    *out++ =
        static_cast<uint8_t>(lengths_[place] | (place < highest_ ? lengths_[place + 1] << 4 : 0));
  }
  return out;
}

size_t HuffmanCode::coded_bits(const Histogram& counts) const {
  size_t bits = 0;
  for (int rank = 0; rank < size_; ++rank) bits += counts[symbols_[rank]] * length(rank);
  return bits;
}

ByteMap HuffmanCode::ranks() const {
  ByteMap ranks{};
  for (int rank = 0; rank < size_; ++rank) ranks[symbols_[rank]] = static_cast<uint8_t>(rank);
  return ranks;
}

std::pair<HuffmanCode::Node, HuffmanCode::Node> HuffmanCode::children(Node node) const {
  int middle = node.first;
  for (int space = 1 << (kMaxLength - node.depth - 1); space > 0; ++middle) {
    space -= 1 << (kMaxLength - length(middle));
  }
  return {{node.first, middle, node.depth + 1}, {middle, node.end, node.depth + 1}};
}

}  // namespace hptio
