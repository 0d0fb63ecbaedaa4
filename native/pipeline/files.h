// Reads and writes whole ranges of files, through the page cache or directly, and starts threads
// that wait for them.
#pragma once

#include <system_error>
#include <thread>
#include <vector>

#include "platform/platform.h"

namespace hptio {

// Reads at least `needed` bytes, unless the file ends first, and returns how many. Throws
// std::system_error.
size_t read_at_least(int file, uint64_t offset, MutableBytes out, size_t needed);
void write_all(int file, uint64_t offset, Bytes bytes);

// Returns the page-aligned part of some memory, which direct I/O can use.
MutableBytes whole_pages(MutableBytes memory);

// A duplicate of a file descriptor, which stays open whatever becomes of the original.
class DuplicateDescriptor {
 public:
  // Throws std::system_error.
  explicit DuplicateDescriptor(int original) : file(duplicate_file(original)) {}
  DuplicateDescriptor(const DuplicateDescriptor&) = delete;
  ~DuplicateDescriptor() { close_file(file); }

  const int file;
};

// A file that is opened again for direct I/O of whole pages. Where the file system refuses that,
// all goes through the page cache. Failures are thrown as std::system_error.
class DirectFile {
 public:
  DirectFile(int file, Access access);
  DirectFile(const DirectFile&) = delete;
  ~DirectFile();

  int file() const { return buffered_; }
  bool is_direct() const { return direct_ >= 0; }

  // Reads as `read_at_least` does.
  size_t read(uint64_t offset, MutableBytes out, size_t needed) const;
  // Writes bytes whose address and file offset agree modulo the page size. The partial pages at
  // both ends go through the cache.
  void write(uint64_t offset, Bytes bytes) const;

  // Makes the file as long as `end`, if it can. If not, the writes will say what is wrong.
  void try_to_allocate(uint64_t begin, uint64_t end) const { preallocate(buffered_, begin, end); }
  void truncate(uint64_t size) const { truncate_file(buffered_, size); }
  // Starts to flush the disk's cache. The file's owner must still sync it.
  void sync() const {
    if (is_direct()) sync_direct(direct_);
  }

 private:
  int buffered_, direct_;
};

// Threads that wait for a disk. Their owner must be able to do with fewer, or with none.
class IoThreads {
 public:
  // Starts as many of `count` as the system gives.
  void start(size_t count, auto work) {
    all_.reserve(count);
    try {
      while (all_.size() < count) all_.emplace_back(work);
    } catch (const std::system_error&) {
    }
  }

  bool empty() const { return all_.empty(); }

  void join() {
    for (std::thread& thread : all_) {
      if (thread.joinable()) thread.join();
    }
  }

 private:
  std::vector<std::thread> all_;
};

}  // namespace hptio
