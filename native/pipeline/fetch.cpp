#include "codec/fetch.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <system_error>

#include "codec/weights.h"
#include "kernels/crc32c.h"

namespace hptio {
namespace {

constexpr size_t kMostStoredBytes = 2 << 20, kPage = 4096;
// Smaller chunks are read together with their neighbours.
constexpr size_t kRunBytes = 128 << 10;

void read_exactly(int file, uint64_t offset, MutableBytes out) {
  while (!out.empty()) {
    const ssize_t count = pread(file, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category());
    if (count == 0) throw DecodeError("the file was cut short while being read");
    offset += count;
    out = out.subspan(count);
  }
}

uint64_t end_of_run(std::span<const ChunkRequest> requests) {
  const uint64_t begin = requests[0].offset;
  uint64_t end = begin + requests[0].size;
  for (const ChunkRequest& next : requests.subspan(1)) {
    if (next.offset < end || next.offset > end + kPage ||
        next.offset + next.size > begin + kRunBytes)
      break;
    end = next.offset + next.size;
  }
  return end;
}

// Reads the first request's chunk, and perhaps those after it.
Fetched read_run(int file, std::span<const ChunkRequest> requests) {
  struct alignas(kPage) Staging {
    uint8_t bytes[kMostStoredBytes + kPage];
  };
  thread_local const std::unique_ptr<Staging> staging(new Staging);
  const ChunkRequest& first = requests[0];
  const size_t size = end_of_run(requests) - first.offset;
  // At the file's own place within a page, the kernel's copy is aligned on both sides.
  const MutableBytes run = size == first.size && first.decoding == Decoding::kNone
                               ? first.out
                               : MutableBytes(staging->bytes + first.offset % kPage, size);
  read_exactly(file, first.offset, run);
  return {first.offset, run};
}

bool holds(Fetched fetched, const ChunkRequest& request) {
  return request.offset >= fetched.offset && request.size <= fetched.bytes.size() &&
         request.offset - fetched.offset <= fetched.bytes.size() - request.size;
}

}  // namespace

std::optional<Damage> fetch_chunks(std::variant<int, Fetched> source,
                                   std::span<const ChunkRequest> requests) {
  const int* file = std::get_if<int>(&source);
  Fetched fetched = file ? Fetched{} : std::get<Fetched>(source);
  for (size_t i = 0; i < requests.size(); ++i) {
    const ChunkRequest& request = requests[i];
    if (request.size > kMostStoredBytes ||
        (request.decoding == Decoding::kNone && request.size != request.out.size()) ||
        !(file || holds(fetched, request))) {
      throw std::invalid_argument("a chunk does not fit its buffers");
    }
    try {
      if (file && !holds(fetched, request)) fetched = read_run(*file, requests.subspan(i));
      const Bytes stored = fetched.bytes.subspan(request.offset - fetched.offset, request.size);
      if (request.crc && crc32c(stored) != *request.crc) throw DecodeError("it fails its checksum");
      if (request.decoding != Decoding::kNone) {
        decode_weights(stored, request.decoding == Decoding::kDelta, request.out);
      } else if (stored.data() != request.out.data()) {
        std::ranges::copy(stored, request.out.begin());
      }
    } catch (const DecodeError& error) {
      return Damage{i, error.what()};
    }
  }
  return std::nullopt;
}

}  // namespace hptio
