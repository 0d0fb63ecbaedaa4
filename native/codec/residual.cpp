#include "codec/residual.h"

namespace hptio {
namespace {

template <class T>
constexpr T kOffset = sizeof(T) <= 2 ? 0 : static_cast<T>(0x808080808080 >> 8 * (8 - sizeof(T)));

template <class Work>
void with_integer(size_t width, Work work) {
  if (width == 1) work(uint8_t{});
  if (width == 2) work(uint16_t{});
  if (width == 4) work(uint32_t{});
  if (width == 8) work(uint64_t{});
}

}  // namespace

void subtract_base(Bytes values, Bytes base, size_t width, uint8_t* residuals) {
  with_integer(width, [=]<class T>(T) {
    for (size_t at = 0; at < values.size(); at += sizeof(T))
      store(residuals + at, static_cast<T>(load<T>(&values[at]) - load<T>(&base[at]) + kOffset<T>));
  });
}

void add_residuals(const uint8_t* residuals, size_t width, MutableBytes values) {
  with_integer(width, [=]<class T>(T) {
    for (size_t at = 0; at < values.size(); at += sizeof(T))
      store(&values[at],
            static_cast<T>(load<T>(&values[at]) + load<T>(residuals + at) - kOffset<T>));
  });
}

const uint8_t* tops_of(Bytes values, size_t width, uint8_t* buffer) {
  if (width == 2) return values.data();
  with_integer(width, [=]<class T>(T) {
    if constexpr (sizeof(T) > 2) {
      for (size_t i = 0; i < values.size() / sizeof(T); ++i)
        store(buffer + 2 * i,
              static_cast<uint16_t>(load<T>(&values[i * sizeof(T)]) >> 8 * (sizeof(T) - 2)));
    }
  });
  return buffer;
}

}  // namespace hptio
