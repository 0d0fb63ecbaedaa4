// What must hold for the codec on any input, with every variant of the kernels.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "codec/codecs.h"
#include "codec/modelled.h"
#include "codec/plane.h"
#include "kernels/isa.h"
#include "kernels/tokens.h"

namespace hptio {

using Buffer = std::vector<uint8_t>;

// Both forms with a model have this bit.
constexpr uint8_t kModelledForm = kRansTokens & kPlaneTokens;

inline void expect(bool holds, std::string_view what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %.*s\n", static_cast<int>(what.size()), what.data());
  std::abort();
}

// Runs `work` with every variant of the kernels, checks that all agree, and returns the result.
auto same_on_every_isa(std::string_view what, auto work) {
  select_isa(name_of(Isa::kScalar));
  const auto expected = work();
  for (const Isa isa : supported_isas()) {
    if (isa == Isa::kScalar) continue;
    select_isa(name_of(isa));
    for (const bool gathers : {false, true}) {
      use_gathers(gathers);
      expect(work() == expected, what);
      if (!may_use(Isa::kAvx2)) break;
    }
  }
  return expected;
}

struct Decoded {
  Buffer values;
  std::string error;

  bool operator==(const Decoded&) const = default;
};

// Decodes into a copy of `initial` with every variant, and returns the values or the error.
Decoded decoded_by(Bytes stored, const Buffer& initial, auto decode) {
  // Buffers have their exact sizes, for a sanitiser to watch.
  const Buffer input(stored.begin(), stored.end());
  return same_on_every_isa("every variant decodes alike", [&] {
    Decoded found{initial, ""};
    try {
      decode(input, found.values);
    } catch (const DecodeError& error) {
      found.error = error.what();
    }
    return found;
  });
}

// Returns the buffer that decoding starts from: the base, or zeros.
inline Buffer before_load(Bytes base, size_t size) {
  return base.empty() ? Buffer(size) : Buffer(base.begin(), base.end());
}

inline Decoded decoded(Bytes stored, Bytes base, size_t size) {
  return decoded_by(stored, before_load(base, size), [&](Bytes input, Buffer& values) {
    try {
      decode_weights(input, !base.empty(), values);
    } catch (const DecodeError&) {
      // Damaged tokens are noticed only once they are decoded, and must agree too.
      if (input.empty() || !(input[0] & kModelledForm)) values.clear();
      throw;
    }
  });
}

inline Buffer encoded(Bytes values, const EncodeOptions& options) {
  Buffer stored(weights_bound(values.size()));
  stored.resize(encode_weights(values, options, stored).size);
  return stored;
}

// Encodes with a model, even where the encoder would choose planes.
inline Buffer encoded_with_model(Bytes values, const EncodeOptions& options) {
  Buffer stored(2 * values.size() + (128 << 10));
  ByteWriter out(stored);
  encode_modelled(values, options, out);
  stored.resize(out.size());
  return stored;
}

inline Decoded decoded_sparse(Bytes stored, Bytes base) {
  return decoded_by(stored, {base.begin(), base.end()}, decode_sparse);
}

// Checks the sparse codec, even where the encoder would choose another. Returns the chunk.
inline Buffer check_sparse_round_trip(const Buffer& values, Bytes base, int mantissa_bits) {
  Buffer stored = same_on_every_isa("every variant encodes sparse changes alike", [&] {
    const Bytes chunk = encode_sparse(values, base, mantissa_bits);
    return Buffer(chunk.begin(), chunk.end());
  });
  expect(decoded_sparse(stored, base) == Decoded{values, ""}, "a round trip of sparse changes");
  return stored;
}

// Checks the weights codec, with and without a model. Returns the chunk in the form that the
// encoder chose.
inline Buffer check_round_trips(const Buffer& values, const EncodeOptions& options) {
  const auto round_trip = [&](auto encode) {
    Buffer stored =
        same_on_every_isa("every variant encodes alike", [&] { return encode(values, options); });
    expect(decoded(stored, options.base, values.size()) == Decoded{values, ""}, "a round trip");
    return stored;
  };
  if (options.mantissa_bits != 0 && !values.empty()) round_trip(encoded_with_model);
  return round_trip(encoded);
}

inline Buffer check_entropy_round_trip(const Buffer& values) {
  return same_on_every_isa("every variant codes bytes alike", [&] {
    Buffer found(values.size());
    const Bytes coded = encode_entropy(values);
    Buffer stored(coded.begin(), coded.end());
    decode_entropy(stored, found);
    expect(found == values, "a round trip of bytes");
    return stored;
  });
}

inline Decoded decoded_quantised(Bytes stored, const QuantisedChunk& chunk, size_t size) {
  return decoded_by(stored, Buffer(size),
                    [&](Bytes input, Buffer& raw) { decode_quantised(input, chunk, raw); });
}

inline Buffer check_quantised_round_trip(const Buffer& raw, const QuantisedChunk& chunk) {
  Buffer stored = same_on_every_isa("every variant encodes blocks alike", [&] {
    Buffer room(quantised_bound(raw.size()));
    room.resize(encode_quantised(raw, chunk, room));
    return room;
  });
  expect(decoded_quantised(stored, chunk, raw.size()) == Decoded{raw, ""},
         "a round trip of blocks");
  return stored;
}

}  // namespace hptio
