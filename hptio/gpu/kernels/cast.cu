// Casts from one float to another, by the conversions of the host's core.
#include "narrow_floats.h"
#include "task.cuh"

struct Float32 {
  float value;

  static Float32 from(float value) { return {value}; }
  float widened() const { return value; }
};

// In the order of FLOATS in decoder.py.
template <class Work>
void as_floats(unsigned dtype, const uint8_t* bytes, Work work) {
  using namespace hptio;
  if (dtype == 0) work((Float32*)bytes);
  if (dtype == 1) work((BFloat16*)bytes);
  if (dtype == 2) work((Float16*)bytes);
  if (dtype == 3) work((Float8E4M3Fn*)bytes);
  if (dtype == 4) work((Float8E4M3Fnuz*)bytes);
  if (dtype == 5) work((Float8E5M2*)bytes);
  if (dtype == 6) work((Float8E5M2Fnuz*)bytes);
  if (dtype == 7) work((Float8E8M0*)bytes);
}

// 0 for a number, 1 for an infinity and 2 for NaN.
inline int kind_of(float value) {
  const uint32_t bits = hptio::magnitude_bits(value);
  return (bits >= 0x7F800000) + (bits > 0x7F800000);
}

// A part is so many of the stored bytes.
inline uint32_t cast_part(const Task& task, unsigned number) {
  unsigned width = 1;
  as_floats(task.from, task.stored, [&](auto* in) { width = sizeof *in; });
  const unsigned end = std::min((number + 1) * kBlockValues, task.stored_bytes) / width;
  uint32_t faults = 0;
  for (unsigned i = number * kBlockValues / width + threadIdx.x; i < end; i += kThreads) {
    float value = 0;
    as_floats(task.from, task.stored, [&](auto* in) { value = in[i].widened(); });
    as_floats(task.to, task.values, [&](auto* out) {
      const auto result = out->from(value);
      if (kind_of(result.widened()) > kind_of(value)) faults = kOverflow;
      out[i] = result;
    });
  }
  return faults;
}

KERNEL(cast, task.action == Action::kCast ? ceil_div(task.stored_bytes, kBlockValues) : 0,
       cast_part(task, number))
