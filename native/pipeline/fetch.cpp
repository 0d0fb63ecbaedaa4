#include "pipeline/fetch.h"

#include <algorithm>
#include <memory>

#include "codec/codecs.h"
#include "kernels/crc32c.h"

namespace hptio {
namespace {

// Smaller chunks are read together with their neighbours.
constexpr size_t kRunBytes = 128 << 10;

bool holds(Fetched fetched, const ChunkRequest& request) {
  return request.offset >= fetched.offset && request.size <= fetched.bytes.size() &&
         request.offset - fetched.offset <= fetched.bytes.size() - request.size;
}

// Reads through the page cache.
class Buffered {
 public:
  // The first request's chunk, and perhaps those after it.
  Fetched read(std::span<const ChunkRequest> requests) {
    const ChunkRequest& first = requests[0];
    if (first.file == file_ && holds(staged_, first)) return staged_;
    const size_t size = end_of_run(requests) - first.offset;
    if (size == first.size && first.decoding == Decoding::kNone) return read(first, first.out);
    struct alignas(kPage) Staging {
      uint8_t bytes[kMostStoredBytes + kPage];
    };
    thread_local const std::unique_ptr<Staging> staging(new Staging);
    file_ = first.file;
    // At the file's own place within a page, the kernel's copy is aligned on both sides.
    return staged_ = read(first, {staging->bytes + first.offset % kPage, size});
  }

 private:
  static Fetched read(const ChunkRequest& first, MutableBytes out) {
    return {first.offset, out.first(read_at_least(first.file, first.offset, out, out.size()))};
  }

  static uint64_t end_of_run(std::span<const ChunkRequest> requests) {
    const uint64_t begin = requests[0].offset;
    uint64_t end = begin + requests[0].size;
    for (const ChunkRequest& next : requests.subspan(1)) {
      if (next.file != requests[0].file || next.offset < end || next.offset > end + kPage ||
          next.offset + next.size > begin + kRunBytes)
        break;
      end = next.offset + next.size;
    }
    return end;
  }

  int file_ = -1;
  Fetched staged_ = {};
};

void finish(const ChunkRequest& request, Bytes stored) {
  if (request.crc && crc32c(stored) != *request.crc) throw DecodeError("it fails its checksum");
  if (request.decoding == Decoding::kWeights || request.decoding == Decoding::kDelta) {
    decode_weights(stored, request.decoding == Decoding::kDelta, request.out);
  } else if (request.decoding == Decoding::kEntropy) {
    decode_entropy(stored, request.out);
  } else if (request.decoding == Decoding::kSparse) {
    decode_sparse(stored, request.out);
  } else if (stored.data() != request.out.data()) {
    std::ranges::copy(stored, request.out.begin());
  }
}

template <class Read>
std::optional<Damage> fetch_with(std::span<const ChunkRequest> requests, Read read) {
  for (size_t i = 0; i < requests.size(); ++i) {
    const ChunkRequest& request = requests[i];
    try {
      const Fetched fetched = read(i);
      if (request.decoding == Decoding::kCheck) {
        if (request.change) (*request.change)(request.out);
        finish(request, request.out);
      } else if (holds(fetched, request)) {
        finish(request, fetched.bytes.subspan(request.offset - fetched.offset, request.size));
      } else {
        throw DecodeError("the file was cut short while being read");
      }
    } catch (const DecodeError& error) {
      return Damage{i, error.what()};
    }
  }
  return std::nullopt;
}

std::span<const ChunkRequest> checked(std::span<const ChunkRequest> requests) {
  for (const ChunkRequest& request : requests) {
    const bool fits = request.decoding == Decoding::kNone ? request.size == request.out.size()
                                                          : request.size <= kMostStoredBytes;
    if (!fits || request.offset > INT64_MAX - 2 * kMostStoredBytes) {
      throw std::invalid_argument("a chunk does not fit its buffers");
    }
  }
  return requests;
}

// `fetched` is what each of the `reads` gave.
std::optional<Damage> fetch_task(std::span<const ChunkRequest> requests,
                                 std::span<const DirectRead> reads,
                                 std::span<const Fetched> fetched) {
  Buffered buffered;
  return fetch_with(requests, [&](size_t i) {
    const ChunkRequest& request = requests[i];
    if (request.size == 0) return Fetched{request.offset, {}};
    for (size_t k = 0; k < reads.size(); ++k) {
      if (reads[k].file == request.file && holds(fetched[k], request)) return fetched[k];
    }
    return buffered.read(requests.subspan(i));
  });
}

}  // namespace

std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests) {
  return fetch_task(checked(requests), {}, {});
}

std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests, Fetched held) {
  return fetch_with(checked(requests), [&](size_t) { return held; });
}

Fetching::Fetching(std::span<const ChunkRequest> requests, size_t task_bytes, size_t threads,
                   MutableBytes room)
    : requests_(checked(requests)),
      room_(whole_pages(room)),
      tasks_(cut_into_tasks(requests, {task_bytes, std::max<size_t>(threads, 1), room_.size()})),
      ahead_(tasks_, room_) {}

bool Fetching::run(size_t number, const Relay& relay) {
  const Task& task = tasks_[number];
  const std::optional<std::vector<Fetched>> fetched = ahead_.take(number);
  const auto requests = requests_.subspan(task.first, task.end - task.first);
  const auto fill = [&](auto some) { return !fetch_task(some, task.reads, *fetched); };
  return fetched && (relay ? relay(requests, fill) : fill(requests));
}

void Fetching::work(std::chrono::duration<double> time, const Relay& relay) {
  const auto end = std::chrono::steady_clock::now() + time;
  try {
    for (size_t number; (number = next_++) < tasks_.size();) {
      if (!run(number, relay)) {
        cancel();
        break;
      }
      ahead_.finish(number);
      progress_ += tasks_[number].bytes;
      if (std::chrono::steady_clock::now() >= end) break;
    }
  } catch (...) {
    cancel();
    throw;
  }
}

size_t Fetching::done() const {
  const size_t finished = ahead_.finished();
  return finished ? tasks_[finished - 1].end : 0;
}

void Fetching::cancel() {
  next_ = tasks_.size();
  ahead_.cancel();
}

void Fetching::stop() {
  cancel();
  ahead_.stop();
}

}  // namespace hptio
