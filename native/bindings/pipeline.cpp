// Each call takes a whole batch, so that the interpreter's lock changes hands once for it.
#include <deque>
#include <system_error>
#include <vector>

#include "bindings/buffer.h"
#include "pipeline/encode.h"
#include "pipeline/fetch.h"
#include "pipeline/read_ahead.h"

namespace hptio {
namespace {

// Without the interpreter's lock. A std::system_error becomes an OSError.
auto with_files(auto work) {
  try {
    const nb::gil_scoped_release released;
    return work();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
}

class Requests {
 public:
  // `fields` starts with an offset, a size, a checksum or None, a Decoding and a buffer.
  void add(nb::handle fields, int file, Direct direct) {
    const nb::object crc = fields[2];
    ChunkRequest request{file,
                         direct,
                         nb::cast<uint64_t>(fields[0]),
                         nb::cast<size_t>(fields[1]),
                         crc.is_none() ? std::nullopt : std::optional(nb::cast<uint32_t>(crc)),
                         static_cast<Decoding>(nb::cast<int>(fields[3])),
                         buffers_.emplace_back(fields[4], PyBUF_WRITABLE).bytes()};
    // Plain bytes may be of any length.
    while (request.decoding == Decoding::kNone && !request.crc && request.size > kMostStoredBytes &&
           request.size == request.out.size()) {
      all_.push_back(request);
      all_.back().size = kMostStoredBytes;
      all_.back().out = request.out.first(kMostStoredBytes);
      request.offset += kMostStoredBytes;
      request.size -= kMostStoredBytes;
      request.out = request.out.subspan(kMostStoredBytes);
    }
    all_.push_back(request);
  }

  template <class From>
  nb::object fetch(From from) const {
    const std::optional<Damage> damage = with_files([&] { return fetch_chunks(all_, from); });
    if (!damage) return nb::none();
    return nb::make_tuple(damage->request, damage->what.c_str());
  }

 private:
  std::deque<Buffer> buffers_;
  std::vector<ChunkRequest> all_;
};

nb::object fetch_from_one(nb::handle source, nb::list chunks) {
  const bool is_held = nb::isinstance<nb::tuple>(source);
  Requests requests;
  for (nb::handle chunk : chunks)
    requests.add(chunk, is_held ? -1 : nb::cast<int>(source), Direct::kNever);
  if (!is_held) return requests.fetch(MutableBytes());
  const Buffer held(source[1], PyBUF_SIMPLE);
  return requests.fetch(Fetched{nb::cast<uint64_t>(source[0]), held.bytes()});
}

bool fetch_from_files(nb::list steps, nb::handle room) {
  Requests requests;
  for (nb::handle step : steps)
    requests.add(step, nb::cast<int>(step[5]), static_cast<Direct>(nb::cast<int>(step[6])));
  return requests.fetch(Buffer(room, PyBUF_WRITABLE).bytes()).is_none();
}

nb::list encode_chunks(nb::list jobs, nb::handle out) {
  std::deque<Buffer> buffers;
  std::vector<ChunkToEncode> chunks;
  size_t bytes = 0;
  for (nb::handle job : jobs) {
    const Bytes raw = buffers.emplace_back(job[0], PyBUF_SIMPLE).bytes();
    const Bytes base = buffers.emplace_back(job[1], PyBUF_SIMPLE).bytes();
    const nb::object kind = job[3];
    const Grid grid{nb::cast<size_t>(kind[3]), nb::cast<size_t>(job[2])};
    chunks.push_back(
        {raw,
         {nb::cast<size_t>(kind[0]), nb::cast<int>(kind[1]), nb::cast<bool>(kind[2]), grid, base},
         static_cast<Coding>(nb::cast<int>(job[4]))});
    bytes += raw.size();
  }
  const Buffer output(out, PyBUF_WRITABLE);
  std::vector<std::pair<EncodedChunk, bool>> encoded;
  {
    const Unlocked unlocked(bytes);
    MutableBytes room = output.bytes();
    for (const ChunkToEncode& chunk : chunks) {
      const EncodedChunk result = encode_chunk(chunk, room);
      if (result.codec != Codec::kNone) room = room.subspan(result.size);
      encoded.emplace_back(result,
                           chunk.coding == Coding::kSmallest && looks_repetitive(chunk.raw));
    }
  }
  nb::list results;
  for (const auto& [each, is_repetitive] : encoded) {
    results.append(nb::make_tuple(static_cast<int>(each.codec), each.size, each.crc, each.base_crc,
                                  is_repetitive));
  }
  return results;
}

bool write_parts_directly(int file, uint64_t offset, nb::list parts, nb::handle room) {
  std::deque<Buffer> buffers;
  std::vector<Bytes> all;
  for (nb::handle part : parts) all.push_back(buffers.emplace_back(part, PyBUF_SIMPLE).bytes());
  const Buffer staging(room, PyBUF_WRITABLE);
  return with_files([&] { return write_directly(file, offset, all, staging.bytes()); });
}

}  // namespace

void bind_pipeline(nb::module_& module) {
  module.attr("READ_AHEAD_BYTES") = ReadAhead::kRoomBytes;
  module.attr("DIRECT_SLACK_BYTES") = kDirectSlackBytes;
  module.def("write_directly", write_parts_directly);
  module.def("fetch_chunks", fetch_from_one);
  module.def("fetch_steps", fetch_from_files);
  module.def("encode_chunks", encode_chunks);
}

}  // namespace hptio
