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

// Beyond the bytes that are written, the room that write_directly needs.
constexpr size_t kDirectSlackBytes = 64 << 10;

// Writes the parts end to end. Their whole pages pass by the page cache, and the two edges go
// through it, so that other threads can write the neighbouring ranges meanwhile. Returns false if
// the file system refuses or lies in memory; then all is still to be written. Throws
// std::system_error.
bool write_directly(int file, uint64_t offset, std::span<const Bytes> parts, MutableBytes room);

}  // namespace hptio
