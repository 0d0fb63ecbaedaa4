// Bindings for arrays: elementwise programs, allocation, strided copies and DLPack.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <string_view>

#include "bindings/bindings.h"
#include "elementwise/program.h"
#include "kernels/strided.h"
#include "memory/arena.h"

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

void construct_program(Program* program, const std::vector<StepFields>& steps, size_t buffers) {
  std::vector<Step> parsed;
  for (const auto& [kernel, once, out, inputs, if_any, if_none] : steps)
    parsed.push_back({kernel, once, out, inputs, if_any, if_none});
  new (program) Program(std::move(parsed), buffers);
}

void run_program(const Program& program, nb::list objects, size_t n) {
  std::deque<Buffer> held;
  std::vector<MutableBytes> buffers;
  for (nb::handle object : objects) {
    buffers.push_back(
        held.emplace_back(object, buffers.empty() ? PyBUF_WRITABLE : PyBUF_SIMPLE).bytes());
  }
  // A loop may take any time, however few its elements.
  const ReleaseGil unlocked(program.loops() ? SIZE_MAX : 4 * n);
  program.run(buffers, n);
}

// Gives a Block the buffer protocol.
int export_block(PyObject* self, Py_buffer* view, int flags) {
  const MutableBytes bytes = nb::inst_ptr<Block>(self)->bytes();
  return PyBuffer_FillInfo(view, self, bytes.data(), static_cast<Py_ssize_t>(bytes.size()), 0,
                           flags);
}

void copy(nb::handle target, nb::handle source, bool swap) {
  const Buffer to(target, PyBUF_STRIDED), from(source, PyBUF_STRIDED_RO);
  if (to->itemsize != from->itemsize ||
      !std::equal(to->shape, to->shape + to->ndim, from->shape, from->shape + from->ndim)) {
    throw std::invalid_argument("the arrays differ in shape or item size");
  }
  std::vector<CopyAxis> axes;
  for (int i = 0; i < to->ndim; ++i)
    axes.push_back({to->shape[i], to->strides[i], from->strides[i]});
  const ReleaseGil unlocked(to->len);
  copy_strided(to.data(), from.data(), std::move(axes), to->itemsize, swap);
}

// Finds the type code of the tensor in an unused DLPack capsule. dlpack.h fixes these offsets: the
// code follows a pointer and three ints, and a versioned tensor follows 32 bytes of its own.
uint8_t& dlpack_code(nb::capsule capsule) {
  const std::string_view name = capsule.name() ? capsule.name() : "";
  if (name != "dltensor" && name != "dltensor_versioned")
    throw std::invalid_argument("expected an unused DLPack capsule");
  // Only the version and the deleter keep their places from one major version to the next.
  if (name != "dltensor" && load<uint32_t>(capsule.data()) != 1)
    throw nb::buffer_error("expected a capsule of DLPack version 1");
  static_assert(sizeof(void*) == 8);
  return static_cast<uint8_t*>(capsule.data())[(name == "dltensor" ? 0 : 32) + 20];
}

}  // namespace

void bind_arrays(nb::module_& module) {
  module.attr("BLOCK_ELEMENTS") = kBlockElements;
  module.def("kernels", describe_kernels);
  nb::class_<Program>(module, "Program").def("__init__", construct_program).def("run", run_program);

  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_block)},
                                {0, nullptr}};
  nb::class_<Block>(module, "Block", nb::type_slots(slots));
  module.def("allocate", [](const std::vector<size_t>& sizes) { return allocate_blocks(sizes); });
  module.def("address", [](nb::handle array) {
    return reinterpret_cast<uintptr_t>(Buffer(array, PyBUF_STRIDED_RO).data());
  });
  module.def("copy", copy);
  module.def("dlpack_code", [](nb::capsule capsule) { return dlpack_code(capsule); });
  module.def("set_dlpack_code",
             [](nb::capsule capsule, uint8_t code) { dlpack_code(capsule) = code; });
}

}  // namespace hptio
