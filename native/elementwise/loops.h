// What loops.inc needs, to be included before an instruction set is switched on.
#pragma once

#include <cstring>
#include <numeric>
#include <tuple>

#include "elementwise/casts.h"
#include "elementwise/operations.h"
#include "elementwise/registry.h"

// True even in place, since element i of the output depends only on element i of each input.
// clang's form of this warns wherever it cannot vectorise, so it is left to check at run time.
#if defined(__clang__)
#define HPTIO_INDEPENDENT_ITERATIONS
#else
#define HPTIO_INDEPENDENT_ITERATIONS HPTIO_PRAGMA(GCC ivdep) HPTIO_PRAGMA(GCC unroll 4)
#endif
