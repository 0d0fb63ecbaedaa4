// The loops around a generated function of one element: which thread takes which elements.
#pragma once

#include "operations.cuh"

namespace hptio {

inline void copy_bytes(void* to, const void* from, int size) {
#pragma unroll
  for (int i = 0; i < size; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
}

// A kernel's only parameter: addresses, lengths, strides and the bits of numbers.
template <int size>
struct Words {
  int64_t at[size];

  template <class T>
  T* pointer(int place) const {
    return reinterpret_cast<T*>(at[place]);
  }
  template <class T>
  T number(int place) const {
    T value;
    copy_bytes(&value, at + place, sizeof(T));
    return value;
  }
};

inline int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
inline int64_t thread_count() { return int64_t{gridDim.x} * blockDim.x; }

// An element's index along each axis.
template <int rank>
struct Position {
  int64_t along[rank];

  Position(int64_t index, const int64_t* lengths) {
#pragma unroll
    for (int axis = rank - 1; axis > 0; --axis) {
      along[axis] = index % lengths[axis];
      index /= lengths[axis];
    }
    along[0] = index;
  }

  int64_t offset(const int64_t* strides) const {
    int64_t sum = 0;
#pragma unroll
    for (int axis = 0; axis < rank; ++axis) sum += along[axis] * strides[axis];
    return sum;
  }
};

template <class Out, class Element>
void map(Out* out, int64_t count, Element element_at) {
  for (int64_t i = thread_number(); i < count; i += thread_count()) out[i] = element_at(i);
}

// Elements that one instruction loads or stores.
template <class T, int width>
struct alignas(sizeof(T) * width) Pack {
  T at[width];
};

template <int width, class Out, class Function, class... In>
Pack<Out, width> map_pack(Function function, Pack<In, width>... in) {
  Pack<Out, width> out;
#pragma unroll
  for (int lane = 0; lane < width; ++lane) out.at[lane] = function(in.at[lane]...);
  return out;
}

// For contiguous operands that are aligned for their packs.
template <int width, class Out, class Function, class... In>
void map_packed(Out* out, int64_t count, Function function, In*... in) {
  const int64_t packs = count / width;
  for (int64_t i = thread_number(); i < packs; i += thread_count()) {
    reinterpret_cast<Pack<Out, width>*>(out)[i] =
        map_pack<width, Out>(function, reinterpret_cast<const Pack<In, width>*>(in)[i]...);
  }
  if (const int64_t i = packs * width + thread_number(); i < count) out[i] = function(in[i]...);
}

template <class T>
T from_lane(T value, int lane) {
  uint32_t words[(sizeof(T) + 3) / 4] = {};
  copy_bytes(words, &value, sizeof(T));
  for (uint32_t& word : words) word = __shfl_sync(kAllLanes, word, lane);
  copy_bytes(&value, words, sizeof(T));
  return value;
}

// One result for each run of `length` elements. Half a warp holds the host's 16 running totals,
// and combines them in the host's order, so that a sum has the same bits on both.
template <int length, class Out, class Element, class Combine>
void reduce(Out* out, int64_t count, Element element_at, Combine combine) {
  using T = decltype(element_at(0));
  constexpr int kLanes = 16;
  const int lane = threadIdx.x % kLanes, leader = threadIdx.x & kLanes;
  const int64_t warps = thread_count() / kWarp;
  for (int64_t pair = thread_number() / kWarp; 2 * pair * length < count; pair += warps) {
    const int64_t run = 2 * pair + leader / kLanes, first = run * length;
    const int n = std::max<int64_t>(0, std::min<int64_t>(length, count - first));
    const int whole = n - n % kLanes;
    T running{}, leftover{}, total{};
    for (int i = lane; i < n; i += kLanes) {
      const T x = element_at(first + i);
      if (i < whole) {
        running = i < kLanes ? x : combine(running, x);
      } else {
        leftover = x;
      }
    }
    // The running totals, if there are any, and then the leftovers. All lanes must shuffle.
    const int begin = whole ? 0 : kLanes, end = kLanes + n - whole;
#pragma unroll 1
    for (int k = 0; k < 2 * kLanes; ++k) {
      const T x = from_lane(k < kLanes ? running : leftover, leader + k % kLanes);
      if (k >= begin && k < end) total = k == begin ? x : combine(total, x);
    }
    if (lane == 0 && n > 0) out[run] = total;
  }
}

}  // namespace hptio
