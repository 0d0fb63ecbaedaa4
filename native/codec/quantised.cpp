// The `quantised` codec. It quantises the source weights again to predict each number of a GGUF
// block, and stores only the misses: the differences between the true numbers and the predicted.
#include <cmath>
#include <optional>

#include "codec/buffers.h"
#include "codec/codecs.h"
#include "codec/plane.h"
#include "codec/rans.h"

namespace hptio {
namespace {

// The bits of a chunk's first byte.
enum Flags : uint8_t {
  kViaFloat16 = 1,   // The weights are rounded to float16 first.
  kUnrounded = 2,    // Codes are predicted from the exact scales, and not from the stored ones.
  kTokenMisses = 4,  // The misses of the codes are rANS tokens, and not planes.
  kAllFlags = 7
};

constexpr size_t kStripValues = BlockNumbers::kValues, kMaxGroups = kStripValues / 16, kTables = 16;
// The miss of a float16 is this much more than the difference, and is then rotated by four bits. So
// one byte says roughly how large it is, and the other has the noise.
constexpr uint16_t kNoMiss = 0x0808;

float inverse_of(float step) { return step != 0 ? 1 / step : 0; }
float value_of(uint16_t half) { return flush_extremes(Float16{half}.widened()); }

// Returns the first value of the greatest magnitude.
float peak_of(const float* values, size_t n) {
  float peak = values[0];
  for (size_t i = 1; i < n; ++i) peak = std::abs(values[i]) > std::abs(peak) ? values[i] : peak;
  return peak;
}

// Predicts the numbers of one strip of blocks after another: the float16s, then the factors, then
// the codes. Each stage is given the true numbers of the stages before it, so a quantiser's search
// for scales need not be repeated.
class Predictor {
 public:
  Predictor(const QuantisedChunk& chunk, uint8_t flags)
      : chunk_(chunk), type_(chunk.type), flags_(flags) {}

  // Starts on the `count` blocks from `first` on, and predicts their scales and minimums.
  void predict_float16s(size_t first, size_t count, BlockNumbers& out) {
    count_ = count;
    measure(first);
    const size_t groups = type_.groups();
    const auto divisor =
        static_cast<float>(type_.has_minimum() ? type_.factors.max : type_.factors.min);
    for (size_t k = 0; k < type_.float16_count(); ++k) {
      const float* ideal = scales_[k];
      float scales[kStripValues / 256];
      if (groups > 1) {
        for (size_t b = 0; b < count; ++b)
          scales[b] = peak_of(ideal + b * groups, groups) / divisor;
        ideal = scales;
      }
      for (size_t b = 0; b < count; ++b) out.float16s[k][b] = Float16::from(ideal[b]).bits;
    }
  }

  // Predicts the factors of a K-quant's groups, from the blocks' true float16s.
  void predict_factors(const BlockNumbers& known, uint8_t* out) const {
    const auto [min, max, zero] = type_.factors;
    const float bias = 0.5f - static_cast<float>(min), limit = static_cast<float>(max - min);
    const size_t groups = type_.groups();
    for (size_t b = 0; groups > 1 && b < count_; ++b) {
      for (size_t k = 0; k < type_.float16_count(); ++k, out += groups) {
        const float inverse = inverse_of(value_of(known.float16s[k][b]));
        for (size_t g = 0; g < groups; ++g) {
          const float place = std::clamp(scales_[k][b * groups + g] * inverse + bias, 0.0f, limit);
          out[g] = static_cast<uint8_t>(static_cast<int>(place) + min + zero);
        }
      }
    }
  }

  // Predicts the codes. Unless `tables` is null, it gets the frequency table for each one's miss.
  void predict_codes(const BlockNumbers& known, uint8_t* out, uint16_t* tables, int table_shift) {
    if (!(flags_ & kUnrounded)) read_scales(known);
    const size_t groups = count_ * type_.groups();
    for (size_t g = 0; g < groups; ++g) scales_[0][g] = inverse_of(scales_[0][g]);
    const Levels codes = type_.codes;
    // With the float below a half, rounding down gives what C's `roundf` does.
    const Rounding rounding{is_mirrored() ? 0x1.fffffep-2f : static_cast<float>(codes.zero) + 0.5f,
                            static_cast<float>(codes.max + codes.zero) + 0.5f, is_mirrored(),
                            table_shift};
    rounding_kernels().round_to_codes(values_, count_ * type_.values, type_.group, scales_[1],
                                      scales_[0], rounding, out, tables);
  }

 private:
  bool is_mirrored() const { return type_.codes.min == -type_.codes.max; }

  // Finds the step and the origin that would just span each group.
  void measure(size_t first) {
    const size_t n = count_ * type_.values, padded = ceil_div(n, 256) * 256,
                 groups = n / type_.group;
    rounding_kernels().widen(&chunk_.values[first * type_.values * width_of(chunk_.values_type)],
                             chunk_.values_type, flags_ & kViaFloat16, n, values_);
    std::fill(values_ + n, values_ + padded, 0.0f);
    float lows[kMaxGroups], highs[kMaxGroups], *steps = scales_[0], *origins = scales_[1];
    rounding_kernels().extremes(values_, padded, type_.group, lows, highs);
    const auto min = static_cast<float>(type_.codes.min), max = static_cast<float>(type_.codes.max);
    std::fill_n(origins, groups, 0.0f);
    if (is_mirrored()) {
      for (size_t g = 0; g < groups; ++g) steps[g] = std::max(highs[g], 0 - lows[g]) / max;
    } else if (!type_.has_minimum()) {
      for (size_t g = 0; g < groups; ++g)
        steps[g] = (highs[g] > -lows[g] ? highs[g] : lows[g]) / min;
      for (size_t g = 0; g < groups; ++g) {
        if (highs[g] == -lows[g]) steps[g] = peak_of(values_ + g * type_.group, type_.group) / min;
      }
    } else {
      // A K-quant's origin is never positive, and is stored negated.
      const bool negates = type_.groups() > 1;
      for (size_t g = 0; g < groups; ++g) {
        const float low = negates ? std::min(lows[g], 0.0f) : lows[g];
        steps[g] = (highs[g] - low) / max;
        origins[g] = negates ? 0 - low : low;
      }
    }
  }

  // Replaces the steps and origins with those that the blocks hold.
  void read_scales(const BlockNumbers& known) {
    const size_t groups = type_.groups(), per_block = type_.float16_count(), count = count_;
    const Levels levels = type_.factors;
    for (size_t k = 0; k < per_block; ++k) {
      if (groups == 1) {
        for (size_t b = 0; b < count; ++b) scales_[k][b] = value_of(known.float16s[k][b]);
        continue;
      }
      for (size_t b = 0; b < count; ++b) {
        const float scale = value_of(known.float16s[k][b]) * (k ? -1.0f : 1.0f);
        const uint8_t* factors = known.factors + (b * per_block + k) * groups;
        for (size_t g = 0; g < groups; ++g)
          scales_[k][b * groups + g] = scale * static_cast<float>(levels.integer(factors[g]));
      }
    }
  }

  const QuantisedChunk& chunk_;
  const BlockType& type_;
  uint8_t flags_;
  size_t count_ = 0;
  alignas(64) float values_[kStripValues];
  alignas(64) float scales_[2][kMaxGroups];  // The groups' steps, and their origins.
};

// The misses of all the scales in a chunk, as lists of bytes: two for each float16, then the
// factors.
struct ScaleMisses {
  ScaleMisses(const BlockType& type, size_t blocks) {
    for (size_t k = 0; k < 2 * type.float16_count(); ++k) lists[k].resize(blocks);
    lists[4].resize(blocks * type.factor_count());
  }

  std::vector<uint8_t> lists[5];
};

// Writes a list of bytes as planes (form 0), or with the entropy codec (form 1) if that is smaller.
void write_list(Bytes list, ByteWriter& out) {
  if (list.empty()) return;
  uint8_t* const start = out.reserve(1);
  out.write(uint8_t{0});
  const size_t begin = out.size();
  write_planes(list, out);
  const size_t as_planes = out.size() - begin;
  if (as_planes < 256 + list.size() / 16) return;
  const Bytes coded = encode_entropy(list);
  if (coded.size() + sizeof(uint32_t) >= as_planes) return;
  out.end_at(start);
  out.write(uint8_t{1});
  out.write_sized(coded);
}

void read_list(ByteReader& input, MutableBytes list) {
  if (list.empty()) return;
  const uint8_t form = input.read<uint8_t>();
  if (form > 1) throw DecodeError("a list of scales has the unknown form " + std::to_string(form));
  if (form == 1) return decode_entropy(input.take_sized(), list);
  for (size_t at = 0; at < list.size(); at += kBlockValues) {
    const size_t n = std::min(kBlockValues, list.size() - at);
    std::copy_n(decode_plane(input, n, 0), n, &list[at]);
  }
}

// Finds the misses of the strip of `count` blocks from `first` on. A code's symbol is its table
// times kTokens plus its miss. Returns how many codes were missed.
size_t find_misses(const uint8_t* blocks, const QuantisedChunk& chunk, uint8_t flags, size_t first,
                   size_t count, ScaleMisses& scales, uint16_t* symbols) {
  const BlockType& type = chunk.type;
  Predictor predictor(chunk, flags);
  BlockNumbers actual, predicted;
  type.unpack(blocks + first * type.bytes, count, actual);
  predictor.predict_float16s(first, count, predicted);
  predictor.predict_factors(actual, predicted.factors);
  predictor.predict_codes(actual, predicted.codes, symbols, std::countr_zero(kTokens));
  for (size_t k = 0; k < type.float16_count(); ++k) {
    uint8_t *coarse = &scales.lists[2 * k][first], *fine = &scales.lists[2 * k + 1][first];
    for (size_t b = 0; b < count; ++b) {
      const auto miss =
          static_cast<uint16_t>(actual.float16s[k][b] - predicted.float16s[k][b] + kNoMiss);
      coarse[b] = static_cast<uint8_t>(miss >> 4);
      fine[b] = static_cast<uint8_t>(miss << 4 | miss >> 12);
    }
  }
  uint8_t* factors = scales.lists[4].data() + first * type.factor_count();
  const int factor_mask = type.factors.mask(), code_mask = type.codes.mask();
  for (size_t i = 0, n = count * type.factor_count(); i < n; ++i)
    factors[i] = static_cast<uint8_t>((actual.factors[i] - predicted.factors[i]) & factor_mask);
  uint16_t missed = 0;
  for (size_t i = 0, n = count * type.values; i < n; ++i) {
    const auto miss = static_cast<uint8_t>((actual.codes[i] - predicted.codes[i]) & code_mask);
    symbols[i] |= miss;
    missed += miss != 0;
  }
  return missed;
}

// Tries each way of predicting on a few strips. A tie goes to the way that is faster to decode.
uint8_t choose_flags(const uint8_t* blocks, size_t count, const QuantisedChunk& chunk,
                     ScaleMisses& scales, uint16_t* symbols) {
  const size_t step = kStripValues / chunk.type.values, stride = std::max(step, count / 4);
  uint8_t best = 0;
  size_t fewest = SIZE_MAX;
  for (const int tried : {+kUnrounded, 0, kUnrounded | kViaFloat16, +kViaFloat16}) {
    const auto flags = static_cast<uint8_t>(tried);
    if (flags & kUnrounded && chunk.type.groups() > 1) continue;
    if (flags & kViaFloat16 && chunk.values_type == FloatType::kFloat16) continue;
    size_t missed = 0;
    for (size_t first = 0; first < count && missed < fewest; first += stride)
      missed +=
          find_misses(blocks, chunk, flags, first, std::min(step, count - first), scales, symbols);
    if (missed < fewest) {
      best = flags;
      fewest = missed;
    }
  }
  return best;
}

void write_as_tokens(std::span<const uint16_t> symbols, ByteWriter& out) {
  const RansCode code = RansCode::fit(symbols, kTables);
  code.write(out);
  code.encode(symbols, out);
}

void write_as_planes(std::span<const uint16_t> symbols, ByteWriter& out) {
  std::vector<uint8_t> misses(kBlockValues);
  PlaneEncoder encoder({1, false}, 1, Effort::kFast);
  for (size_t at = 0; at < symbols.size(); at += kBlockValues) {
    const size_t n = std::min(kBlockValues, symbols.size() - at);
    std::transform(&symbols[at], &symbols[at] + n, misses.data(),
                   [](uint16_t symbol) { return static_cast<uint8_t>(symbol); });
    encoder.encode({misses.data(), n}, out);
  }
}

// Q2_K has the most values to a byte.
struct Symbols {
  uint16_t all[kMaxChunkBytes / 84 * 256];
};

// Counts the whole blocks of a chunk, and checks that it has a source value for each of theirs.
size_t whole_blocks(const QuantisedChunk& chunk, size_t raw_bytes) {
  if (raw_bytes <= kMaxChunkBytes && chunk.lead <= raw_bytes) {
    const size_t count = (raw_bytes - chunk.lead) / chunk.type.bytes;
    if (chunk.values.size() == count * chunk.type.values * width_of(chunk.values_type))
      return count;
  }
  throw std::invalid_argument("the source weights do not fit the chunk's blocks");
}

}  // namespace

size_t quantised_bound(size_t raw_bytes) {
  return 2 * raw_bytes + plane_attempt_bytes(kBlockValues) + 8192;
}

size_t encode_quantised(Bytes raw, const QuantisedChunk& chunk, MutableBytes buffer) {
  const BlockType& type = chunk.type;
  const size_t count = whole_blocks(chunk, raw.size()), step = kStripValues / type.values;
  const uint8_t* blocks = raw.data() + chunk.lead;
  ScaleMisses scales(type, count);
  const std::span<uint16_t> symbols(thread_buffers<Symbols>().all, count * type.values);
  const uint8_t flags = choose_flags(blocks, count, chunk, scales, symbols.data());
  size_t missed = 0;
  for (size_t first = 0; first < count; first += step) {
    missed += find_misses(blocks, chunk, flags, first, std::min(step, count - first), scales,
                          &symbols[first * type.values]);
  }
  // Planes take up to four bytes a miss, but need no tables and are much faster.
  const bool as_tokens = missed > 200 + symbols.size() / 4096;

  ByteWriter out(buffer);
  out.write(static_cast<uint8_t>(flags | (as_tokens ? kTokenMisses : 0)));
  out.write_bytes(raw.first(chunk.lead));
  out.write_bytes(raw.subspan(chunk.lead + count * type.bytes));
  for (const std::vector<uint8_t>& list : scales.lists) write_list(list, out);
  (as_tokens ? write_as_tokens : write_as_planes)(symbols, out);
  return out.size();
}

void decode_quantised(Bytes stored, const QuantisedChunk& chunk, MutableBytes raw) {
  const BlockType& type = chunk.type;
  const size_t count = whole_blocks(chunk, raw.size()), step = kStripValues / type.values;
  ByteReader input(stored);
  const uint8_t flags = input.read<uint8_t>();
  if (flags > kAllFlags || (flags & kUnrounded && type.groups() > 1))
    throw DecodeError("its flags, " + std::to_string(flags) + ", are not valid for its block type");
  for (const auto part : {raw.first(chunk.lead), raw.subspan(chunk.lead + count * type.bytes)})
    std::ranges::copy(input.take(part.size()), part.begin());
  ScaleMisses scales(type, count);
  for (std::vector<uint8_t>& list : scales.lists) read_list(input, list);
  std::optional<RansDecoder> tokens;
  if (flags & kTokenMisses) tokens.emplace(RansCode::read(input, kTables, kTables), input);

  Predictor predictor(chunk, flags);
  BlockNumbers numbers;
  uint16_t tables[kStripValues];
  uint8_t decoded[kStripValues];
  const uint8_t *plane = nullptr, *factors = scales.lists[4].data();
  for (size_t first = 0; first < count; first += step) {
    const size_t blocks = std::min(step, count - first), at = first * type.values,
                 n = blocks * type.values;
    predictor.predict_float16s(first, blocks, numbers);
    for (size_t k = 0; k < type.float16_count(); ++k) {
      const uint8_t *coarse = &scales.lists[2 * k][first], *fine = &scales.lists[2 * k + 1][first];
      for (size_t b = 0; b < blocks; ++b)
        numbers.float16s[k][b] += (fine[b] << 12 | coarse[b] << 4 | fine[b] >> 4) - kNoMiss;
    }
    predictor.predict_factors(numbers, numbers.factors);
    for (uint8_t& factor : std::span(numbers.factors, blocks * type.factor_count()))
      factor += *factors++;
    const uint8_t* misses = decoded;
    if (tokens) {
      predictor.predict_codes(numbers, numbers.codes, tables, tokens->precision());
      tokens->read(tables, n, decoded);
    } else {
      predictor.predict_codes(numbers, numbers.codes, nullptr, 0);
      if (at % kBlockValues == 0)
        plane = decode_plane(input, std::min(kBlockValues, count * type.values - at), 0);
      misses = plane + at % kBlockValues;
    }
    for (size_t i = 0; i < n; ++i) numbers.codes[i] += misses[i];
    type.pack(numbers, blocks, &raw[chunk.lead + first * type.bytes]);
  }
  if (tokens) tokens->expect_end();
  input.expect_end();
}

}  // namespace hptio
