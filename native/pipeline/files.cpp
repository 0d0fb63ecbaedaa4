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
#include <tuple>

namespace hptio {
namespace {

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

void write_all(int file, uint64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(file, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) throw std::system_error(count < 0 ? errno : EAGAIN, std::generic_category());
    offset += count;
    bytes = bytes.subspan(count);
  }
}

}  // namespace

MutableBytes whole_pages(MutableBytes memory) {
  const size_t page = page_bytes(), before = -reinterpret_cast<uintptr_t>(memory.data()) % page;
  memory = memory.subspan(std::min(before, memory.size()));
  return memory.first(memory.size() - memory.size() % page);
}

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

int open_direct(int file, Access access) {
  const std::string path = "/proc/self/fd/" + std::to_string(file);
  return open(path.c_str(), (access == Access::kRead ? O_RDONLY : O_WRONLY) | O_DIRECT | O_CLOEXEC);
}

}  // namespace

bool is_in_memory(int file) {
  struct statfs system;
  return fstatfs(file, &system) == 0 && system.f_type == TMPFS_MAGIC;
}

bool is_cached(int file, uint64_t offset, size_t size) {
  constexpr size_t kSamples = 8;
  const size_t page = page_bytes();
  struct stat status;
  offset -= offset % page;
  if (fstat(file, &status) != 0 || offset >= static_cast<uint64_t>(status.st_size)) return true;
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

DirectFile::DirectFile(int file, Access access)
    : buffered_(file),
      direct_(access == Access::kWrite && is_in_memory(file) ? -1 : open_direct(file, access)) {}

void DirectFile::try_to_allocate(uint64_t begin, uint64_t end) const {
  std::ignore = fallocate(buffered_, 0, static_cast<off_t>(begin), static_cast<off_t>(end - begin));
}

void DirectFile::sync() const {
  if (is_direct() && fdatasync(direct_) != 0 && errno != EINVAL && errno != EINTR)
    throw std::system_error(errno, std::generic_category());
}

#else

bool is_in_memory(int) { return false; }

bool is_cached(int, uint64_t, size_t) { return true; }

DirectFile::DirectFile(int file, Access) : buffered_(file), direct_(-1) {}

void DirectFile::try_to_allocate(uint64_t, uint64_t) const {}

void DirectFile::sync() const {}

#endif

Duplicate::Duplicate(int original) : file(fcntl(original, F_DUPFD_CLOEXEC, 0)) {
  if (file < 0) throw std::system_error(errno, std::generic_category());
}

Duplicate::~Duplicate() { close(file); }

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

void DirectFile::write(uint64_t offset, Bytes bytes) const {
  const size_t page = page_bytes(), head = std::min<size_t>(-offset % page, bytes.size());
  size_t tail = is_direct() ? bytes.size() - (bytes.size() - head) % page : head;
  try {
    write_all(direct_, offset + head, bytes.subspan(head, tail - head));
  } catch (const std::system_error& error) {
    if (error.code().value() != EINVAL) throw;
    tail = head;
  }
  write_all(buffered_, offset, bytes.first(head));
  write_all(buffered_, offset + tail, bytes.subspan(tail));
}

void DirectFile::truncate(uint64_t size) const {
  while (ftruncate(buffered_, static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

}  // namespace hptio
