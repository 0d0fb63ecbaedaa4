#include <nanobind/stl/vector.h>

#include <algorithm>

#include "bindings/buffer.h"
#include "kernels/strided.h"
#include "memory/arena.h"

namespace hptio {
namespace {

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
  const Unlocked unlocked(to->len);
  copy_strided(to.data(), from.data(), std::move(axes), to->itemsize, swap);
}

}  // namespace

void bind_memory(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_block)},
                                {0, nullptr}};
  nb::class_<Block>(module, "Block", nb::type_slots(slots));
  module.def("allocate", [](const std::vector<size_t>& sizes) { return allocate_blocks(sizes); });
  module.def("address", [](nb::handle array) {
    return reinterpret_cast<uintptr_t>(Buffer(array, PyBUF_STRIDED_RO).data());
  });
  module.def("copy", copy);
}

}  // namespace hptio
