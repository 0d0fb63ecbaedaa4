// The forms of the weights codec that have a model, for floats of two bytes or more. The top 16
// bits of each are predicted, from the scales of its row and column or from a base. Lower bytes are
// planes.
#pragma once

#include "codec/plane.h"
#include "codec/weights.h"

namespace hptio {

constexpr int kMostMantissaBits = 12;

// Each span has lanes of its own. Smaller ones would spend too much on the lanes' states.
constexpr size_t kSpanValues = 4 * kBlockValues;

// What is worked on at a time, to leave the first-level cache to the tables.
constexpr size_t kStripValues = 2048;

// With tokens in planes, a table stands for a band, and a symbol is its token less 16 times the
// table. That makes the symbols of all tables alike, so that one code suits them.
constexpr int kPlaneTables = 7, kPlaneStrideBits = 4, kFirstTablesBand = 9;

// Writes the whole chunk.
void encode_modelled(Bytes values, const EncodeOptions& options, Output& out);

// From after the chunk's first byte. With `over_base`, `values` holds the base at first.
void decode_modelled(Reader& input, Form form, size_t width, bool over_base, MutableBytes values);

}  // namespace hptio
