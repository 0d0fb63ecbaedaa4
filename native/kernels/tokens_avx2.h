// What the two files of AVX2 kernels for tokens share.
#pragma once

#include "kernels/tokens.h"
#include "kernels/vectors_avx2.h"

HPTIO_BEGIN_AVX2
namespace hptio::avx2 {

// The members of TokenKernels that serve bands.
void tokenise(const BandChoice& choice, const uint8_t* tops, const uint8_t* predicted, size_t n,
              uint16_t* symbols, BitWriter& extra);
void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops);

}  // namespace hptio::avx2
HPTIO_END_AVX2
