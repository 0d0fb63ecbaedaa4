#include "pipeline/files.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace hptio {

MutableBytes whole_pages(MutableBytes memory) {
  const size_t page = page_bytes(), before = -reinterpret_cast<uintptr_t>(memory.data()) % page;
  memory = memory.subspan(std::min(before, memory.size()));
  return memory.first(memory.size() - memory.size() % page);
}

size_t read_at_least(int file, uint64_t offset, MutableBytes out, size_t needed) {
  size_t done = 0;
  while (done < needed) {
    const size_t count = read_some(file, offset + done, out.subspan(done));
    if (count == 0) break;
    done += count;
  }
  return done;
}

void write_all(int file, uint64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const size_t count = write_some(file, offset, bytes);
    if (count == 0) throw std::system_error(EAGAIN, std::generic_category());
    offset += count;
    bytes = bytes.subspan(count);
  }
}

DirectFile::DirectFile(int file, Access access)
    : buffered_(file),
      direct_(access == Access::kWrite && is_in_memory(file) ? -1 : open_direct(file, access)) {}

DirectFile::~DirectFile() {
  if (is_direct()) close_file(direct_);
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

}  // namespace hptio
