// The tables of an index, checked and turned into the rows that a fetch takes.
#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "bindings/buffer.h"
#include "pipeline/encode.h"
#include "pipeline/request.h"

namespace hptio {
namespace {

void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Takes the tensors' sizes and offsets; the chunks' codecs, sizes and checksums, if any; for each
// codec its Decoding and whether it stores nothing; and the size of a chunk, the alignment and the
// range of the data. Gives the rows, each tensor's first chunk, and each chunk's tensor and offset.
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
          "the columns do not fit each other");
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
      require(codec < decodings->len, "a codec is unknown");
      require(end <= offset && size <= data_end - offset, "chunks overlap or lie outside the data");
      const bool is_raw = Codec{codec} == Codec::kNone;
      require(is_raw ? size == raw_size
                     : !size == bool(is_empty.data()[codec]) && size_t(size) <= kMostStoredBytes,
              "a chunk has an impossible size");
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

}  // namespace

void bind_tables(nb::module_& module) { module.def("place_chunks", place_chunks); }

}  // namespace hptio
