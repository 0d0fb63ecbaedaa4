// Each call takes many chunks, so that the interpreter's lock changes hands once for them.
#include <nanobind/stl/optional.h>

#include <deque>
#include <vector>

#include "bindings/buffer.h"
#include "pipeline/encode.h"
#include "pipeline/write_behind.h"

namespace hptio {
namespace {

template <class T>
nb::bytes column(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

// A job is raw bytes, their base, the number of their first value, what the values are like, and a
// Coding.
nb::list encode_runs(nb::list jobs, size_t chunk_bytes, nb::handle out) {
  std::deque<Buffer> buffers;
  std::vector<ToEncode> runs;
  size_t bytes = 0;
  for (nb::handle each : jobs) {
    const auto job = nb::cast<nb::tuple>(each), kind = nb::cast<nb::tuple>(job[3]);
    const Bytes raw = buffers.emplace_back(job[0], PyBUF_SIMPLE).bytes();
    const Bytes base = buffers.emplace_back(job[1], PyBUF_SIMPLE).bytes();
    const Grid grid{nb::cast<size_t>(kind[3]), nb::cast<size_t>(job[2])};
    runs.push_back(
        {raw,
         {nb::cast<size_t>(kind[0]), nb::cast<int>(kind[1]), nb::cast<bool>(kind[2]), grid, base},
         static_cast<Coding>(nb::cast<int>(job[4]))});
    bytes += raw.size();
  }
  const Buffer output(out, PyBUF_WRITABLE);
  std::vector<EncodedRun> encoded;
  {
    const Unlocked unlocked(bytes);
    for (MutableBytes room = output.bytes(); const ToEncode& run : runs)
      room =
          room.subspan(encoded.emplace_back(encode_run(run, chunk_bytes, room)).used.value_or(0));
  }
  nb::list results;
  for (const EncodedRun& run : encoded) {
    nb::list blocks;
    for (const auto& [number, table] : run.blocks)
      blocks.append(nb::make_tuple(number, column(table)));
    results.append(nb::make_tuple(run.used, column(run.codecs), column(run.sizes), column(run.crcs),
                                  column(run.base_crcs), column(run.look_repetitive), blocks));
  }
  return results;
}

// A WriteBehind, with its room.
class Writing {
 public:
  Writing(int file, uint64_t start, nb::handle room)
      : room_(room, PyBUF_WRITABLE), behind_(file, start, room_.bytes()) {}

  bool is_direct() const { return behind_.is_direct(); }
  void write(uint64_t offset, nb::handle parts) {
    std::deque<Buffer> buffers;
    std::vector<Bytes> all;
    for (nb::handle part : parts) all.push_back(buffers.emplace_back(part, PyBUF_SIMPLE).bytes());
    without_lock([&] { behind_.write(offset, all); });
  }
  void finish(uint64_t end) {
    without_lock([&] { behind_.finish(end); });
  }
  void cancel() { behind_.cancel(); }
  void stop() {
    without_lock([&] { behind_.stop(); });
  }

 private:
  Buffer room_;
  WriteBehind behind_;
};

}  // namespace

void bind_saving(nb::module_& module) {
  module.attr("LEAST_WORTH_CODING") = kLeastWorthCoding;
  module.def("encode_runs", encode_runs);
  nb::class_<Writing>(module, "WriteBehind")
      .def(nb::init<int, uint64_t, nb::handle>())
      .def_prop_ro("is_direct", &Writing::is_direct)
      .def("write", &Writing::write)
      .def("finish", &Writing::finish)
      .def("cancel", &Writing::cancel)
      .def("stop", &Writing::stop);
}

}  // namespace hptio
