// Bindings for loads. Each call takes many chunks, so that the GIL changes hands once for them all.
#include <algorithm>
#include <array>
#include <deque>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "elementwise/program.h"
#include "pipeline/upload.h"

namespace hptio {
namespace {

// Appends a request. One for unchecked raw bytes may be of any length, and is cut into requests of
// `max_bytes` bytes.
void add_request(ChunkRequest request, std::vector<ChunkRequest>& all,
                 size_t max_bytes = kMaxStoredBytes) {
  while (request.decoding == Decoding::kNone && !request.crc && request.size > max_bytes &&
         request.size == request.out.size()) {
    all.push_back(request);
    all.back().size = max_bytes;
    all.back().out = request.out.first(max_bytes);
    request.offset += max_bytes;
    request.size -= max_bytes;
    request.out = request.out.subspan(max_bytes);
  }
  all.push_back(request);
}

// Fetches chunks from a file descriptor, or from a pair of an offset and the bytes there. Each
// chunk is (offset, size, crc, decoding, out). Returns None, or the number of a damaged chunk and
// why.
nb::object fetch_from_source(nb::handle source, nb::list chunks) {
  const bool is_in_memory = nb::isinstance<nb::tuple>(source);
  std::deque<Buffer> buffers;
  std::vector<ChunkRequest> requests;
  for (nb::handle fields : chunks) {
    const nb::object crc = fields[2];
    add_request({is_in_memory ? -1 : nb::cast<int>(source), Direct::kNever,
                 nb::cast<uint64_t>(fields[0]), nb::cast<size_t>(fields[1]),
                 crc.is_none() ? std::nullopt : std::optional(nb::cast<uint32_t>(crc)),
                 static_cast<Decoding>(nb::cast<int>(fields[3])),
                 buffers.emplace_back(fields[4], PyBUF_WRITABLE).bytes()},
                requests);
  }
  std::optional<FileRange> held;
  if (is_in_memory)
    held = {nb::cast<uint64_t>(source[0]), buffers.emplace_back(source[1], PyBUF_SIMPLE).bytes()};
  const std::optional<DamagedChunk> damage =
      without_gil([&] { return held ? fetch_chunks(requests, *held) : fetch_chunks(requests); });
  if (!damage) return nb::none();
  return nb::make_tuple(damage->request, damage->what.c_str());
}

// One chunk in a table from `place_chunks`. A negative checksum means that it has none.
struct Row {
  int64_t offset, size, crc, decoding, raw_size;
};

// Turns a Python range of GPU addresses into a span, which must not be dereferenced.
MutableBytes addresses(nb::handle range) {
  return {reinterpret_cast<uint8_t*>(nb::cast<uintptr_t>(range.attr("start"))), nb::len(range)};
}

// Runs a program of one input in place, such as a widening cast. The input lies at the end of the
// output.
struct InPlace {
  Program program;
  size_t input_item, output_item;

  void operator()(MutableBytes out) const {
    alignas(kMaxAlignment) uint8_t block[16 << 10];
    const size_t count = out.size() / output_item, step = sizeof(block) / output_item;
    const Bytes input = out.last(count * input_item);
    for (size_t at = 0; at < count; at += step) {
      const size_t n = std::min(step, count - at);
      std::copy_n(input.data() + at * input_item, n * input_item, block);
      program.run(std::array<MutableBytes, 2>{out.subspan(at * output_item), block}, n);
    }
  }
};

// Python's `Fetching`: a FetchJob, with all the memory that it uses.
class PyFetchJob {
 public:
  // Plans the job. A step is (table, first row, memory that the rows fill, file, Direct), and for a
  // kCheck may go on with the three members of an InPlace. With an uploader, the memory is a range
  // of GPU addresses, and the job starts at once.
  PyFetchJob(nb::list steps, size_t task_bytes, size_t threads, nb::handle ring_memory,
             Uploader* uploader)
      : uploader_(uploader) {
    for (nb::handle step : steps) add_step(nb::cast<nb::tuple>(step));

    const MutableBytes ring = buffers_.emplace_back(ring_memory, PyBUF_WRITABLE).bytes();
    const ReleaseGil unlocked(ring.size());  // With a ring, it looks at the page cache.
    job_.emplace(requests_, task_bytes, threads, ring);
    if (uploader) uploader->add(*job_);
  }

  PyFetchJob(const PyFetchJob&) = delete;
  ~PyFetchJob() {
    if (uploader_) stop();
  }

  // Works on the job for about that long, or else waits for the uploader. Returns the bytes filled.
  size_t work(double seconds) {
    const nb::gil_scoped_release released;
    const std::chrono::duration<double> time(seconds);
    if (!uploader_) {
      job_->work(time);
    } else if (uploader_->wait(*job_, time)) {
      uploader_ = nullptr;
    }
    return job_->take_progress();
  }
  bool has_work() const { return uploader_ || job_->has_work(); }
  // Returns how many steps from the start are done.
  size_t done() const { return std::ranges::upper_bound(ends_, job_->done()) - ends_.begin(); }

  void cancel() { job_->cancel(); }
  // Stops the job. Only one that is cut short has reads to wait for, and so releases the GIL.
  void stop() {
    const ReleaseGil unlocked(uploader_ || done() < ends_.size() ? SIZE_MAX : 0);
    job_->stop();
    if (Uploader* const uploader = std::exchange(uploader_, nullptr)) uploader->remove(*job_);
  }

 private:
  // Appends the requests of one step.
  void add_step(const nb::tuple& step) {
    const Buffer table(step[0], PyBUF_SIMPLE);
    const auto file = nb::cast<int>(step[3]), direct = nb::cast<int>(step[4]);
    MutableBytes out =
        uploader_ ? addresses(step[2]) : buffers_.emplace_back(step[2], PyBUF_WRITABLE).bytes();
    for (size_t number = nb::cast<size_t>(step[1]); !out.empty(); ++number) {
      if (number >= table.bytes().size() / sizeof(Row))
        throw nb::index_error("a step's table has too few rows to fill its memory");
      const auto row = load<Row>(table.data() + number * sizeof(Row));
      const auto raw_size = static_cast<size_t>(row.raw_size);
      if (raw_size > out.size())
        throw nb::index_error("a step's memory ends in the middle of a chunk");
      add_request({file, static_cast<Direct>(direct), static_cast<uint64_t>(row.offset),
                   static_cast<size_t>(row.size),
                   row.crc < 0 ? std::nullopt : std::optional(static_cast<uint32_t>(row.crc)),
                   static_cast<Decoding>(row.decoding), out.first(raw_size)},
                  requests_, uploader_ ? uploader_->slot_bytes : kMaxStoredBytes);
      out = out.subspan(raw_size);
    }
    if (step.size() > 5) {
      const InPlace change{nb::cast<Program>(step[5]), nb::cast<size_t>(step[6]),
                           nb::cast<size_t>(step[7])};
      if (!change.input_item || change.input_item > change.output_item || requests_.empty())
        throw nb::value_error(
            "a program can run in place only on a step's output, and must not narrow it");
      requests_.back().change = &changes_.emplace_back(change);
    }
    ends_.push_back(requests_.size());
  }

  Uploader* uploader_;  // Until it has let go of the job.
  std::deque<Buffer> buffers_;
  std::deque<std::function<void(MutableBytes)>> changes_;
  std::vector<ChunkRequest> requests_;
  std::vector<size_t> ends_;
  std::optional<FetchJob> job_;
};

// Constructs an Uploader. `functions` holds the addresses that make up a Driver.
void start_uploader(Uploader* self, nb::handle functions, uintptr_t stream, nb::handle pinned,
                    size_t slot) {
  const Buffer driver(functions, PyBUF_SIMPLE), slots(pinned, PyBUF_WRITABLE);
  if (driver.bytes().size() != sizeof(CudaDriver)) throw nb::value_error("expected 7 functions");
  if (slot == 0) throw nb::value_error("expected pinned buffers of at least 1 byte");
  new (self) Uploader(load<CudaDriver>(driver.data()), reinterpret_cast<void*>(stream),
                      slots.bytes(), slot);
}

}  // namespace

void bind_loading(nb::module_& module) {
  module.def("fetch_chunks", fetch_from_source);
  nb::class_<Uploader>(module, "Uploader")
      .def("__init__", start_uploader, nb::keep_alive<1, 4>())
      .def("close", &Uploader::close, nb::call_guard<nb::gil_scoped_release>())
      .def_ro("slot_bytes", &Uploader::slot_bytes);
  nb::class_<PyFetchJob>(module, "Fetching")
      .def(nb::init<nb::list, size_t, size_t, nb::handle, Uploader*>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg() = nb::none(), nb::keep_alive<1, 6>())
      .def("work", &PyFetchJob::work)
      .def("cancel", &PyFetchJob::cancel)
      .def("stop", &PyFetchJob::stop)
      .def_prop_ro("has_work", &PyFetchJob::has_work)
      .def_prop_ro("done", &PyFetchJob::done);
}

}  // namespace hptio
