// Python's buffer protocol, which costs less per call than an array conversion.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "kernels/bytes.h"

namespace hptio {

namespace nb = nanobind;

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

// Lets other threads run, unless the job is over sooner than the interpreter lock could change
// hands.
class Unlocked {
 public:
  explicit Unlocked(size_t bytes) {
    if (bytes >= 16 << 10) released_.emplace();
  }

 private:
  std::optional<nb::gil_scoped_release> released_;
};

auto without_lock(auto work) {
  const nb::gil_scoped_release released;
  return work();
}

void bind_codec(nb::module_& module);
void bind_elementwise(nb::module_& module);
void bind_files(nb::module_& module);
void bind_loading(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_saving(nb::module_& module);
void bind_survey(nb::module_& module);
void bind_tables(nb::module_& module);

}  // namespace hptio
