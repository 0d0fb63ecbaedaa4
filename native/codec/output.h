#pragma once

#include <algorithm>
#include <stdexcept>

#include "kernels/bytes.h"

namespace hptio {

// Where an encoder writes, front to back.
class Output {
 public:
  explicit Output(MutableBytes buffer) : buffer_(buffer) {}

  size_t size() const { return size_; }

  // A place for up to `size` bytes, of which `end_at` then keeps some.
  uint8_t* room(size_t size) {
    if (size > buffer_.size() - size_) throw std::invalid_argument("the output is too small");
    return buffer_.data() + size_;
  }
  void end_at(const uint8_t* end) { size_ = end - buffer_.data(); }

  template <class T>
  void write(T value) {
    store(room(sizeof value), value);
    size_ += sizeof value;
  }

  // What is written between these two follows its size, as Reader::take_sized expects.
  size_t begin_sized() {
    write(uint32_t{0});
    return size_;
  }
  void end_sized(size_t begin) {
    store(&buffer_[begin - sizeof(uint32_t)], static_cast<uint32_t>(size_ - begin));
  }

  void write_sized(Bytes bytes) {
    write(static_cast<uint32_t>(bytes.size()));
    end_at(std::ranges::copy(bytes, room(bytes.size())).out);
  }

 private:
  MutableBytes buffer_;
  size_t size_ = 0;
};

}  // namespace hptio
