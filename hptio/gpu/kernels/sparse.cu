// Applies sparse changes to a base. They are one run of tokens, so a chunk has one part.
#include "tokens.cuh"

inline uint32_t decode_changes(const Task& task) {
  Reader input{task.stored, task.stored_bytes};
  const unsigned mantissa_bits = input.read(1), exponents = input.read(1), listed = input.read(4);
  const Tables tables = read_tables(input);
  auto* const values = reinterpret_cast<uint16_t*>(task.values);
  const unsigned count = task.bytes / 2, lane = threadIdx.x, gap_table = tables.count - 2;
  input.expect(task.bytes % 2 == 0 && listed <= count && tables.count >= (exponents ? 3 : 2) &&
               mantissa_bits >= 1 && mantissa_bits <= kMostMantissaBits &&
               exponents << mantissa_bits < 32768);
  with_rans(input, tables, [&](Rans& rans) {
    for (unsigned i = lane; exponents && i - lane < count; i += kWarp) {
      const unsigned exponent = i < count ? values[i] % 32768 >> mantissa_bits : exponents;
      const bool is_small = exponent < exponents;
      if (!__any_sync(kAllLanes, is_small)) continue;
      const uint16_t change =
          rans.next(is_small, std::max<int>(exponent - exponents + gap_table, 0));
      if (is_small) values[i] += change;
    }
    // Even lanes get the gaps, and odd ones the changes.
    for (unsigned i = lane, passed = 0; i - lane < 2 * listed; i += kWarp) {
      const bool is_wanted = i < 2 * listed, is_change = is_wanted && lane % 2;
      const uint16_t residual = rans.next(is_wanted, gap_table + lane % 2);
      const Sums sums = sum_in_warp(is_change ? 1 : is_wanted ? residual : 0);
      if (passed + sums.total > count) return false;
      if (is_change) values[passed + sums.before] += residual;
      passed += sums.total;
    }
    return true;
  });
  return input.faults_at_end();
}

KERNEL(sparse, task.action == Action::kSparse, decode_changes(task))
