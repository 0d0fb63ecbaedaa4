// What the pipeline asks of the operating system.
#pragma once

#include "kernels/bytes.h"

namespace hptio {

// Reads at least `needed` bytes, unless the file ends first, and returns how many. Throws
// std::system_error.
size_t read_at_least(int file, uint64_t offset, MutableBytes out, size_t needed);

// Whether the page cache holds most of a range. True where the system does not tell.
bool is_cached(int file, uint64_t offset, size_t size);

// The same file once more, for reads of whole pages that pass by the page cache.
class DirectFile {
 public:
  explicit DirectFile(int file);
  DirectFile(const DirectFile&) = delete;
  ~DirectFile();

  // As read_at_least. Where the file system refuses, the read goes through the cache.
  size_t read(uint64_t offset, MutableBytes out, size_t needed) const;

 private:
  int buffered_, direct_ = -1;
};

}  // namespace hptio
