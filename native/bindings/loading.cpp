// Each call takes many chunks, so that the interpreter's lock changes hands once for them.
#include <algorithm>
#include <array>
#include <deque>
#include <utility>
#include <vector>

#include "bindings/buffer.h"
#include "elementwise/program.h"
#include "pipeline/upload.h"

namespace hptio {
namespace {

// Plain bytes may be of any length, and are cut into requests of `most`.
void add_request(ChunkRequest request, std::vector<ChunkRequest>& all,
                 size_t most = kMostStoredBytes) {
  while (request.decoding == Decoding::kNone && !request.crc && request.size > most &&
         request.size == request.out.size()) {
    all.push_back(request);
    all.back().size = most;
    all.back().out = request.out.first(most);
    request.offset += most;
    request.size -= most;
    request.out = request.out.subspan(most);
  }
  all.push_back(request);
}

nb::object fetch_from_one(nb::handle source, nb::list chunks) {
  const bool is_held = nb::isinstance<nb::tuple>(source);
  std::deque<Buffer> buffers;
  std::vector<ChunkRequest> requests;
  for (nb::handle fields : chunks) {
    const nb::object crc = fields[2];
    add_request({is_held ? -1 : nb::cast<int>(source), Direct::kNever,
                 nb::cast<uint64_t>(fields[0]), nb::cast<size_t>(fields[1]),
                 crc.is_none() ? std::nullopt : std::optional(nb::cast<uint32_t>(crc)),
                 static_cast<Decoding>(nb::cast<int>(fields[3])),
                 buffers.emplace_back(fields[4], PyBUF_WRITABLE).bytes()},
                requests);
  }
  std::optional<Fetched> held;
  if (is_held)
    held = {nb::cast<uint64_t>(source[0]), buffers.emplace_back(source[1], PyBUF_SIMPLE).bytes()};
  const std::optional<Damage> damage =
      without_lock([&] { return held ? fetch_chunks(requests, *held) : fetch_chunks(requests); });
  if (!damage) return nb::none();
  return nb::make_tuple(damage->request, damage->what.c_str());
}

// A row of the tables that steps name. A negative checksum is none.
struct Row {
  int64_t offset, size, crc, decoding, raw_size;
};

MutableBytes addresses(nb::handle range) {
  return {reinterpret_cast<uint8_t*>(nb::cast<uintptr_t>(range.attr("start"))), nb::len(range)};
}

// Runs a program of one input over memory whose end holds that input, which is no longer than it.
struct InPlace {
  Program program;
  size_t input_item, output_item;

  void operator()(MutableBytes out) const {
    alignas(kMostAlignment) uint8_t block[16 << 10];
    const size_t count = out.size() / output_item, step = sizeof(block) / output_item;
    const Bytes input = out.last(count * input_item);
    for (size_t at = 0; at < count; at += step) {
      const size_t n = std::min(step, count - at);
      std::copy_n(input.data() + at * input_item, n * input_item, block);
      program.run(std::array<MutableBytes, 2>{out.subspan(at * output_item), block}, n);
    }
  }
};

// A Fetching, with all the memory that it uses.
class Steps {
 public:
  // A step is a table, the first of its rows, the memory that those fill, a file and a Direct.
  // With an uploader, that memory is a range of a device's addresses, and the job starts at once.
  // A check may go on with the parts of an InPlace.
  Steps(nb::list steps, size_t task_bytes, size_t threads, nb::handle room, Uploader* uploader)
      : uploader_(uploader) {
    for (nb::handle each : steps) {
      const auto step = nb::cast<nb::tuple>(each);
      const Buffer table(step[0], PyBUF_SIMPLE);
      const auto file = nb::cast<int>(step[3]), direct = nb::cast<int>(step[4]);
      MutableBytes out =
          uploader ? addresses(step[2]) : buffers_.emplace_back(step[2], PyBUF_WRITABLE).bytes();
      for (size_t number = nb::cast<size_t>(step[1]); !out.empty(); ++number) {
        if (number >= table.bytes().size() / sizeof(Row)) throw nb::index_error("too few rows");
        const auto row = load<Row>(table.data() + number * sizeof(Row));
        const auto raw_size = static_cast<size_t>(row.raw_size);
        if (raw_size > out.size()) throw nb::index_error("too little memory for the rows");
        add_request({file, static_cast<Direct>(direct), static_cast<uint64_t>(row.offset),
                     static_cast<size_t>(row.size),
                     row.crc < 0 ? std::nullopt : std::optional(static_cast<uint32_t>(row.crc)),
                     static_cast<Decoding>(row.decoding), out.first(raw_size)},
                    requests_, uploader ? uploader->slot_bytes : kMostStoredBytes);
        out = out.subspan(raw_size);
      }
      if (step.size() > 5) {
        const InPlace change{nb::cast<Program>(step[5]), nb::cast<size_t>(step[6]),
                             nb::cast<size_t>(step[7])};
        if (!change.input_item || change.input_item > change.output_item || requests_.empty())
          throw nb::value_error("a program does not fit its memory");
        requests_.back().change = &changes_.emplace_back(change);
      }
      ends_.push_back(requests_.size());
    }
    const MutableBytes ring = buffers_.emplace_back(room, PyBUF_WRITABLE).bytes();
    const Unlocked unlocked(ring.size());  // With a ring, it looks at the page cache.
    fetching_.emplace(requests_, task_bytes, threads, ring);
    if (uploader) uploader->add(*fetching_);
  }

  Steps(const Steps&) = delete;
  ~Steps() {
    if (uploader_) stop();
  }

  // Takes part for about that long, or else waits for the uploader. Returns the bytes filled.
  size_t work(double seconds) {
    const nb::gil_scoped_release released;
    const std::chrono::duration<double> time(seconds);
    if (!uploader_) {
      fetching_->work(time);
    } else if (uploader_->wait(*fetching_, time)) {
      uploader_ = nullptr;
    }
    return fetching_->take_progress();
  }
  bool has_work() const { return uploader_ || fetching_->has_work(); }
  size_t done() const { return std::ranges::upper_bound(ends_, fetching_->done()) - ends_.begin(); }

  void cancel() { fetching_->cancel(); }
  // Only a job that is cut short has reads to wait for.
  void stop() {
    const Unlocked unlocked(uploader_ || done() < ends_.size() ? SIZE_MAX : 0);
    fetching_->stop();
    if (Uploader* const uploader = std::exchange(uploader_, nullptr)) uploader->remove(*fetching_);
  }

 private:
  Uploader* uploader_;  // Until it has let go of the job.
  std::deque<Buffer> buffers_;
  std::deque<std::function<void(MutableBytes)>> changes_;
  std::vector<ChunkRequest> requests_;
  std::vector<size_t> ends_;
  std::optional<Fetching> fetching_;
};

// `functions` holds the addresses that make up a Driver.
void start_uploader(Uploader* self, nb::handle functions, uintptr_t stream, nb::handle pinned,
                    size_t slot) {
  const Buffer driver(functions, PyBUF_SIMPLE), slots(pinned, PyBUF_WRITABLE);
  if (driver.bytes().size() != sizeof(Driver)) throw nb::value_error("expected 7 functions");
  if (slot == 0) throw nb::value_error("expected slots of some size");
  new (self)
      Uploader(load<Driver>(driver.data()), reinterpret_cast<void*>(stream), slots.bytes(), slot);
}

}  // namespace

void bind_loading(nb::module_& module) {
  module.def("fetch_chunks", fetch_from_one);
  nb::class_<Uploader>(module, "Uploader")
      .def("__init__", start_uploader, nb::keep_alive<1, 4>())
      .def("close", &Uploader::close, nb::call_guard<nb::gil_scoped_release>())
      .def_ro("slot_bytes", &Uploader::slot_bytes);
  nb::class_<Steps>(module, "Fetching")
      .def(nb::init<nb::list, size_t, size_t, nb::handle, Uploader*>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg() = nb::none(), nb::keep_alive<1, 6>())
      .def("work", &Steps::work)
      .def("cancel", &Steps::cancel)
      .def("stop", &Steps::stop)
      .def_prop_ro("has_work", &Steps::has_work)
      .def_prop_ro("done", &Steps::done);
}

}  // namespace hptio
