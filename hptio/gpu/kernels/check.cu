// Checks the CRC32C of each chunk and of its base. A checksum is a sum of words, each times a power
// of x, so the threads can share the words.
#include "task.cuh"

// Polynomials have x^0 in the top bit.
constexpr uint32_t kOne = 1u << 31;

constexpr uint32_t times_x(uint32_t a) { return a >> 1 ^ (a & 1 ? 0x82F63B78 : 0); }

constexpr uint32_t product(uint32_t a, uint32_t b) {
  uint32_t sum = 0;
  for (; a; a <<= 1, b = times_x(b)) sum ^= a & kOne ? b : 0;
  return sum;
}

struct Powers {
  uint32_t of_word[kThreads];  // x^32, x^64 and so on.
};

constexpr Powers make_powers() {
  Powers powers{};
  uint32_t power = kOne;
  for (uint32_t& each : powers.of_word) {
    for (int bit = 0; bit < 32; ++bit) power = times_x(power);
    each = power;
  }
  return powers;
}

__device__ const Powers powers = make_powers();

// What each byte of a word becomes after one word for each thread.
__shared__ uint32_t advanced[4][256];
__shared__ uint32_t total;

inline uint32_t advance(uint32_t sum) {
  return advanced[0][sum & 255] ^ advanced[1][sum >> 8 & 255] ^ advanced[2][sum >> 16 & 255] ^
         advanced[3][sum >> 24];
}

inline uint32_t with_byte(uint32_t crc, uint8_t byte) { return product(crc ^ byte, kOne >> 8); }

inline uint32_t crc32c(const uint8_t* bytes, unsigned size) {
  uint32_t head = ~0u;
  for (; size && reinterpret_cast<uint64_t>(bytes) % 4; --size) head = with_byte(head, *bytes++);
  const auto* const words = reinterpret_cast<const uint32_t*>(bytes);
  const unsigned count = size / 4, from_end = threadIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) total = count ? 0 : head;
  __syncthreads();
  if (from_end < count) {
    unsigned i = (count - 1 - from_end) % kThreads;
    uint32_t sum = words[i] ^ (i ? 0 : head);
    // A batch has too few chunks to hide the latency of memory, so each thread loads far ahead.
    constexpr unsigned kAhead = 32;
    for (; i + kAhead * kThreads < count; i += kAhead * kThreads) {
      uint32_t next[kAhead];
#pragma unroll
      for (unsigned k = 0; k < kAhead; ++k) next[k] = words[i + (k + 1) * kThreads];
#pragma unroll
      for (const uint32_t word : next) sum = advance(sum) ^ word;
    }
    while ((i += kThreads) < count) sum = advance(sum) ^ words[i];
    atomicXor(&total, product(sum, powers.of_word[from_end]));
  }
  __syncthreads();
  uint32_t crc = total;
  for (unsigned i = 4 * count; i < size; ++i) crc = with_byte(crc, bytes[i]);
  return ~crc;
}

inline uint32_t check_sums(const Task& task) {
  static_assert(kThreads == 256);
  for (unsigned byte = 0; byte < 4; ++byte)
    advanced[byte][threadIdx.x] = product(threadIdx.x << 8 * byte, powers.of_word[kThreads - 1]);
  if (task.over_base && crc32c(task.values, task.bytes) != task.base_crc) return kWrongBase;
  return task.has_crc && crc32c(task.stored, task.stored_bytes) != task.crc ? kChecksum : 0;
}

KERNEL(check, task.has_crc || task.over_base, check_sums(task))
