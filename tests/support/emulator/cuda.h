// The part of CUDA C++ that is emulated, as plain C++.
#include <math.h>
#include <stddef.h>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) alignas(bytes)
#define __shared__ static __attribute__((section("block_shared")))

#define threadIdx (emulator::thread())
#define blockIdx (emulator::block())
#define blockDim (emulator::threads())
#define gridDim (emulator::blocks())

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

#define AT_LINE int line = __builtin_LINE()

inline void __syncthreads(AT_LINE) { emulator::meet_block(false, line); }
inline int __syncthreads_count(int vote, AT_LINE) { return emulator::meet_block(vote, line); }
inline int __syncthreads_or(int vote, AT_LINE) { return emulator::meet_block(vote, line) != 0; }
inline void __syncwarp(unsigned mask = ~0u, AT_LINE) { emulator::ballot(mask, false, line); }
inline void __threadfence() {}

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane, int = 32, AT_LINE) {
  union {
    uint64_t bits;
    T value;
  } both{0};
  both.value = value;
  both.bits = emulator::shuffle(mask, both.bits, lane % 32, line);
  return both.value;
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int = 32, AT_LINE) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= by ? lane - by : lane, 32, line);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by, int = 32, AT_LINE) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane + by < 32 ? lane + by : lane, 32, line);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned flip, int = 32, AT_LINE) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip, 32, line);
}
inline unsigned __ballot_sync(unsigned mask, int vote, AT_LINE) {
  return emulator::ballot(mask, vote, line);
}
inline int __any_sync(unsigned mask, int vote, AT_LINE) {
  return __ballot_sync(mask, vote, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, AT_LINE) {
  return __ballot_sync(mask, vote, line) == ~0u;
}

// Nothing interrupts a fiber.
#define ATOMIC(name, result)      \
  template <class T, class U>     \
  T name(T* at, U operand) {      \
    const T a = *at, b = operand; \
    return *at = (result), a;     \
  }
ATOMIC(atomicAdd, a + b)
ATOMIC(atomicOr, a | b)
ATOMIC(atomicXor, a ^ b)
ATOMIC(atomicMin, b < a ? b : a)
ATOMIC(atomicMax, a < b ? b : a)
ATOMIC(atomicExch, b)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) >> by % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i)
    result |= ((uint64_t{high} << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  return result;
}

extern "C" [[gnu::weak, gnu::visibility("hidden")]] char __start_block_shared[],
    __stop_block_shared[];

namespace emulator {

template <auto kernel, class... Parameters>
struct Caller {
  static constexpr uint64_t kSizes[] = {sizeof(Parameters)..., 0};

  // A GPU copies the parameters, so they need not lie in the launch's memory.
  template <size_t... i>
  [[gnu::no_sanitize("kernel-address", "alignment")]] static void call(void** arguments) {
    kernel(*static_cast<Parameters*>(arguments[i])...);
  }
};

template <auto kernel, class... Parameters>
const char* launch(void (*)(Parameters...), unsigned blocks, unsigned threads, void** arguments,
                   const uint64_t* sizes, const Range* allowed, int count) {
  using Call = Caller<kernel, Parameters...>;
  for (size_t i = 0; i <= sizeof...(Parameters); ++i) {
    if (sizes[i] != Call::kSizes[i]) return "the arguments do not fit the parameters";
  }
  const Range shared{uintptr_t(__start_block_shared), uintptr_t(__stop_block_shared)};
  return run({blocks, threads, Call::template call<__integer_pack(sizeof...(Parameters))...>,
              arguments, allowed, count, shared});
}

}  // namespace emulator

#define EMULATE(kernel)                                                                     \
  extern "C" const char* emulate(unsigned blocks, unsigned threads, void** arguments,       \
                                 const uint64_t* sizes, const emulator::Range* allowed,     \
                                 int count) {                                               \
    return emulator::launch<::kernel>(::kernel, blocks, threads, arguments, sizes, allowed, \
                                      count);                                               \
  }
#line 1
