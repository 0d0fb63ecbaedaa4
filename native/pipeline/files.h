// Whole ranges of files, through the page cache or past it.
#pragma once

#include "platform/platform.h"

namespace hptio {

// Reads at least `needed` bytes, unless the file ends first, and returns how many. Throws
// std::system_error.
size_t read_at_least(int file, uint64_t offset, MutableBytes out, size_t needed);
void write_all(int file, uint64_t offset, Bytes bytes);

// The part of some memory that can be read into and written from directly.
MutableBytes whole_pages(MutableBytes memory);

// A descriptor of one's own, which stays the same file whatever becomes of the original.
class Duplicate {
 public:
  // Throws std::system_error.
  explicit Duplicate(int original) : file(duplicate_file(original)) {}
  Duplicate(const Duplicate&) = delete;
  ~Duplicate() { close_file(file); }

  const int file;
};

// The same file once more, for whole pages that pass by the page cache. Where the file system
// refuses, all goes through the cache. Failures are thrown as std::system_error.
class DirectFile {
 public:
  DirectFile(int file, Access access);
  DirectFile(const DirectFile&) = delete;
  ~DirectFile();

  int file() const { return buffered_; }
  bool is_direct() const { return direct_ >= 0; }

  // As read_at_least.
  size_t read(uint64_t offset, MutableBytes out, size_t needed) const;
  // Each byte has the place within a page that it gets in the file. The two edges go through the
  // cache.
  void write(uint64_t offset, Bytes bytes) const;

  // Makes the file as long as `end`, if it can. If not, the writes will say what is wrong.
  void try_to_allocate(uint64_t begin, uint64_t end) const { preallocate(buffered_, begin, end); }
  void truncate(uint64_t size) const { truncate_file(buffered_, size); }
  // Only a head start for the sync that the file's owner makes.
  void sync() const {
    if (is_direct()) sync_direct(direct_);
  }

 private:
  int buffered_, direct_;
};

}  // namespace hptio
