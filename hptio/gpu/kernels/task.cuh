// What the decoder's kernels share. A block of threads works on one part of a chunk. All of them
// parse the same bytes, so they take the same branches and give up together.
#pragma once

constexpr unsigned kThreads = 256, kBlockValues = 32768, kMostChunkBytes = 1 << 20;

// As in decoder.py.
enum Fault : uint32_t { kChecksum = 1, kWrongBase = 2, kMalformed = 4, kOverflow = 8 };
enum class Action : uint8_t { kKeep, kCopy, kWeights, kSparse, kCast };

// One row of a batch's table, as in decoder.py. `values` is aligned to 16.
struct Task {
  const uint8_t* stored;
  uint8_t* values;
  uint32_t stored_bytes, bytes, crc, base_crc, faults;
  bool has_crc, over_base;
  Action action;
  uint8_t from, to;
};

// Defines a kernel over a table of tasks. `parts` is how many parts `task` has for this kernel, and
// `shares` blocks divide those. `work` does the part `number`, and returns the faults it found.
#define KERNEL(name, parts, work)                                                         \
  extern "C" __global__ void __launch_bounds__(kThreads)                                  \
      name(Task* tasks, uint32_t count, uint32_t shares, uint8_t* workspace) {            \
    for (uint32_t i = blockIdx.x; i < count * shares; i += gridDim.x) {                   \
      Task* const at = tasks + i / shares;                                                \
      const Task task = *at;                                                              \
      for (unsigned number = i % shares, end = (parts); number < end; number += shares) { \
        if (__syncthreads_or(task.faults & (kChecksum | kWrongBase))) break;              \
        if (const uint32_t faults = (work)) atomicOr(&at->faults, faults);                \
      }                                                                                   \
    }                                                                                     \
  }

constexpr unsigned ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

// Reads a chunk's bytes within bounds. After a failure it is empty, and its results are not valid.
struct Reader {
  const uint8_t* at;
  uint32_t left;
  bool ok = true;

  bool expect(bool condition) {
    if (!condition) ok = false, left = 0;
    return ok;
  }
  const uint8_t* take(uint32_t size) {
    if (!expect(size <= left)) return at;
    left -= size;
    return (at += size) - size;
  }
  uint32_t read(unsigned size) {
    const uint8_t* const bytes = take(size);
    uint32_t value = 0;
    for (unsigned i = 0; ok && i < size; ++i) value |= uint32_t{bytes[i]} << 8 * i;
    return value;
  }
  Reader take_sized() {
    const uint32_t size = read(4);
    const uint8_t* const bytes = take(size);
    return {bytes, ok ? size : 0, ok};
  }
  // One of `count` sized parts, which end the chunk.
  Reader take_part(unsigned number, unsigned count) {
    for (unsigned i = 0; i < number; ++i) take_sized();
    Reader part = take_sized();
    part.expect(number + 1 < count || (number + 1 == count && left == 0));
    return part;
  }
  // Bytes for so many bits, filled up with zeros.
  const uint8_t* take_bits(unsigned count) {
    const uint8_t* const bytes = take(ceil_div(count, 8));
    if (ok && count % 8) expect(bytes[count / 8] >> count % 8 == 0);
    return bytes;
  }
  uint32_t faults_at_end() const { return ok && left == 0 ? 0 : kMalformed; }
};

// Reads at most 32 bits, and whatever follows them in their last byte. It touches no other bytes.
inline uint32_t bits_at(const uint8_t* bytes, unsigned first, unsigned count) {
  uint64_t bits = 0;
  for (unsigned i = 0; count && 8 * i < first % 8 + count; ++i)
    bits |= uint64_t{bytes[first / 8 + i]} << 8 * i;
  return bits >> first % 8;
}

// A prefix sum: over the threads before this one, and over all.
struct Sums {
  unsigned before, total;
};

inline unsigned sum_in_warp_up_to(unsigned value) {
  for (unsigned by = 1; by < kWarp; by *= 2) {
    const unsigned earlier = __shfl_up_sync(kAllLanes, value, by);
    if (threadIdx.x % kWarp >= by) value += earlier;
  }
  return value;
}

inline Sums sum_in_warp(unsigned value) {
  const unsigned sum = sum_in_warp_up_to(value);
  return {sum - value, __shfl_sync(kAllLanes, sum, kWarp - 1)};
}

__shared__ unsigned warp_sums[kThreads / kWarp];

inline Sums sum_in_block(unsigned value) {
  const unsigned sum = sum_in_warp_up_to(value), warp = threadIdx.x / kWarp;
  __syncthreads();
  if (threadIdx.x % kWarp == kWarp - 1) warp_sums[warp] = sum;
  __syncthreads();
  Sums sums{sum - value, 0};
  for (unsigned each = 0; each < kThreads / kWarp; ++each) {
    const unsigned its = warp_sums[each];
    sums.total += its;
    if (each < warp) sums.before += its;
  }
  return sums;
}

// Calls `work` with the values as integers of that width.
template <class Work>
void as_integers(uint8_t* values, unsigned width, Work work) {
  if (width == 1) work(values);
  if (width == 2) work(reinterpret_cast<uint16_t*>(values));
  if (width == 4) work(reinterpret_cast<uint32_t*>(values));
  if (width == 8) work(reinterpret_cast<uint64_t*>(values));
}
