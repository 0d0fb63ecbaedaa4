#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "bindings/buffer.h"
#include "kernels/isa.h"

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
  bind_codec(module);
  bind_elementwise(module);
  bind_files(module);
  bind_loading(module);
  bind_memory(module);
  bind_saving(module);
  bind_survey(module);
  bind_tables(module);
}
