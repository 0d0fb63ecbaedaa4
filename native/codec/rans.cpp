#include "codec/rans.h"

#include <numeric>

#include "codec/plane.h"

namespace hptio {
namespace {

// One token of each table has this grade, and takes the slots that the others leave.
constexpr uint8_t kRest = 255, kHighestGrade = 71;

uint32_t frequency_of(uint8_t grade) {
  return grade < 8 ? grade : (8 + grade % 8) << (grade / 8 - 1);
}

// Returns the grade whose frequency is nearest to count * slots / total, and at least 1.
uint8_t nearest_grade(uint64_t count, uint64_t slots, uint64_t total) {
  uint8_t grade = 1;
  while ((frequency_of(grade) + frequency_of(grade + 1)) * total < 2 * count * slots) ++grade;
  return grade;
}

// Gives each token of a table its grade. The rarest go first, so that the common ones share what
// rounding up has left.
void fit_table(const uint32_t* counts, int precision, uint8_t* grades) {
  std::array<uint8_t, kTokens> order;
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](uint8_t token) { return counts[token]; });
  uint64_t slots = 1 << precision, total = std::accumulate(counts, counts + kTokens, uint64_t{0});
  for (const uint8_t token : std::span(order).first(kTokens - 1)) {
    if (counts[token] == 0) continue;
    grades[token] = nearest_grade(counts[token], slots, total);
    slots -= frequency_of(grades[token]);
    total -= counts[token];
  }
  grades[order.back()] = kRest;
}

// Writes the states and words of `n` tokens. `encode` writes the words backwards from an end, and
// returns where they begin.
void write_stream(size_t n, ByteWriter& out, auto encode) {
  const size_t capacity = 2 * n + 16;
  const auto words = std::make_unique_for_overwrite<uint8_t[]>(capacity);
  uint8_t* const end = words.get() + capacity;
  RansStates states;
  states.fill(kMinState);
  const uint8_t* begin = encode(states, end);
  out.write(states);
  out.write_sized({begin, end});
}

}  // namespace

RansCode::RansCode(std::vector<uint8_t> grades, int precision)
    : grades_(std::move(grades)), frequencies_(grades_.size()), precision_(precision) {
  for (size_t first = 0; first < grades_.size(); first += kTokens) {
    int left = 1 << precision, rests = 0;
    size_t rest = 0;
    for (size_t symbol = first; symbol < first + kTokens; ++symbol) {
      if (grades_[symbol] == kRest) {
        rest = symbol;
        ++rests;
      } else {
        frequencies_[symbol] = static_cast<uint16_t>(
            frequency_of(std::min<uint8_t>(grades_[symbol], kHighestGrade + 1)));
        left -= frequencies_[symbol];
      }
    }
    if (rests != 1 || left < 1)
      throw DecodeError("the frequencies of a table do not add up to its size");
    frequencies_[rest] = static_cast<uint16_t>(left);
  }
}

RansCode RansCode::fit(std::span<const uint32_t> counts) {
  std::vector<uint8_t> grades(counts.size());
  for (size_t first = 0; first < counts.size(); first += kTokens)
    fit_table(&counts[first], kMaxPrecision, &grades[first]);
  return {std::move(grades), kMaxPrecision};
}

RansCode RansCode::fit(std::span<const uint16_t> symbols, size_t tables) {
  std::vector<uint32_t> counts(tables * kTokens);
  for (const uint16_t symbol : symbols) ++counts[symbol];
  return fit(counts);
}

RansCode RansCode::read(ByteReader& input, size_t min_tables, size_t max_tables) {
  const size_t tables = input.read<uint8_t>();
  const int precision = input.read<uint8_t>();
  expect_range("frequency tables", tables, min_tables, max_tables);
  expect_range("bits of precision", precision, kMinPrecision, kMaxPrecision);
  return {read_plane(input, tables * kTokens), precision};
}

void RansCode::write(ByteWriter& out) const {
  out.write(static_cast<uint8_t>(tables()));
  out.write(static_cast<uint8_t>(precision_));
  write_planes(grades_, out);
}

std::vector<uint32_t> RansCode::encoder_entries() const {
  std::vector<uint32_t> entries;
  for (uint32_t start = 0; const uint32_t frequency : frequencies_) {
    entries.push_back(make_encoder_entry(start % (1 << precision_), frequency));
    start += frequency;
  }
  return entries;
}

void RansCode::encode(std::span<const uint16_t> symbols, ByteWriter& out) const {
  write_stream(symbols.size(), out, [&](RansStates& states, uint8_t* end) {
    return token_kernels().encode(states, encoder_entries().data(), precision_, symbols.data(),
                                  symbols.size(), end);
  });
}

void RansCode::encode(Bytes bytes, const std::array<uint8_t, kTokens>& token_of,
                      ByteWriter& out) const {
  const std::vector<uint32_t> by_token = encoder_entries();
  uint32_t by_byte[kTokens];
  for (size_t byte = 0; byte < kTokens; ++byte) by_byte[byte] = by_token[token_of[byte]];
  write_stream(bytes.size(), out, [&](RansStates& states, uint8_t* end) {
    uint16_t strip[64 * kLanes];
    for (size_t k = ceil_div(bytes.size(), std::size(strip)); k-- > 0;) {
      const size_t at = k * std::size(strip), n = std::min(std::size(strip), bytes.size() - at);
      std::copy_n(&bytes[at], n, strip);
      end = token_kernels().encode(states, by_byte, precision_, strip, n, end);
    }
    return end;
  });
}

std::unique_ptr<uint32_t[]> RansCode::slots() const {
  auto slots = std::make_unique_for_overwrite<uint32_t[]>(tables() << precision_);
  uint32_t* next = slots.get();
  for (size_t symbol = 0; symbol < frequencies_.size(); ++symbol) {
    const uint32_t frequency = frequencies_[symbol];
    for (uint32_t place = 0; place < frequency; ++place)
      *next++ = make_slot(static_cast<uint32_t>(symbol % kTokens), frequency, place);
  }
  return slots;
}

RansStream read_stream(ByteReader& input) { return {input.read<RansStates>(), input.take_sized()}; }

void expect_used_up(const RansStream& stream) {
  if (stream.used_bytes != stream.words.size() ||
      std::ranges::count(stream.states, kMinState) != kLanes)
    throw DecodeError("the coded data does not end with its last token");
}

void expect_used_up(Bytes extra_bits, size_t used_bits) {
  if (ceil_div(used_bits, 8) != extra_bits.size())
    throw DecodeError("the extra bits do not end with the last token");
  expect_zero_padding(extra_bits, used_bits);
}

void RansDecoder::read(const uint16_t* tables, size_t n, uint8_t* tokens) {
  kernels_.decode(stream_, slots_.get(), precision_, tables, n, tokens);
  // The kernel always starts with its first lane.
  RansStates& states = stream_.states;
  std::rotate(states.begin(), states.begin() + n % kLanes, states.end());
}

}  // namespace hptio
