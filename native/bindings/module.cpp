// The module `_core` itself: its errors, the choice of instruction set, and reads and writes at an
// offset, which Python lacks on Windows.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings/bindings.h"
#include "kernels/isa.h"
#include "pipeline/files.h"

NB_MODULE(_core, module) {
  using namespace hptio;
  // Arrays that are still alive when the interpreter exits are no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      errno = error.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  module.def("active_isa", [] { return name_of(active_isa()); });
  module.def("select_isa", select_isa);
  module.def("supported_isas", [] {
    std::vector<std::string_view> names;
    for (Isa isa : supported_isas()) names.push_back(name_of(isa));
    return names;
  });
  module.def("use_gathers", use_gathers);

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

  bind_arrays(module);
  bind_codec(module);
  bind_indexes(module);
  bind_loading(module);
  bind_saving(module);
}
