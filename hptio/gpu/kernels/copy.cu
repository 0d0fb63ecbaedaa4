// Copies raw bytes, and reverses each group of `task.from` of them.
#include "task.cuh"

inline uint32_t copy_part(const Task& task, unsigned number) {
  if (task.stored_bytes != task.bytes || task.bytes % task.from) return kMalformed;
  const unsigned first = number * kBlockValues, size = std::min(kBlockValues, task.bytes - first);
  const uint8_t* const in = task.stored + first;
  uint8_t* const out = task.values + first;
  const unsigned vectors = task.from > 1 || reinterpret_cast<uint64_t>(in) % 16 ? 0 : size / 16;
  for (unsigned i = threadIdx.x; i < vectors; i += kThreads)
    reinterpret_cast<uint4*>(out)[i] = reinterpret_cast<const uint4*>(in)[i];
  for (unsigned i = 16 * vectors + threadIdx.x; i < size; i += kThreads)
    out[i] = in[i ^ (task.from - 1)];
  return 0;
}

KERNEL(copy, task.action == Action::kCopy ? ceil_div(task.bytes, kBlockValues) : 0,
       copy_part(task, number))
