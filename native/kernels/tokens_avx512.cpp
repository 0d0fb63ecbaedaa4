// The token kernels that gain from AVX-512. The others are those of AVX2.
#if defined(__x86_64__)
#include "kernels/tokens.h"
#include "kernels/vectors.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

constexpr size_t kWords = kVectorBytes / 2;

// The operations on 16-bit lanes for tokens_x86.inc.
Vector load_widened(const uint8_t* bytes) {
  return _mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)));
}
Vector add16(Vector a, Vector b) { return _mm512_add_epi16(a, b); }
Vector sub16(Vector a, Vector b) { return _mm512_sub_epi16(a, b); }
Vector min16(Vector a, Vector b) { return _mm512_min_epi16(a, b); }
Vector max16(Vector a, Vector b) { return _mm512_max_epi16(a, b); }
Vector shift_left16(Vector v, int by) { return _mm512_sllv_epi16(v, splat16(by)); }
Vector shift_right16(Vector v, int by) { return _mm512_srlv_epi16(v, splat16(by)); }
Vector whole_octaves(Vector scale) { return _mm512_srai_epi16(scale, 2); }

#include "kernels/tokens_x86.inc"

Vector load_word_table(const WordTable& table) {
  return load_widened(table.low) | _mm512_slli_epi16(load_widened(table.high), 8);
}

// Moves each 64-bit lane up by so many places, and fills in zeros below.
template <int places>
Vector shift_lanes_up(Vector value) {
  return _mm512_maskz_alignr_epi64(255, value, Vector{}, 8 - places);
}

// Expands 32 tokens at a time. Their extra bits take at most 36 bytes, so one load has them all.
void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  const Vector bits = load_word_table(extra.bands.bits),
               starts = load_word_table(extra.bands.starts);
  const Bytes bytes = extra.bytes;
  size_t i = 0, used = extra.used_bits;
  for (; i + kWords <= n && used / 8 + kVectorBytes <= bytes.size(); i += kWords) {
    __builtin_prefetch(tops + 2 * i + kPrefetchBytes);
    const Vector token = load_widened(tokens + i), band = _mm512_srli_epi16(token, 4);
    const Vector count = _mm512_permutexvar_epi16(band, bits);
    // Running sums of the counts: of each four, and then within those.
    const Vector four = _mm512_sad_epu8(count, Vector{});
    Vector sums = four + shift_lanes_up<1>(four);
    sums += shift_lanes_up<2>(sums);
    sums += shift_lanes_up<4>(sums);
    Vector end = count + sums - four;
    end += _mm512_maskz_slli_epi64(255, end, 16);
    end += _mm512_maskz_slli_epi64(255, end, 32);
    const Vector start = _mm512_add_epi16(_mm512_sub_epi16(end, count), splat16(used % 8));
    const Vector byte = _mm512_srli_epi16(start, 3);
    const Vector places = _mm512_add_epi16(byte | _mm512_slli_epi16(byte, 8), splat16(0x100));
    const Vector window =
        _mm512_maskz_permutexvar_epi8(~0ull, places, load_vector(&bytes[used / 8]));
    const Vector above = _mm512_sub_epi16(_mm512_sub_epi16(splat16(16), count), start & splat16(7));
    const Vector within =
        _mm512_shldv_epi16(token & splat16(15), _mm512_sllv_epi16(window, above), count);
    const Vector least =
        _mm512_add_epi16(load_vector(predicted + 2 * i), _mm512_permutexvar_epi16(band, starts));
    store_vector(tops + 2 * i, _mm512_add_epi16(least, within));
    used += sums[7];
  }
  extra.used_bits = used;
  scalar::kTokenKernels.expand(tokens + i, n - i, extra, predicted + 2 * i, tops + 2 * i);
}

}  // namespace
}  // namespace hptio::avx512
HPTIO_END_TARGET

hptio::TokenKernels hptio::avx512::with_own_kernels(TokenKernels kernels) {
  kernels.predict = predict;
  kernels.classify = classify;
  kernels.expand = expand;
  return kernels;
}
#endif
