#pragma once

#include <stdexcept>

#include "codec/output.h"

namespace hptio {

struct DecodeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `bytes` are just enough for `bits` bits, and must be filled up with zeros.
inline void expect_zero_fill(Bytes bytes, size_t bits) {
  if (bits % 8 != 0 && bytes.back() >> bits % 8 != 0) throw DecodeError("a spare bit is set");
}

// The decoder's only access to its input, so that every read is bounds-checked in one place.
class Reader {
 public:
  explicit Reader(Bytes input) : rest_(input) {}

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

  // Bytes that follow their number.
  Bytes take_sized() { return take(read<uint32_t>()); }

  void expect_end() const {
    if (!rest_.empty()) throw DecodeError("bytes are left over");
  }

 private:
  Bytes rest_;
};

}  // namespace hptio
