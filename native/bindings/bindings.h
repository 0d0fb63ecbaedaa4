// What the bindings share. hptio/runtime/_core.pyi declares all that they give to Python.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "kernels/bytes.h"

namespace hptio {

namespace nb = nanobind;

// Holds an object's bytes by Python's buffer protocol, which costs less per call than an array
// conversion.
class Buffer {
 public:
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  const Py_buffer* operator->() const { return &view_; }
  uint8_t* data() const { return static_cast<uint8_t*>(view_.buf); }
  MutableBytes bytes() const { return {data(), static_cast<size_t>(view_.len)}; }

 private:
  Py_buffer view_;
};

// Releases the GIL for a job of that many bytes, unless it is over sooner than the GIL could change
// hands.
class ReleaseGil {
 public:
  explicit ReleaseGil(size_t bytes) {
    if (bytes >= 16 << 10) released_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> released_;
};

auto without_gil(auto work) {
  const nb::gil_scoped_release released;
  return work();
}

// Each adds the functions and classes of one file to the module.
void bind_arrays(nb::module_& module);
void bind_codec(nb::module_& module);
void bind_indexes(nb::module_& module);
void bind_loading(nb::module_& module);
void bind_saving(nb::module_& module);

}  // namespace hptio
