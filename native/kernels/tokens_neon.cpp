// The token kernels for NEON. The compiler vectorises the other portable ones well enough, or no
// load needs them.
#if defined(__aarch64__)
#include <arm_neon.h>

#include "kernels/tokens.h"

namespace hptio::neon {
namespace {

void decode(RansStream& stream, const uint32_t* slots, int precision, const uint16_t* tables,
            size_t n, uint8_t* tokens) {
  const uint32x4_t slot_bits = vdupq_n_u32((1u << precision) - 1), lane_bits = {1, 2, 4, 8};
  const Bytes input = stream.words;
  RansStates states = stream.states;
  size_t i = 0, used = stream.used_bytes;
  for (; i + kLanes <= n && used + 2 * kLanes + 8 <= input.size(); i += kLanes) {
#pragma GCC unroll 8
    for (size_t k = 0; k < kLanes; k += 4) {
      uint32x4_t state = vld1q_u32(&states[k]);
      const uint32x4_t place = vmovl_u16(vld1_u16(tables + i + k)) | (state & slot_bits);
      const uint32x4_t slot = {slots[place[0]], slots[place[1]], slots[place[2]], slots[place[3]]};
      state = (slot & 0xFFF) * (state >> precision) + (slot >> 20);
      const uint32x4_t is_low = vcltq_u32(state, vdupq_n_u32(kMinState));
      const unsigned mask = vaddvq_u32(is_low & lane_bits);
      const uint8x16_t deal = vreinterpretq_u8_u32(vld1q_u32(kRefillShuffles[mask].data()));
      const uint32x4_t next = vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(&input[used]), deal));
      vst1q_u32(&states[k], vbslq_u32(is_low, state << 16 | next, state));
      used += 2 * std::popcount(mask);
      const uint16x4_t found = vshrn_n_u32(slot, 12);
      store(tokens + i + k, vreinterpret_u32_u8(vmovn_u16(vcombine_u16(found, found)))[0]);
    }
  }
  stream = {states, input, used};
  scalar::kTokenKernels.decode(stream, slots, precision, tables + i, n - i, tokens + i);
}

uint16x8_t look_up(const WordTable& table, uint8x8_t index) {
  return vmovl_u8(vqtbl1_u8(vld1q_u8(table.low), index)) |
         vshll_n_u8(vqtbl1_u8(vld1q_u8(table.high), index), 8);
}

// Expands eight tokens at a time. Their extra bits lie within 16 bytes.
void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  const Bytes bytes = extra.bytes;
  size_t i = 0, used = extra.used_bits;
  for (; i + 8 <= n && used / 8 + 16 <= bytes.size(); i += 8) {
    __builtin_prefetch(tops + 2 * i + kPrefetchBytes);
    const uint8x8_t token = vld1_u8(tokens + i), band = token >> 4;
    const uint64_t counts = vreinterpret_u64_u8(vqtbl1_u8(vld1q_u8(extra.bands.bits.low), band))[0];
    const uint64_t ends = (counts + used % 8) * 0x0101010101010101u;
    const uint16x8_t start = vmovl_u8(vcreate_u8(ends - counts));
    const uint8x16_t places = vreinterpretq_u8_u16((start >> 3) * 0x0101 + 0x0100);
    const uint16x8_t window = vreinterpretq_u16_u8(vqtbl1q_u8(vld1q_u8(&bytes[used / 8]), places));
    const uint16x8_t unit = vdupq_n_u16(1) << vmovl_u8(vcreate_u8(counts));
    const uint16x8_t within = vmovl_u8(token & 15) * unit | (window >> (start & 7) & (unit - 1));
    const uint16x8_t prediction = vreinterpretq_u16_u8(vld1q_u8(predicted + 2 * i));
    vst1q_u8(tops + 2 * i,
             vreinterpretq_u8_u16(prediction + look_up(extra.bands.starts, band) + within));
    used = used / 8 * 8 + (ends >> 56);
  }
  extra.used_bits = used;
  scalar::kTokenKernels.expand(tokens + i, n - i, extra, predicted + 2 * i, tops + 2 * i);
}

}  // namespace

TokenKernels with_own_kernels(TokenKernels kernels) {
  kernels.decode = decode;
  kernels.expand = expand;
  return kernels;
}

}  // namespace hptio::neon
#endif
