// Measures a file's index without building it, so that an index that breaks a limit near its end is
// refused at once. Python alone would take up to a minute and 3 GiB to get there.
//
// A survey never finds more than the reader would, and stops at what it does not understand.
#pragma once

#include <algorithm>
#include <functional>
#include <string>

#include "kernels/bytes.h"

namespace hptio {

// Thrown to end a survey early. The reader will say what is wrong with the file, if anything is.
struct StopSurvey {};

// Reads a file from front to back, a window at a time.
class SurveyInput {
 public:
  // Gives some bytes from an offset on, which stay valid until it is called again.
  using Fetch = std::function<Bytes(uint64_t)>;

  SurveyInput(Fetch fetch, uint64_t size, uint64_t max_index_bytes)
      : fetch_(std::move(fetch)), size_(size), max_index_bytes_(max_index_bytes) {}

  uint64_t position() const { return end_position_ - (end_ - next_); }
  uint64_t left() const { return size_ - position(); }
  // Returns the position, less the bytes that `skip_data` has skipped.
  uint64_t bytes_read() const { return position() - data_bytes_; }

  uint8_t peek() {
    if (next_ == end_ && !refill()) throw StopSurvey{};
    return *next_;
  }
  uint8_t byte() {
    const uint8_t value = peek();
    ++next_;
    return value;
  }
  uint64_t little_endian(unsigned width) {
    uint64_t value = 0;
    for (unsigned i = 0; i < width; ++i) value |= uint64_t{byte()} << 8 * i;
    return value;
  }
  uint64_t big_endian(unsigned width) {
    uint64_t value = 0;
    for (unsigned i = 0; i < width; ++i) value = value << 8 | byte();
    return value;
  }

  void skip(uint64_t size) {
    if (size > left()) throw StopSurvey{};
    const uint64_t in_window = std::min<uint64_t>(size, end_ - next_);
    next_ += in_window;
    end_position_ += size - in_window;
  }
  // Skips bytes that may be tensor data, and so do not count as index.
  void skip_data(uint64_t size) {
    skip(size);
    data_bytes_ += size;
  }

 private:
  bool refill() {
    if (bytes_read() > max_index_bytes_) throw StopSurvey{};
    const Bytes window = fetch_(end_position_);
    next_ = window.data();
    end_ = next_ + window.size();
    end_position_ += window.size();
    return !window.empty();
  }

  Fetch fetch_;
  uint64_t size_, max_index_bytes_, end_position_ = 0, data_bytes_ = 0;
  const uint8_t *next_ = nullptr, *end_ = nullptr;
};

// Those of the limits that a survey must know in order to count. See hptio/runtime/limits.py.
struct SurveyLimits {
  uint64_t opcodes;  // Of a pickle, or the fields of protobuf messages.
  uint64_t free_name_length, free_views;
  std::string long_integer;  // The least magnitude that is too long for a key, big-endian.
};

// What a survey has counted. Python compares each count with its limit.
struct Survey {
  uint64_t opcodes = 0, depth = 0, tensors = 0, rank = 0, colliding_keys = 0;
  uint64_t repeated_names = 0, values = 0;
  // How far it came, and how many of those bytes were index.
  uint64_t end = 0, index_bytes = 0;
  // The elements of the largest tensor, and the bytes of all views beyond the free allowance.
  double elements = 0, view_bytes = 0;
  bool has_long_key = false;
};

// Surveys one format. It fills in `found` as it goes, and may throw `StopSurvey`.
using Surveyor = void(SurveyInput& input, const SurveyLimits& limits, Survey& found);

Surveyor survey_hpt, survey_flax, survey_safetensors, survey_ftz, survey_gguf, survey_onnx;
// These take one pickle, the five at the start of a legacy torch file, and any number of pickles.
Surveyor survey_pickle, survey_legacy_torch, survey_pickles;

}  // namespace hptio
