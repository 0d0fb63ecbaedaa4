#include "pipeline/encode.h"

#include <algorithm>
#include <array>
#include <bit>

#include "codec/codecs.h"
#include "kernels/crc32c.h"

namespace hptio {

// The entropy codec is slower to decode than planes, so it must be worth it.
constexpr size_t kMinEntropyBytes = 16 << 10, kMinEntropyGain = 512;

// In a smaller chunk, reading a block alone saves little.
constexpr size_t kMinListedBytes = 256 << 10;

// A smaller chunk is encoded nearly as fast as a sample of it.
constexpr size_t kMinSampledBytes = 128 << 10;

// Checksums a chunk of the weights codec block by block, to make its table of blocks at no extra
// cost.
static EncodedChunk with_block_table(Codec codec, Bytes stored) {
  EncodedChunk chunk{codec, stored.size(), 0, 0, {stored[0]}};
  for (uint32_t begin = 0, end = 1; end < stored.size(); begin = end) {
    end += sizeof(uint32_t) + load<uint32_t>(&stored[end]);
    chunk.crc = crc32c(stored.subspan(begin, end - begin), chunk.crc);
    const auto row = std::bit_cast<std::array<uint8_t, 8>>(std::array{end, chunk.crc});
    chunk.blocks.insert(chunk.blocks.end(), row.begin(), row.end());
  }
  return chunk;
}

EncodedChunk encode_chunk(const RawChunk& chunk, MutableBytes out) {
  const Bytes raw = chunk.raw;
  const EncodeOptions& options = chunk.options;
  const Coding coding = chunk.coding;
  const bool has_base = !options.base.empty();
  if (has_base && std::ranges::equal(raw, options.base))
    return {Codec::kUnchanged, 0, 0, crc32c(options.base)};

  // The best result so far, which lies at the front of `out`.
  Codec codec = Codec::kNone;
  size_t size = coding == Coding::kNeverRaw ? SIZE_MAX : raw.size();
  // Encodes behind the best result so far, and moves the new one to the front if it is smaller.
  const auto attempt = [&](Codec other, const EncodeOptions& how) {
    const MutableBytes rest = codec == Codec::kNone ? out : out.subspan(size);
    const auto [found, has_cut_planes] = encode_weights(raw, how, rest);
    if (found >= size) return;
    if (rest.data() != out.data()) std::copy_n(rest.data(), found, out.data());
    codec = has_cut_planes ? Codec::kCutWeights : other;
    size = found;
  };

  if (has_base && coding != Coding::kRaw) attempt(Codec::kDelta, options);
  if (coding == Coding::kSmallest && codec == Codec::kDelta) {
    if (const std::optional<Bytes> sparse = sparse_if_better(raw, options, size)) {
      std::ranges::copy(*sparse, out.begin());
      return {Codec::kSparse, sparse->size(), crc32c(*sparse), crc32c(options.base)};
    }
  }

  // After a good delta, the values alone are not tried. The margin covers the sample's error, and
  // what a model gains over planes.
  const bool delta_is_enough = codec == Codec::kDelta && raw.size() >= kMinSampledBytes &&
                               size < estimate_weights(raw, options) * 7 / 8;
  if (coding >= Coding::kSmallest && !delta_is_enough) {
    EncodeOptions alone = options;
    alone.base = {};
    attempt(Codec::kWeights, alone);
  }
  if (coding == Coding::kSmallest && options.thorough && options.mantissa_bits == 0 &&
      raw.size() >= kMinEntropyBytes) {
    const Bytes coded = encode_entropy(raw);
    if (coded.size() + raw.size() / kMinEntropyGain < size) {
      std::ranges::copy(coded, out.begin());
      codec = Codec::kEntropy;
      size = coded.size();
    }
  }

  const bool is_alone = codec == Codec::kWeights || codec == Codec::kCutWeights;
  if (is_alone && out[0] < kRansTokens && raw.size() >= kMinListedBytes)
    return with_block_table(codec, out.first(size));
  return {codec, size, crc32c(codec == Codec::kNone ? raw : Bytes(out.first(size))),
          codec == Codec::kDelta ? crc32c(options.base) : 0};
}

void cut_into_chunks(const RawChunk& range, size_t chunk_bytes, std::vector<RawChunk>& chunks) {
  const Bytes base = range.options.base;
  if (!chunk_bytes || !range.options.width || (!base.empty() && base.size() != range.raw.size()))
    throw std::invalid_argument(
        "expected a chunk size and a width above 0, and a base as long as the data");
  for (size_t at = 0; at < range.raw.size(); at += chunk_bytes) {
    RawChunk& chunk = chunks.emplace_back(range);
    chunk.raw = range.raw.subspan(at, std::min(chunk_bytes, range.raw.size() - at));
    chunk.options.grid.first += at / range.options.width;
    if (!base.empty()) chunk.options.base = base.subspan(at, chunk.raw.size());
    if (chunk.coding == Coding::kSmallest && chunk.raw.size() < kMinWorthCoding)
      chunk.coding = Coding::kRawOrDelta;
  }
}

}  // namespace hptio
