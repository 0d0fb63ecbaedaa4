#include <nanobind/stl/string_view.h>

#include <map>

#include "bindings/buffer.h"
#include "survey/survey.h"

namespace hptio {
namespace {

Survey survey(std::string_view syntax, nb::callable fetch, uint64_t size, uint64_t index_bytes,
              uint64_t opcodes, uint64_t free_name_length, uint64_t free_views,
              nb::bytes long_integer) {
  static const std::map<std::string_view, Surveyor*> surveys = {
      {"hpt", survey_hpt},
      {"flax", survey_flax},
      {"safetensors", survey_safetensors},
      {"ftz", survey_ftz},
      {"gguf", survey_gguf},
      {"onnx", survey_onnx},
      {"pickle", survey_pickle},
      {"legacy torch", survey_legacy_torch},
      {"pickles", survey_pickles},
  };
  std::optional<Buffer> window;
  Input input([&](uint64_t offset) { return window.emplace(fetch(offset), PyBUF_SIMPLE).bytes(); },
              size, index_bytes);
  Survey found;
  try {
    const std::string bound(long_integer.c_str(), long_integer.size());
    surveys.at(syntax)(input, {opcodes, free_name_length, free_views, bound}, found);
  } catch (const Abandoned&) {
  }
  found.end = input.position();
  found.index_bytes = input.bytes_read();
  return found;
}

}  // namespace

void bind_survey(nb::module_& module) {
  nb::class_<Survey>(module, "Survey")
      .def_ro("opcodes", &Survey::opcodes)
      .def_ro("end", &Survey::end)
      .def_ro("index_bytes", &Survey::index_bytes)
      .def_ro("depth", &Survey::depth)
      .def_ro("tensors", &Survey::tensors)
      .def_ro("rank", &Survey::rank)
      .def_ro("colliding_keys", &Survey::colliding_keys)
      .def_ro("repeated_names", &Survey::repeated_names)
      .def_ro("values", &Survey::values)
      .def_ro("elements", &Survey::elements)
      .def_ro("view_bytes", &Survey::view_bytes)
      .def_ro("has_long_key", &Survey::has_long_key);
  module.def("survey", survey);
}

}  // namespace hptio
