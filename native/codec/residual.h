// Values as differences from those of a base, in wrapping integer arithmetic.
#pragma once

#include "kernels/bytes.h"

namespace hptio {

// The bytes of a residual below its top two are offset by 128, so that a small change of either
// sign leaves the higher ones alone.
void subtract_base(Bytes values, Bytes base, size_t width, uint8_t* residuals);

// Turns the base in `values` into the values.
void add_residuals(const uint8_t* residuals, size_t width, MutableBytes values);

// The top 16 bits of each value: in `buffer`, unless they are the values themselves.
const uint8_t* tops_of(Bytes values, size_t width, uint8_t* buffer);

}  // namespace hptio
