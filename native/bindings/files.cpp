// Positioned reads and writes, which Python lacks on Windows.
#include "pipeline/files.h"
#include "bindings/buffer.h"

namespace hptio {

void bind_files(nb::module_& module) {
  module.def("read_at", [](int file, nb::handle out, uint64_t offset) {
    const Buffer buffer(out, PyBUF_WRITABLE);
    const nb::gil_scoped_release unlocked;
    return read_some(file, offset, buffer.bytes());
  });
  module.def("write_at", [](int file, nb::handle data, uint64_t offset) {
    const Buffer buffer(data, PyBUF_SIMPLE);
    const nb::gil_scoped_release unlocked;
    write_all(file, offset, buffer.bytes());
  });
}

}  // namespace hptio
