#include "pipeline/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <chrono>
#include <string>
#include <system_error>
#include <vector>

namespace hptio {

size_t read_at_least(int file, uint64_t offset, MutableBytes out, size_t needed) {
  size_t done = 0;
  while (done < needed) {
    const ssize_t count =
        pread(file, out.data() + done, out.size() - done, static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw std::system_error(errno, std::generic_category());
    if (count == 0) break;
    done += count;
  }
  return done;
}

#ifdef __linux__

namespace {

// A miss brings a few pages in, so the place changes from call to call.
bool probe_misses(int file, uint64_t offset, size_t size) {
  const uint64_t now = std::chrono::steady_clock::now().time_since_epoch().count();
  uint8_t byte;
  const iovec one{&byte, 1};
  const auto at = static_cast<off_t>(offset + now * 0x9E3779B97F4A7C15u % size);
  return preadv2(file, &one, 1, at, RWF_NOWAIT) < 0 && errno == EAGAIN;
}

bool is_in_memory(int file) {
  struct statfs system;
  return fstatfs(file, &system) == 0 && system.f_type == TMPFS_MAGIC;
}

int open_direct(int file, int access) {
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  return open(path.c_str(), access | O_DIRECT | O_CLOEXEC);
}

// Returns an error's number, or 0.
int write_all(int file, uint64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EAGAIN;
    offset += count;
    bytes = bytes.subspan(count);
  }
  return 0;
}

}  // namespace

bool is_cached(int file, uint64_t offset, size_t size) {
  constexpr size_t kSamples = 8;
  const size_t page = sysconf(_SC_PAGESIZE);
  struct stat status;
  offset -= offset % page;
  if (is_in_memory(file) || fstat(file, &status) != 0 ||
      offset >= static_cast<uint64_t>(status.st_size))
    return true;
  size = std::min<uint64_t>(size, status.st_size - offset);
  void* mapping = mmap(nullptr, size, PROT_NONE, MAP_SHARED, file, static_cast<off_t>(offset));
  size_t held = 0;
  for (size_t k = 0; k < kSamples; ++k) {
    unsigned char flags = 1;
    const size_t at = size * (2 * k + 1) / (2 * kSamples) / page * page;
    if (mapping != MAP_FAILED) mincore(static_cast<uint8_t*>(mapping) + at, 1, &flags);
    held += flags & 1;
  }
  if (mapping != MAP_FAILED) munmap(mapping, size);
  // To a user who may not write the file, mincore reports every page as held.
  return held == kSamples ? !probe_misses(file, offset, size) : 4 * held >= 3 * kSamples;
}

DirectFile::DirectFile(int file) : buffered_(file), direct_(open_direct(file, O_RDONLY)) {}

bool write_directly(int file, uint64_t offset, std::span<const Bytes> parts, MutableBytes room) {
  const size_t page = sysconf(_SC_PAGESIZE);
  if (page > kDirectSlackBytes || is_in_memory(file)) return false;
  size_t size = 0;
  for (const Bytes part : parts) size += part.size();
  if (size + kDirectSlackBytes > room.size()) throw std::invalid_argument("the room is too small");
  // Each byte gets the place within a page that it has in the file.
  room = room.subspan((offset - reinterpret_cast<uintptr_t>(room.data())) % page, size);
  const size_t head = std::min<size_t>(-offset % page, size), tail = size - (size - head) % page;
  const int direct = open_direct(file, O_WRONLY);
  if (direct < 0) return false;
  for (uint8_t* next = room.data(); const Bytes part : parts)
    next = std::ranges::copy(part, next).out;
  int error = write_all(direct, offset + head, room.subspan(head, tail - head));
  if (close(direct) != 0 && error == 0 && errno != EINTR) error = errno;
  if (error == EINVAL) return false;
  if (error == 0) error = write_all(file, offset, room.first(head));
  if (error == 0) error = write_all(file, offset + tail, room.subspan(tail));
  if (error != 0) throw std::system_error(error, std::generic_category());
  return true;
}

#else

bool is_cached(int, uint64_t, size_t) { return true; }

DirectFile::DirectFile(int file) : buffered_(file) {}

bool write_directly(int, uint64_t, std::span<const Bytes>, MutableBytes) { return false; }

#endif

DirectFile::~DirectFile() {
  if (direct_ >= 0) close(direct_);
}

size_t DirectFile::read(uint64_t offset, MutableBytes out, size_t needed) const {
  if (direct_ >= 0) {
    try {
      return read_at_least(direct_, offset, out, needed);
    } catch (const std::system_error& error) {
      if (error.code().value() != EINVAL) throw;
    }
  }
  return read_at_least(buffered_, offset, out, needed);
}

}  // namespace hptio
