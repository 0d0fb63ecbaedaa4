#include "pipeline/fetch.h"

#include <algorithm>
#include <memory>

#include "codec/codecs.h"
#include "kernels/crc32c.h"

namespace hptio {
namespace {

// Smaller chunks are read together with their neighbours.
constexpr size_t kRunBytes = 128 << 10;

bool covers(FileRange fetched, const ChunkRequest& request) {
  return request.offset >= fetched.offset && request.size <= fetched.bytes.size() &&
         request.offset - fetched.offset <= fetched.bytes.size() - request.size;
}

// Reads through the page cache, and takes small neighbouring chunks in one read.
class BufferedReader {
 public:
  // Returns the first request's stored bytes, and perhaps those of the next ones.
  FileRange read(std::span<const ChunkRequest> requests) {
    const ChunkRequest& first = requests[0];
    if (first.file == file_ && covers(staged_, first)) return staged_;
    const size_t size = end_of_run(requests) - first.offset;
    if (size == first.size && first.decoding == Decoding::kNone) return read(first, first.out);
    struct alignas(kPage) Staging {
      uint8_t bytes[kMaxStoredBytes + kPage];
    };
    thread_local const std::unique_ptr<Staging> staging(new Staging);
    file_ = first.file;
    // With the same offset in a page as the file has, the kernel's copy is aligned on both sides.
    return staged_ = read(first, {staging->bytes + first.offset % kPage, size});
  }

 private:
  static FileRange read(const ChunkRequest& first, MutableBytes out) {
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
  FileRange staged_ = {};
};

void check_and_decode(const ChunkRequest& request, Bytes stored) {
  if (request.crc && crc32c(stored) != *request.crc) throw DecodeError("it fails its checksum");
  switch (request.decoding) {
    case Decoding::kWeights:
    case Decoding::kDelta:
      return decode_weights(stored, request.decoding == Decoding::kDelta, request.out);
    case Decoding::kEntropy:
      return decode_entropy(stored, request.out);
    case Decoding::kSparse:
      return decode_sparse(stored, request.out);
    default:
      if (stored.data() != request.out.data()) std::ranges::copy(stored, request.out.begin());
  }
}

// Does the requests in order. `read(i)` gives a range that should cover the stored bytes of request
// i.
template <class Read>
std::optional<DamagedChunk> fetch_with(std::span<const ChunkRequest> requests, Read read) {
  for (size_t i = 0; i < requests.size(); ++i) {
    const ChunkRequest& request = requests[i];
    try {
      const FileRange fetched = read(i);
      if (request.decoding == Decoding::kCheck) {
        if (request.change) (*request.change)(request.out);
        check_and_decode(request, request.out);
      } else if (covers(fetched, request)) {
        check_and_decode(request,
                         fetched.bytes.subspan(request.offset - fetched.offset, request.size));
      } else {
        throw DecodeError("the file was cut short while being read");
      }
    } catch (const DecodeError& error) {
      return DamagedChunk{i, error.what()};
    }
  }
  return std::nullopt;
}

std::span<const ChunkRequest> validated(std::span<const ChunkRequest> requests) {
  for (const ChunkRequest& request : requests) {
    const bool fits = request.decoding == Decoding::kNone ? request.size == request.out.size()
                                                          : request.size <= kMaxStoredBytes;
    if (!fits || request.offset > INT64_MAX - 2 * kMaxStoredBytes) {
      throw std::invalid_argument("a chunk's size or offset does not fit its buffer");
    }
  }
  return requests;
}

// Does a task's requests from what its direct `reads` have `fetched`, or else through the page
// cache.
std::optional<DamagedChunk> fetch_task(std::span<const ChunkRequest> requests,
                                       std::span<const DirectRead> reads,
                                       std::span<const FileRange> fetched) {
  BufferedReader buffered;
  return fetch_with(requests, [&](size_t i) {
    const ChunkRequest& request = requests[i];
    if (request.size == 0) return FileRange{request.offset, {}};
    for (size_t k = 0; k < reads.size(); ++k) {
      if (reads[k].file == request.file && covers(fetched[k], request)) return fetched[k];
    }
    return buffered.read(requests.subspan(i));
  });
}

}  // namespace

std::optional<DamagedChunk> fetch_chunks(std::span<const ChunkRequest> requests) {
  return fetch_task(validated(requests), {}, {});
}

std::optional<DamagedChunk> fetch_chunks(std::span<const ChunkRequest> requests, FileRange held) {
  return fetch_with(validated(requests), [&](size_t) { return held; });
}

FetchJob::FetchJob(std::span<const ChunkRequest> requests, size_t task_bytes, size_t threads,
                   MutableBytes ring)
    : requests_(validated(requests)),
      ring_(whole_pages(ring)),
      tasks_(cut_into_tasks(requests, {task_bytes, std::max<size_t>(threads, 1), ring_.size()})),
      ahead_(tasks_, ring_) {}

bool FetchJob::run(size_t number, const Redirect& redirect) {
  const Task& task = tasks_[number];
  const std::optional<std::vector<FileRange>> fetched = ahead_.take(number);
  const auto requests = requests_.subspan(task.first, task.end - task.first);
  const auto fill = [&](auto some) { return !fetch_task(some, task.reads, *fetched); };
  return fetched && (redirect ? redirect(requests, fill) : fill(requests));
}

void FetchJob::work(std::chrono::duration<double> time, const Redirect& redirect) {
  const auto end = std::chrono::steady_clock::now() + time;
  try {
    for (size_t number; (number = next_++) < tasks_.size();) {
      if (!run(number, redirect)) {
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

size_t FetchJob::done() const {
  const size_t finished = ahead_.finished();
  return finished ? tasks_[finished - 1].end : 0;
}

void FetchJob::cancel() {
  next_ = tasks_.size();
  ahead_.cancel();
}

void FetchJob::stop() {
  cancel();
  ahead_.stop();
}

}  // namespace hptio
