// How codecs use memory: bounds-checked reading and writing, and working buffers for each thread.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/bytes.h"

namespace hptio {

// The stored bytes are damaged. The message says how; Python adds the file and the tensor.
struct DecodeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Checks that the padding after the first `bits` bits is zero. `bytes` are just enough for them.
inline void expect_zero_padding(Bytes bytes, size_t bits) {
  if (bits % 8 != 0 && bytes.back() >> bits % 8 != 0) throw DecodeError("a padding bit is set");
}

// Checks a number that was read. `what` is a plural noun, such as "tables".
inline void expect_range(const char* what, int64_t found, int64_t min, int64_t max) {
  if (found >= min && found <= max) return;
  throw DecodeError("expected " + std::to_string(min) + " to " + std::to_string(max) + " " + what +
                    ", found " + std::to_string(found));
}

// Reads stored bytes from front to back. Decoders read only through it, so that every read is
// bounds-checked in one place.
class ByteReader {
 public:
  explicit ByteReader(Bytes input) : rest_(input) {}

  Bytes take(size_t size) {
    if (size > rest_.size()) throw DecodeError("the data ends early");
    const Bytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  template <class T>
  T read() {
    return load<T>(take(sizeof(T)).data());
  }

  // Takes a size of 4 bytes, and then that many bytes.
  Bytes take_sized() { return take(read<uint32_t>()); }

  void expect_end() const {
    if (!rest_.empty()) throw DecodeError("bytes are left over after the data");
  }

 private:
  Bytes rest_;
};

// Fills a buffer from front to back.
class ByteWriter {
 public:
  explicit ByteWriter(MutableBytes buffer) : buffer_(buffer) {}

  size_t size() const { return size_; }

  // Returns where up to `size` bytes may be written. `end_at` then says how many of them to keep.
  uint8_t* reserve(size_t size) {
    if (size > buffer_.size() - size_)
      throw std::invalid_argument("the output buffer is too small");
    return buffer_.data() + size_;
  }
  void end_at(const uint8_t* end) { size_ = end - buffer_.data(); }

  template <class T>
  void write(T value) {
    store(reserve(sizeof value), value);
    size_ += sizeof value;
  }

  // Whatever is written between these two calls gets its size in front, for `take_sized`.
  size_t begin_sized() {
    write(uint32_t{0});
    return size_;
  }
  void end_sized(size_t begin) {
    store(&buffer_[begin - sizeof(uint32_t)], static_cast<uint32_t>(size_ - begin));
  }

  void write_bytes(Bytes bytes) { end_at(std::ranges::copy(bytes, reserve(bytes.size())).out); }

  void write_sized(Bytes bytes) {
    write(static_cast<uint32_t>(bytes.size()));
    write_bytes(bytes);
  }

 private:
  MutableBytes buffer_;
  size_t size_ = 0;
};

// Returns this thread's instance of a struct of buffers. It is kept, since fresh pages cost as much
// as the work in them, and uninitialised, so that a thread pays only for the pages that it uses.
template <class Buffers>
Buffers& thread_buffers() {
  thread_local const std::unique_ptr<Buffers> mine(new Buffers);
  return *mine;
}

}  // namespace hptio
