// From scales to tables, and from tokens to residuals. The rest is left to AVX2.
#if defined(__x86_64__)
#include "kernels/tokens.h"
#include "kernels/vectors_avx512.h"

HPTIO_BEGIN_AVX512
namespace hptio::avx512 {
namespace {

constexpr size_t kWords = kStep / 2;

Vector words(int value) { return _mm512_set1_epi16(static_cast<short>(value)); }
Vector widened(const uint8_t* bytes) {
  return _mm512_cvtepu8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)));
}

// Calls `work` for every 32 values. The last call overlaps the one before it.
template <class Work>
void for_scales(const Run& run, Work work) {
  const Vector row = words(run.row_term);
  const uint8_t* const terms = run.column_terms;
  const size_t last = run.n - kWords;
  for (size_t i = 0; i < last; i += kWords) work(i, _mm512_add_epi16(row, widened(terms + i)));
  work(last, _mm512_add_epi16(row, widened(terms + last)));
}

void predict(const Run& run, const TableChoice& choice, uint16_t* tables, uint8_t* predicted) {
  if (run.n < kWords) return avx2::kTokenKernels.predict(run, choice, tables, predicted);
  const Vector last = words(choice.last_table), stride = words(choice.stride_bits);
  const Vector octave = words(choice.mantissa_bits);
  for_scales(run, [=](size_t i, Vector scale) {
    store64(tables + i, _mm512_sllv_epi16(_mm512_min_epi16(scale & words(3), last), stride));
    store64(predicted + 2 * i, _mm512_sllv_epi16(_mm512_srai_epi16(scale, 2), octave));
  });
}

void classify(const Run& run, const TableChoice& choice, const uint8_t* bases, uint16_t* tables) {
  if (run.n < kWords) return avx2::kTokenKernels.classify(run, choice, bases, tables);
  const Vector last = words(choice.last_table), stride = words(choice.stride_bits);
  const Vector octave = words(choice.mantissa_bits);
  for_scales(run, [=](size_t i, Vector scale) {
    const Vector exponent = _mm512_srlv_epi16(load64(bases + 2 * i) & words(0x7FFF), octave);
    const Vector above = _mm512_sub_epi16(exponent, _mm512_srai_epi16(scale, 2));
    const Vector table = _mm512_min_epi16(_mm512_max_epi16(above, Vector{}), last);
    store64(tables + i, _mm512_sllv_epi16(table, stride));
  });
}

Vector in_words(const WordTable& table) {
  return widened(table.low) | _mm512_slli_epi16(widened(table.high), 8);
}

// Each 64 bits moved up by so many places, with zeros below.
template <int places>
Vector raised(Vector value) {
  return _mm512_maskz_alignr_epi64(255, value, Vector{}, 8 - places);
}

// The extra bits of 32 tokens take at most 36 bytes, so one load has them all.
void expand(const uint8_t* tokens, size_t n, ExtraBits& extra, const uint8_t* predicted,
            uint8_t* tops) {
  const Vector bits = in_words(extra.bands.bits), starts = in_words(extra.bands.starts);
  const Bytes bytes = extra.bytes;
  size_t i = 0, used = extra.used_bits;
  for (; i + kWords <= n && used / 8 + kStep <= bytes.size(); i += kWords) {
    __builtin_prefetch(tops + 2 * i + kTopsAhead);
    const Vector token = widened(tokens + i), band = _mm512_srli_epi16(token, 4);
    const Vector count = _mm512_permutexvar_epi16(band, bits);
    // Running sums of the counts: of each four, and then within those.
    const Vector four = _mm512_sad_epu8(count, Vector{});
    Vector sums = four + raised<1>(four);
    sums += raised<2>(sums);
    sums += raised<4>(sums);
    Vector end = count + sums - four;
    end += _mm512_maskz_slli_epi64(255, end, 16);
    end += _mm512_maskz_slli_epi64(255, end, 32);
    const Vector start = _mm512_add_epi16(_mm512_sub_epi16(end, count), words(used % 8));
    const Vector byte = _mm512_srli_epi16(start, 3);
    const Vector places = _mm512_add_epi16(byte | _mm512_slli_epi16(byte, 8), words(0x100));
    const Vector window = _mm512_maskz_permutexvar_epi8(~0ull, places, load64(&bytes[used / 8]));
    const Vector above = _mm512_sub_epi16(_mm512_sub_epi16(words(16), count), start & words(7));
    const Vector within =
        _mm512_shldv_epi16(token & words(15), _mm512_sllv_epi16(window, above), count);
    const Vector least =
        _mm512_add_epi16(load64(predicted + 2 * i), _mm512_permutexvar_epi16(band, starts));
    store64(tops + 2 * i, _mm512_add_epi16(least, within));
    used += sums[7];
  }
  extra.used_bits = used;
  scalar::kTokenKernels.expand(tokens + i, n - i, extra, predicted + 2 * i, tops + 2 * i);
}

}  // namespace
}  // namespace hptio::avx512
HPTIO_END_AVX512

hptio::TokenKernels hptio::avx512::token_kernels_over(TokenKernels narrower) {
  narrower.predict = predict;
  narrower.classify = classify;
  narrower.expand = expand;
  return narrower;
}
#endif
