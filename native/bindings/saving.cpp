// Bindings for saves. Each call takes many chunks, so that the GIL changes hands once for them all.
#include <deque>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "pipeline/encode.h"
#include "pipeline/write_behind.h"

namespace hptio {
namespace {

// Collects one member of each chunk, as the bytes of an array.
template <class T>
nb::bytes column(const std::vector<EncodedChunk>& chunks, T EncodedChunk::* member) {
  std::vector<T> values;
  for (const EncodedChunk& chunk : chunks) values.push_back(chunk.*member);
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

nb::object slice_of(nb::handle view, size_t start, size_t size) {
  PyObject* const part = PySequence_GetSlice(view.ptr(), start, start + size);
  if (!part) throw nb::python_error();
  return nb::steal(part);
}

// Cuts ranges of tensors into chunks, and encodes them into `out`.
//
// A job is (raw bytes, base, offset in the tensor, (width, mantissa bits, thorough, columns,
// Coding)). `out` must hold all chunks, and behind the last what encode_chunk needs.
//
// Returns the bytes of `out` that are used; each chunk's stored bytes, as a view of `out` or of its
// raw bytes; the codecs, checksums and base checksums; the tables of blocks; and which chunks look
// repetitive.
nb::tuple encode_ranges(nb::iterable jobs, size_t chunk_bytes, nb::handle out) {
  std::deque<Buffer> buffers;
  std::vector<RawChunk> chunks;
  std::vector<const Buffer*> owners;
  size_t bytes = 0;
  for (nb::handle each : jobs) {
    const auto job = nb::cast<nb::tuple>(each), kind = nb::cast<nb::tuple>(job[3]);
    const Buffer& raw = buffers.emplace_back(job[0], PyBUF_SIMPLE);
    const Bytes base = buffers.emplace_back(job[1], PyBUF_SIMPLE).bytes();
    const auto width = nb::cast<size_t>(kind[0]);
    const Grid grid{nb::cast<size_t>(kind[3]),
                    nb::cast<size_t>(job[2]) / std::max<size_t>(width, 1)};
    const EncodeOptions options{width, nb::cast<int>(kind[1]), nb::cast<bool>(kind[2]), grid, base};
    cut_into_chunks({raw.bytes(), options, static_cast<Coding>(nb::cast<int>(kind[4]))},
                    chunk_bytes, chunks);
    owners.resize(chunks.size(), &raw);
    bytes += raw->len;
  }
  const Buffer output(out, PyBUF_WRITABLE);
  std::vector<EncodedChunk> encoded;
  std::vector<uint8_t> look_repetitive;
  {
    const ReleaseGil unlocked(bytes);
    for (MutableBytes rest = output.bytes(); const RawChunk& chunk : chunks) {
      encoded.push_back(encode_chunk(chunk, rest));
      if (encoded.back().codec != Codec::kNone) rest = rest.subspan(encoded.back().size);
      look_repetitive.push_back(chunk.coding == Coding::kSmallest && looks_repetitive(chunk.raw));
    }
  }
  nb::list stored;
  nb::dict blocks;
  size_t used = 0;
  for (size_t n = 0; n < chunks.size(); ++n) {
    const EncodedChunk& chunk = encoded[n];
    if (chunk.codec == Codec::kNone) {
      const Buffer& raw = *owners[n];
      stored.append(slice_of(raw->obj, chunks[n].raw.data() - raw.data(), chunk.size));
    } else {
      stored.append(slice_of(out, used, chunk.size));
      used += chunk.size;
    }
    if (!chunk.blocks.empty())
      blocks[nb::int_(n)] = nb::bytes(chunk.blocks.data(), chunk.blocks.size());
  }
  return nb::make_tuple(used, stored, column(encoded, &EncodedChunk::codec),
                        column(encoded, &EncodedChunk::crc),
                        column(encoded, &EncodedChunk::base_crc), blocks,
                        nb::bytes(look_repetitive.data(), look_repetitive.size()));
}

// Python's `WriteBehind`: one with its ring buffer.
class PyWriteBehind {
 public:
  PyWriteBehind(int file, uint64_t start, nb::handle ring)
      : ring_(ring, PyBUF_WRITABLE), writer_(file, start, ring_.bytes()) {}

  bool is_direct() const { return writer_.is_direct(); }
  void write(uint64_t offset, nb::handle parts) {
    std::deque<Buffer> buffers;
    std::vector<Bytes> all;
    for (nb::handle part : parts) all.push_back(buffers.emplace_back(part, PyBUF_SIMPLE).bytes());
    without_gil([&] { writer_.write(offset, all); });
  }
  void finish(uint64_t end) {
    without_gil([&] { writer_.finish(end); });
  }
  void cancel() { writer_.cancel(); }
  void stop() {
    without_gil([&] { writer_.stop(); });
  }

 private:
  Buffer ring_;
  WriteBehind writer_;
};

}  // namespace

void bind_saving(nb::module_& module) {
  module.attr("LEAST_WORTH_CODING") = kMinWorthCoding;
  module.def("encode_ranges", encode_ranges);
  nb::class_<PyWriteBehind>(module, "WriteBehind")
      .def(nb::init<int, uint64_t, nb::handle>())
      .def_prop_ro("is_direct", &PyWriteBehind::is_direct)
      .def("write", &PyWriteBehind::write)
      .def("finish", &PyWriteBehind::finish)
      .def("cancel", &PyWriteBehind::cancel)
      .def("stop", &PyWriteBehind::stop);
}

}  // namespace hptio
