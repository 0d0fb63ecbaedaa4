#include "survey/scanner.h"

#include <cmath>
#include <random>
#include <unordered_map>
#include <vector>

namespace hptio {
namespace {

constexpr size_t kMaxKeys = 30'000'000, kBucketBits = 20;
// Python's own parsers give up before this.
constexpr unsigned kMaxDepth = 1000;

// Multiplies a residue by 2^bits, modulo kModulus.
uint64_t shift_residue(uint64_t residue, unsigned bits) {
  return ((residue << bits) & kModulus) | residue >> (61 - bits);
}

// Counts the most frequent fingerprint. To save memory it looks only into crowded buckets, so a
// count up to kCrowded may come out as 0.
uint64_t count_most_frequent(const std::deque<uint32_t>& fingerprints) {
  constexpr uint32_t kCrowded = 200;
  if (fingerprints.size() <= kCrowded) return 0;
  const uint32_t odd = std::random_device{}() | 1;
  const auto bucket = [odd](uint32_t each) { return each * odd >> (32 - kBucketBits); };
  std::vector<uint32_t> buckets(1 << kBucketBits);
  for (uint32_t each : fingerprints) ++buckets[bucket(each)];
  std::unordered_map<uint32_t, uint64_t> counts;
  uint64_t most = 0;
  for (uint32_t each : fingerprints)
    if (buckets[bucket(each)] > kCrowded) most = std::max(most, ++counts[each]);
  return most;
}

}  // namespace

Summary number(double value, uint64_t place) {
  if (!std::isfinite(value)) return {.hash = place};
  int exponent;
  const auto mantissa =
      static_cast<uint64_t>(std::ldexp(std::frexp(std::abs(value), &exponent), 53));
  return {.hash =
              signed_hash(shift_residue(mantissa, ((exponent - 53) % 61 + 61) % 61), value < 0)};
}

Summary Scanner::long_integer(uint64_t size) {
  const std::string& bound = limits_.long_integer;
  if (size && size < 8) {
    const unsigned unused = 64 - 8 * size;
    return signed_integer(static_cast<int64_t>(input_.little_endian(size) << unused) >> unused);
  }
  if (size > bound.size() + 1) {
    input_.skip(size);
    return unique(Kind::long_integer);
  }
  std::string digits(size, 0);
  for (char& digit : digits) digit = static_cast<char>(input_.byte());
  const bool negative = size && digits.back() & 0x80;
  if (negative) {  // Negates, to get the magnitude.
    unsigned carry = 1;
    for (char& digit : digits) {
      carry += static_cast<uint8_t>(~digit);
      digit = static_cast<char>(carry);
      carry >>= 8;
    }
  }
  while (!digits.empty() && !digits.back()) digits.pop_back();
  std::reverse(digits.begin(), digits.end());
  uint64_t residue = 0;
  for (uint8_t digit : digits) residue = (shift_residue(residue, 8) + digit) % kModulus;
  Summary value = integer(residue, negative);
  if (digits.size() > 7) value.kind = Kind::other;
  if (digits.size() > bound.size() || (digits.size() == bound.size() && digits >= bound))
    value.kind = Kind::long_integer;
  return value;
}

void Scanner::add_key(Summary& parent, const Summary& key) {
  parent.values = saturated(uint64_t{parent.values} + key.values);
  parent.height = std::clamp<int>(key.height + 1, parent.height, UINT8_MAX);
  found_.has_long_key |= key.kind == Kind::long_integer && parent.kind == Kind::mapping;
  if (key.kind != Kind::text && fingerprints_.size() < kMaxKeys)
    fingerprints_.push_back(combine(combine(combine(0, parent.hash), key.hash), 0) >> 32);
}

void Scanner::record_shape(const Shape& shape) {
  found_.rank = std::max(found_.rank, shape.rank);
  found_.elements = std::max(found_.elements, shape.elements);
}

void Scanner::check_depth(unsigned depth) {
  if (depth < kMaxDepth) return;
  found_.depth = depth;
  throw StopSurvey{};
}

void Scanner::finish(const Summary& root) {
  found_.depth = std::max<uint64_t>(found_.depth, root.height);
  found_.tensors = std::max<uint64_t>(found_.tensors, root.tensors);
  found_.values = root.values;
  found_.repeated_names = root.repeated_names;
  found_.colliding_keys = count_most_frequent(fingerprints_);
}

}  // namespace hptio
