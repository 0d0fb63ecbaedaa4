// The bytes of a file in order, a window at a time.
#pragma once

#include <algorithm>
#include <functional>

#include "kernels/bytes.h"

namespace hptio {

// Ends a survey early. The reader will say what is wrong with the file, if anything is.
struct Abandoned {};

class Input {
 public:
  // Gives some bytes from an offset on, which stay valid until it is called again.
  using Fetch = std::function<Bytes(uint64_t)>;

  Input(Fetch fetch, uint64_t size, uint64_t most_bytes)
      : fetch_(std::move(fetch)), size_(size), most_bytes_(most_bytes) {}

  uint64_t position() const { return end_position_ - (end_ - next_); }
  uint64_t left() const { return size_ - position(); }
  // Without the bytes that were passed over.
  uint64_t bytes_read() const { return position() - passed_over_; }

  uint8_t peek() {
    if (next_ == end_ && !refill()) throw Abandoned{};
    return *next_;
  }
  uint8_t byte() {
    const uint8_t value = peek();
    ++next_;
    return value;
  }
  uint64_t little(unsigned width) {
    uint64_t value = 0;
    for (unsigned i = 0; i < width; ++i) value |= uint64_t{byte()} << 8 * i;
    return value;
  }
  uint64_t big(unsigned width) {
    uint64_t value = 0;
    for (unsigned i = 0; i < width; ++i) value = value << 8 | byte();
    return value;
  }

  void skip(uint64_t size) {
    if (size > left()) throw Abandoned{};
    const uint64_t in_window = std::min<uint64_t>(size, end_ - next_);
    next_ += in_window;
    end_position_ += size - in_window;
  }
  // For bytes that need be no part of the index.
  void pass_over(uint64_t size) {
    skip(size);
    passed_over_ += size;
  }

 private:
  bool refill() {
    if (bytes_read() > most_bytes_) throw Abandoned{};
    const Bytes window = fetch_(end_position_);
    next_ = window.data();
    end_ = next_ + window.size();
    end_position_ += window.size();
    return !window.empty();
  }

  Fetch fetch_;
  uint64_t size_, most_bytes_, end_position_ = 0, passed_over_ = 0;
  const uint8_t *next_ = nullptr, *end_ = nullptr;
};

}  // namespace hptio
