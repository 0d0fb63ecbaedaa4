// The smaller and slower form of the weights codec, for floats of two bytes or more. The top 16
// bits of each are predicted, from the scales of its row and column or from a base, and the
// residual is coded with rANS. Lower bytes are planes.
#pragma once

#include "codec/weights.h"

namespace hptio {

constexpr int kMostMantissaBits = 12;

// `residuals` are those of `values` against the base, if there is one.
void encode_modelled(Bytes values, Bytes residuals, const EncodeOptions& options, Output& out);

// With `over_base`, `values` holds the base at first.
void decode_modelled(Reader& input, size_t width, bool over_base, MutableBytes values);

}  // namespace hptio
