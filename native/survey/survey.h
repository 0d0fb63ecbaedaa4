// Measures an index without building it, so that a limit near its end is met at once.
#pragma once

#include <string>

#include "survey/input.h"

namespace hptio {

// What must be known of the limits in order to count.
struct Bounds {
  // Those of a pickle, or the fields of protobuf messages.
  uint64_t opcodes;
  uint64_t free_name_length, free_views;
  // The least magnitude that is too long for a key, big-endian.
  std::string long_integer;
};

// None is more than the reader would find.
struct Survey {
  uint64_t opcodes = 0, depth = 0, tensors = 0, rank = 0, colliding_keys = 0;
  uint64_t repeated_names = 0, values = 0;
  // How far it came, and how many of those bytes were index.
  uint64_t end = 0, index_bytes = 0;
  // Of the largest tensor, and of all views beyond what is free.
  double elements = 0, view_bytes = 0;
  bool has_long_key = false;
};

// Each fills in what it has found so far, and may then throw `Abandoned`.
using Surveyor = void(Input& input, const Bounds& bounds, Survey& found);

Surveyor survey_hpt, survey_flax, survey_safetensors, survey_ftz, survey_gguf, survey_onnx;
// One pickle; the five at the start of a legacy torch file; any number, up to the end.
Surveyor survey_pickle, survey_legacy_torch, survey_pickles;

}  // namespace hptio
