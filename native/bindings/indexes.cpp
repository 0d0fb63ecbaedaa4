// Bindings for reading a file's index: checking an .hpt file's tables, and measuring any index
// against the limits.
#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "bindings/bindings.h"
#include "pipeline/encode.h"
#include "pipeline/tasks.h"
#include "survey/survey.h"

namespace hptio {
namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Checks the tables of an .hpt index, and locates each chunk.
//
// `tensors` holds their sizes and offsets. `chunks` holds their codecs, sizes and checksums, if
// any. `by_codec` holds each codec's Decoding, and whether it stores nothing. `bounds` holds the
// size of a chunk, the alignment, and the start and end of the data.
//
// Returns the rows that a Fetching takes, each tensor's first chunk, and each chunk's tensor and
// offset.
nb::tuple place_chunks(const std::tuple<std::vector<int64_t>, nb::object>& tensors,
                       const std::array<nb::object, 3>& chunks,
                       const std::array<nb::object, 2>& by_codec, std::array<int64_t, 4> bounds) {
  const std::vector<int64_t>& nbytes = std::get<0>(tensors);
  const Buffer starts(std::get<1>(tensors), PyBUF_SIMPLE), codecs(chunks[0], PyBUF_SIMPLE),
      sizes(chunks[1], PyBUF_SIMPLE), crcs(chunks[2], PyBUF_SIMPLE),
      decodings(by_codec[0], PyBUF_SIMPLE), is_empty(by_codec[1], PyBUF_SIMPLE);
  const auto [chunk_bytes, alignment, data_start, data_end] = bounds;
  require(std::ssize(nbytes) * 8 == starts->len && sizes->len == 4 * codecs->len &&
              (!crcs->len || crcs->len == sizes->len) && decodings->len == is_empty->len &&
              chunk_bytes > 0 && alignment > 0,
          "the columns of its tables differ in length");
  int64_t needed = 0;
  for (int64_t size : nbytes)
    needed += (std::max<int64_t>(size, 0) + chunk_bytes - 1) / chunk_bytes;
  if (needed != codecs->len) {
    throw std::invalid_argument("the tensors need " + std::to_string(needed) + " chunks, not " +
                                std::to_string(codecs->len));
  }
  std::vector<int64_t> rows, firsts, owners, offsets;
  int64_t end = data_start;
  for (size_t tensor = 0; tensor < nbytes.size(); ++tensor) {
    firsts.push_back(std::ssize(owners));
    int64_t offset = std::min(load<int64_t>(starts.data() + 8 * tensor), data_end);
    for (int64_t at = 0; at < nbytes[tensor]; at += chunk_bytes, offset = end) {
      const size_t number = owners.size();
      const uint8_t codec = codecs.data()[number];
      const int64_t size = load<uint32_t>(sizes.data() + 4 * number);
      const int64_t crc = crcs->len ? int64_t{load<uint32_t>(crcs.data() + 4 * number)} : -1;
      const int64_t raw_size = std::min(chunk_bytes, nbytes[tensor] - at);
      require(codec < decodings->len, "a chunk has an unknown codec");
      require(end <= offset && size <= data_end - offset, "chunks overlap or lie outside the data");
      const bool is_raw = Codec{codec} == Codec::kNone;
      const bool is_coded_size =
          is_empty.data()[codec] ? size == 0 : size > 0 && size_t(size) <= kMaxStoredBytes;
      require(is_raw ? size == raw_size : is_coded_size,
              "a chunk has an impossible size for its codec");
      require(!is_raw || at || offset % alignment == 0, "an uncompressed tensor is not aligned");
      rows.insert(rows.end(), {offset, size, crc, decodings.data()[codec], raw_size});
      owners.push_back(static_cast<int64_t>(tensor));
      offsets.push_back(offset);
      end = offset + size;
    }
  }
  return nb::make_tuple(nb::bytes(rows.data(), rows.size() * sizeof(int64_t)), firsts, owners,
                        offsets);
}

// Measures the index of a file, whose bytes `fetch(offset)` gives a window at a time.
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
  SurveyInput input(
      [&](uint64_t offset) { return window.emplace(fetch(offset), PyBUF_SIMPLE).bytes(); }, size,
      index_bytes);
  Survey found;
  try {
    const std::string bound(long_integer.c_str(), long_integer.size());
    surveys.at(syntax)(input, {opcodes, free_name_length, free_views, bound}, found);
  } catch (const StopSurvey&) {
  }
  found.end = input.position();
  found.index_bytes = input.bytes_read();
  return found;
}

}  // namespace

void bind_indexes(nb::module_& module) {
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
  module.def("place_chunks", place_chunks);
}

}  // namespace hptio
