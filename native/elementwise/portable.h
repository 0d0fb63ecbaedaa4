#pragma once

#include "elementwise/loops.h"

namespace hptio::scalar {

constexpr Isa kIsa = Isa::kScalar;
constexpr size_t kWidth = 1, kAlignment = 1;
#include "elementwise/loops.inc"

}  // namespace hptio::scalar
