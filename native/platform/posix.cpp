#ifndef _WIN32

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __linux__
#include <linux/magic.h>
#include <sys/auxv.h>
#include <sys/vfs.h>
#endif

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <new>
#include <string>
#include <system_error>
#include <tuple>

#include "platform/platform.h"

namespace hptio {
namespace {

// Makes a call until no signal interrupts it, and throws if it fails.
auto call_or_throw(auto call) {
  while (true) {
    if (const auto result = call(); result >= 0) return result;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category());
  }
}

// Caps the size of a request, since macOS refuses one of 2 GiB.
size_t capped(size_t size) { return std::min<size_t>(size, 1 << 30); }

}  // namespace

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

size_t read_some(int file, uint64_t offset, MutableBytes out) {
  return call_or_throw(
      [&] { return pread(file, out.data(), capped(out.size()), static_cast<off_t>(offset)); });
}

size_t write_some(int file, uint64_t offset, Bytes bytes) {
  return call_or_throw(
      [&] { return pwrite(file, bytes.data(), capped(bytes.size()), static_cast<off_t>(offset)); });
}

int duplicate_file(int file) {
  return call_or_throw([&] { return fcntl(file, F_DUPFD_CLOEXEC, 0); });
}

void close_file(int file) { close(file); }

void truncate_file(int file, uint64_t size) {
  call_or_throw([&] { return ftruncate(file, static_cast<off_t>(size)); });
}

void* map_pages(size_t size) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
  return start;
}

void unmap_pages(void* start, size_t size) { munmap(start, size); }

void release_pages(void* start, size_t size) { madvise(start, size, MADV_DONTNEED); }

bool contains(Bytes bytes, Bytes part) {
  return memmem(bytes.data(), bytes.size(), part.data(), part.size()) != nullptr;
}

#ifdef __linux__

// Whether a random byte of a range is missing from the page cache. It is random because a miss
// brings a few pages in.
static bool probe_misses(int file, uint64_t offset, size_t size) {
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

void preallocate(int file, uint64_t begin, uint64_t end) {
  std::ignore = fallocate(file, 0, static_cast<off_t>(begin), static_cast<off_t>(end - begin));
}

void sync_direct(int file) {
  if (fdatasync(file) != 0 && errno != EINVAL && errno != EINTR)
    throw std::system_error(errno, std::generic_category());
}

void prefer_huge_pages(void* start, size_t size) { madvise(start, size, MADV_HUGEPAGE); }

#ifdef __aarch64__
bool has_arm_crc32() { return getauxval(AT_HWCAP) & HWCAP_CRC32; }
#endif

#else

int open_direct(int, Access) { return -1; }
bool is_in_memory(int) { return false; }
bool is_cached(int, uint64_t, size_t) { return true; }
void preallocate(int, uint64_t, uint64_t) {}
void sync_direct(int) {}
void prefer_huge_pages(void*, size_t) {}

#ifdef __APPLE__
bool has_arm_crc32() { return true; }
#else
bool has_arm_crc32() { return false; }
#endif

#endif

}  // namespace hptio

#endif
