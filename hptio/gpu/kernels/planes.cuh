// Decodes the planes of the weights codec. docs/reference/format.md specifies the bytes.
//
// Each thread owns 128 symbols in a row, and keeps the set of those that pass through the node at
// hand. A prefix sum of the sets' sizes says where its bits lie in the node's bitmap, and how long
// that is. So a tree is decoded in the order in which it is stored, and no symbol is ever moved.
#pragma once

#include "task.cuh"

enum Mode { kStored, kConstant, kTree, kSifted, kSparse, kCut };

constexpr unsigned kOwned = kBlockValues / kThreads, kWords = kOwned / 32;
constexpr unsigned kMostLength = 15, kMostFlatBits = 4;

// Four spare bytes after each thread's symbols put the threads of a warp on different banks.
__shared__ uint8_t symbols[kThreads * (kOwned + 4)];
__shared__ uint8_t ranked_symbols[256], ranked_lengths[256];

inline uint8_t& symbol_at(unsigned i) { return symbols[i + i / kOwned * 4]; }

// A subset of this thread's symbols, with a bit for each.
struct Set {
  uint32_t words[kWords];

  unsigned size() const {
    unsigned size = 0;
    for (const uint32_t word : words) size += __popc(word);
    return size;
  }
};

// Gives the symbols of a word of a set, in their order, what `next()` returns.
template <class Next>
void assign(unsigned word, uint32_t members, Next next) {
  uint8_t* const owned = &symbol_at(threadIdx.x * kOwned) + 32 * word;
  for (; members; members &= members - 1) owned[__ffs(members) - 1] = next();
}

template <class Next>
void assign(const Set& set, Next next) {
#pragma unroll
  for (unsigned word = 0; word < kWords; ++word) assign(word, set.words[word], next);
}

// Ranks the symbols by the length of their code, and then by their place. A thread takes a place.
inline void read_code(Reader& input) {
  const unsigned first = input.read(1), last = input.read(1);
  if (!input.expect(first < last)) return;
  const uint8_t* const halves = input.take_bits(4 * (last - first + 1));
  if (!input.ok) return;
  const auto length_at = [&](unsigned place) -> unsigned {
    return halves[(place - first) / 2] >> (place - first) % 2 * 4 & 15;
  };
  const unsigned mine = threadIdx.x, length = mine < first || mine > last ? 0 : length_at(mine);
  if (length) {
    unsigned rank = 0;
    for (unsigned place = first; place <= last; ++place) {
      const unsigned other = length_at(place);
      rank += other && (other < length || (other == length && place < mine));
    }
    ranked_symbols[rank] = mine >> 1 | mine << 7;
    ranked_lengths[rank] = length;
  }
  input.expect(sum_in_block(length ? 1 << (kMostLength - length) : 0).total == 1 << kMostLength);
}

inline void decode_flat(Reader& input, const Set& set, unsigned rank, unsigned bits) {
  if (bits == 0) return assign(set, [symbol = ranked_symbols[rank]] { return symbol; });
  Sums sums = sum_in_block(set.size());
  const uint8_t* const bitmaps = input.at;
  for (unsigned j = 0; j < bits; ++j) input.take_bits(sums.total);
  if (!input.ok) return;
#pragma unroll
  for (unsigned word = 0; word < kWords; ++word) {
    const unsigned count = __popc(set.words[word]);
    uint32_t digits[kMostFlatBits];
#pragma unroll
    for (unsigned j = 0; j < kMostFlatBits; ++j)
      digits[j] = j < bits ? bits_at(bitmaps + j * ceil_div(sums.total, 8), sums.before, count) : 0;
    sums.before += count;
    assign(word, set.words[word], [&] {
      unsigned leaf = 0;
#pragma unroll
      for (unsigned j = 0; j < kMostFlatBits; ++j) leaf |= (digits[j] & 1) << j, digits[j] >>= 1;
      return ranked_symbols[rank + leaf];
    });
  }
}

// Takes out of the set those that go right, and returns them.
inline Set split(Reader& input, Set& set) {
  Sums sums = sum_in_block(set.size());
  const uint8_t* const bitmap = input.take_bits(sums.total);
  Set right{};
  if (!input.ok) return right;
#pragma unroll
  for (unsigned word = 0; word < kWords; ++word) {
    const unsigned count = __popc(set.words[word]);
    uint32_t bits = bits_at(bitmap, sums.before, count);
    sums.before += count;
    for (uint32_t rest = set.words[word]; rest; rest &= rest - 1, bits >>= 1)
      right.words[word] |= bits & 1 ? rest & -rest : 0;
    set.words[word] ^= right.words[word];
  }
  return right;
}

inline void decode_tree(Reader& input, Set set) {
  read_code(input);
  struct Node {
    Set set;
    unsigned depth;
  } waiting[kMostLength];
  // Lengths rise with the rank, so a node's first leaf is its highest, and it has at least as many
  // as a flat one would.
  for (unsigned rank = 0, depth = 0, count = 0; input.ok;) {
    const unsigned length = ranked_lengths[rank], bits = length - depth;
    if (bits > kMostFlatBits || ranked_lengths[rank + (1 << bits) - 1] != length) {
      const Set right = split(input, set);
      waiting[count++] = {right, ++depth};
      continue;
    }
    decode_flat(input, set, rank, bits);
    if (count-- == 0) return;
    rank += 1 << bits, set = waiting[count].set, depth = waiting[count].depth;
  }
}

// The list can only be read from its start, so each thread reads it all and keeps what it owns.
inline void decode_sparse(Reader& input, const Set& set) {
  const Sums sums = sum_in_block(set.size());
  const uint8_t usual = input.read(1);
  unsigned left = input.read(2), passed = 0, listed = 0, symbol = 0;
  const auto advance = [&] {
    listed = ~0u;
    if (left == 0 || !input.ok) return;
    --left;
    const unsigned gap = input.read(1);
    listed = passed + (gap == 255 ? input.read(2) : gap);
    passed = listed + 1, symbol = input.read(1);
    input.expect(listed < sums.total);
  };
  advance();
  unsigned i = sums.before;
  assign(set, [&] {
    while (listed < i) advance();
    return listed == i++ ? symbol : usual;
  });
  while (listed != ~0u) advance();
}

// Assigns the three commonest symbols, and leaves the others in the set.
inline void sift(Reader& input, unsigned n, Set& set) {
  const uint32_t commonest = input.read(3), others = input.read(2);
  const uint8_t* const digits = input.take(32 * ceil_div(n, kOwned));
  if (!input.ok) return;
  static_assert(kOwned == 128, "a thread owns a group of digits");
  Set rare{};
  bool is_spare_set = false;
  for (unsigned i = 0; threadIdx.x * kOwned < n && i < 32; ++i) {
    const unsigned four = digits[32 * threadIdx.x + i];
#pragma unroll
    for (unsigned word = 0; word < kWords; ++word) {
      const unsigned digit = four >> 2 * word & 3;
      symbol_at(threadIdx.x * kOwned + 32 * word + i) = commonest >> 8 * digit;
      rare.words[word] |= uint32_t{digit == 3} << i;
      is_spare_set |= digit && !(set.words[word] >> i & 1);
    }
  }
  set = rare;
  input.expect(sum_in_block(rare.size() + (is_spare_set ? 1 << 16 : 0)).total == others);
}

// The lowest bits of each symbol, rotated, if they are stored as they are.
struct Cut {
  unsigned rotation = 0, bits = 0;
  const uint8_t* bitmaps = nullptr;

  void read(Reader& input, unsigned n) {
    rotation = input.read(1), bits = input.read(1), bitmaps = input.at;
    input.expect(rotation < 8 && bits >= 1 && bits <= kMostFlatBits);
    for (unsigned j = 0; input.ok && j < bits; ++j) input.take_bits(n);
  }

  void put_back(unsigned n) const {
    for (unsigned i = threadIdx.x * kOwned; i < n && i < (threadIdx.x + 1) * kOwned; ++i) {
      unsigned rotated = symbol_at(i) << bits & 255;
      for (unsigned j = 0; j < bits; ++j)
        rotated |= (bitmaps[j * ceil_div(n, 8) + i / 8] >> i % 8 & 1) << j;
      symbol_at(i) = (rotated | rotated << 8) >> rotation;
    }
  }
};

// Decodes a plane of `n` bytes into `symbols`.
__noinline__ void decode_plane(Reader& given, unsigned n) {
  Reader input = given;  // A copy stays in registers.
  Set set;
#pragma unroll
  for (unsigned word = 0; word < kWords; ++word) {
    const unsigned first = threadIdx.x * kOwned + 32 * word;
    set.words[word] = n <= first ? 0 : n - first < 32 ? (1u << (n - first)) - 1 : ~0u;
  }
  __syncthreads();
  input.expect(n <= kBlockValues);
  unsigned mode = input.read(1);
  Cut cut;
  if (mode == kCut) cut.read(input, n), mode = input.read(1);
  if (mode == kSifted) sift(input, n, set), mode = input.read(1);
  if (mode == kStored) {
    const Sums sums = sum_in_block(set.size());
    const uint8_t* const stored = input.take(sums.total);
    unsigned i = sums.before;
    if (input.ok) assign(set, [&] { return stored[i++]; });
  } else if (mode == kConstant) {
    assign(set, [symbol = input.read(1)] { return symbol; });
  } else if (mode == kTree) {
    decode_tree(input, set);
  } else if (input.expect(mode == kSparse)) {
    decode_sparse(input, set);
  }
  if (cut.bits && input.ok) cut.put_back(n);
  __syncthreads();
  given = input;
}

inline bool skip_if_stored(Reader& input, unsigned n) {
  const bool is_stored = input.left && *input.at == kStored;
  if (is_stored) input.take(1 + n);
  return is_stored;
}

// The first byte of a chunk.
struct Layout {
  enum Form { kBlocks, kMovedSign, kRansTokens, kPlaneTokens };
  unsigned width, form;

  Layout(Reader& input, const Task& task) {
    const unsigned byte = input.read(1);
    width = byte % 16, form = byte / 16;
    input.expect(__popc(width) == 1 && task.bytes % width == 0 && task.bytes <= kMostChunkBytes &&
                 (form == kBlocks || width > 1) &&
                 form <= (task.over_base ? kPlaneTokens : kRansTokens));
  }
};

// Into how many parts of so many values a chunk falls, or none if it is for the other kernel.
// Whatever is wrong with its first byte, one of the two kernels gets to refuse it.
inline unsigned parts_of_weights(const Task& task, bool with_model, unsigned values) {
  if (task.action != Action::kWeights) return 0;
  const unsigned byte = task.stored_bytes ? *task.stored : 0;
  if ((byte / 16 >= Layout::kRansTokens) != with_model) return 0;
  return ceil_div(std::max(task.bytes / std::max(byte % 16, 1u), 1u), values);
}

// Reads the lowest `count` planes of `n` values, and adds them to these, or with `replace` to
// zeros. Each goes in with the stored ones before it, so that most blocks are written only once.
inline void add_planes(Reader& input, Layout layout, unsigned count, bool over_base, bool replace,
                       uint8_t* bytes, unsigned n) {
  for (unsigned first = 0, end; first < count; first = end + 1, replace = false) {
    const uint8_t* const stored = input.at + 1;
    for (end = first; end < count && skip_if_stored(input, n);) ++end;
    if (end < count) decode_plane(input, n);
    if (!input.ok) return;
    as_integers(bytes, layout.width, [&]<class T>(T* values) {
      const T bias = over_base && first == 0 ? 0x808080808080ull >> (64 - 8 * sizeof(T)) : 0;
      for (unsigned i = threadIdx.x; i < n; i += kThreads) {
        T sum = end < count ? T{symbol_at(i)} << 8 * end : 0;
        for (unsigned k = first; k < end; ++k) sum |= T{stored[(k - first) * (1 + n) + i]} << 8 * k;
        if constexpr (sizeof(T) > 1) {
          constexpr T moved = T{0x80} << 8 * (sizeof(T) - 2);
          if (layout.form == Layout::kMovedSign && (sum ^ sum >> 8) & moved) sum ^= moved * 0x101;
        }
        values[i] = (replace ? 0 : values[i]) + sum - bias;
      }
    });
  }
}
