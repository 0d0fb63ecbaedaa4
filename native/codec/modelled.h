// The modelled forms of the weights codec, for floats of two bytes or more. The top 16 bits of each
// value are predicted, from the scales of its row and column or from a base, and the residuals are
// coded as kernels/tokens.h describes. The lower bytes are coded as planes.
#pragma once

#include "codec/codecs.h"

namespace hptio {

// Writes a whole chunk.
void encode_modelled(Bytes values, const EncodeOptions& options, ByteWriter& out);

// Decodes what follows a chunk's first byte. With `over_base`, `values` holds the base at first.
void decode_modelled(ByteReader& input, Form form, size_t width, bool over_base,
                     MutableBytes values);

// Computes the differences from a base, in wrapping integer arithmetic. Each byte below the top two
// is offset by 128, so that a small change of either sign leaves the higher bytes alone.
void subtract_base(Bytes values, Bytes base, size_t width, uint8_t* residuals);

// Adds such differences to the base that `values` holds.
void add_residuals(const uint8_t* residuals, size_t width, MutableBytes values);

}  // namespace hptio
