// Decodes the forms of the weights codec that are blocks of planes. A part is a block.
#include "planes.cuh"

inline uint32_t decode_block(const Task& task, unsigned number) {
  Reader input{task.stored, task.stored_bytes};
  const Layout layout(input, task);
  if (!input.expect(layout.form <= Layout::kMovedSign)) return kMalformed;
  const unsigned count = task.bytes / layout.width, first = number * kBlockValues;
  Reader block = input.take_part(number, ceil_div(count, kBlockValues));
  add_planes(block, layout, layout.width, task.over_base, !task.over_base,
             task.values + first * layout.width, std::min(kBlockValues, count - first));
  return block.faults_at_end();
}

KERNEL(blocks, parts_of_weights(task, false, kBlockValues), decode_block(task, number))
