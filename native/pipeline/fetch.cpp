#include "pipeline/fetch.h"

#include <algorithm>
#include <memory>

#include "codec/entropy.h"
#include "codec/sparse.h"
#include "codec/weights.h"
#include "kernels/crc32c.h"
#include "pipeline/read_ahead.h"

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

void check_sizes(std::span<const ChunkRequest> requests) {
  for (const ChunkRequest& request : requests) {
    if (request.size > kMostStoredBytes || request.offset > INT64_MAX - 2 * kMostStoredBytes ||
        (request.decoding == Decoding::kNone && request.size != request.out.size())) {
      throw std::invalid_argument("a chunk does not fit its buffers");
    }
  }
}

}  // namespace

std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests, MutableBytes room) {
  check_sizes(requests);
  ReadAhead ahead(requests, room);
  Buffered buffered;
  return fetch_with(requests, [&](size_t i) {
    if (const std::optional<Fetched> fetched = ahead.take(i)) return *fetched;
    return requests[i].size ? buffered.read(requests.subspan(i)) : Fetched{requests[i].offset, {}};
  });
}

std::optional<Damage> fetch_chunks(std::span<const ChunkRequest> requests, Fetched held) {
  check_sizes(requests);
  return fetch_with(requests, [&](size_t) { return held; });
}

}  // namespace hptio
