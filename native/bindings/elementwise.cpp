#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "bindings/buffer.h"
#include "elementwise/program.h"

namespace hptio {
namespace {

nb::list describe_kernels() {
  nb::list described;
  for (const Kernel& kernel : all_kernels()) {
    nb::list inputs;
    for (ElementType input : kernel.inputs) inputs.append(input.name);
    described.append(nb::make_tuple(kernel.operation, nb::tuple(inputs), kernel.scalars,
                                    kernel.out.name, name_of(kernel.isa), kernel.width,
                                    kernel.alignment));
  }
  return described;
}

using StepFields = std::tuple<size_t, bool, size_t, std::vector<size_t>, size_t, size_t>;

void construct(Program* program, const std::vector<StepFields>& steps, size_t buffers) {
  std::vector<Step> parsed;
  for (const auto& [kernel, once, out, inputs, if_any, if_none] : steps)
    parsed.push_back({kernel, once, out, inputs, if_any, if_none});
  new (program) Program(std::move(parsed), buffers);
}

void run(const Program& program, nb::list objects, size_t n) {
  std::deque<Buffer> held;
  std::vector<MutableBytes> buffers;
  for (nb::handle object : objects) {
    buffers.push_back(
        held.emplace_back(object, buffers.empty() ? PyBUF_WRITABLE : PyBUF_SIMPLE).bytes());
  }
  // A loop may take any time, however few its elements.
  const Unlocked unlocked(program.loops() ? SIZE_MAX : 4 * n);
  program.run(buffers, n);
}

}  // namespace

void bind_elementwise(nb::module_& module) {
  module.attr("BLOCK_ELEMENTS") = kBlockElements;
  module.def("kernels", describe_kernels);
  nb::class_<Program>(module, "Program").def("__init__", construct).def("run", run);
}

}  // namespace hptio
