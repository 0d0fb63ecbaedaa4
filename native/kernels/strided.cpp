#include "kernels/strided.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>

namespace hptio {
namespace {

using CopyRows = void (*)(uint8_t*, const uint8_t*, CopyAxis rows, CopyAxis columns);

template <bool swap, class T>
T maybe_swapped(T item) {
  if constexpr (swap && sizeof(T) == 2) return __builtin_bswap16(item);
  if constexpr (swap && sizeof(T) == 4) return __builtin_bswap32(item);
  if constexpr (swap && sizeof(T) == 8) return __builtin_bswap64(item);
  return item;
}

template <class T, bool swap>
void copy_row(uint8_t* to, const uint8_t* from, CopyAxis axis) {
  constexpr ptrdiff_t size = sizeof(T);
  if (axis.to_stride != size || axis.from_stride != size) {
    for (ptrdiff_t i = 0; i < axis.length; ++i) {
      store(to + i * axis.to_stride, maybe_swapped<swap>(load<T>(from + i * axis.from_stride)));
    }
  } else if (swap) {
    for (ptrdiff_t i = 0; i < axis.length; ++i)
      store(to + i * size, maybe_swapped<swap>(load<T>(from + i * size)));
  } else {
    std::memmove(to, from, axis.length * size);
  }
}

// Transposes through a small buffer. Both arrays are then touched in whole cache lines, so it does
// no harm that strides which are powers of two map all those lines to one cache set.
template <class T, bool swap>
void transpose(uint8_t* to, const uint8_t* from, CopyAxis rows, CopyAxis columns) {
  constexpr ptrdiff_t size = sizeof(T), side = size <= 2 ? 64 : 32;
  T tile[side][side], transposed[side][side];
  for (ptrdiff_t column = 0; column < columns.length; column += side) {
    const ptrdiff_t width = std::min(side, columns.length - column);
    for (ptrdiff_t row = 0; row < rows.length; row += side) {
      const ptrdiff_t height = std::min(side, rows.length - row);
      const uint8_t* source = from + row * rows.from_stride + column * columns.from_stride;
      uint8_t* target = to + row * rows.to_stride + column * columns.to_stride;
      for (ptrdiff_t j = 0; j < width; ++j) {
        copy_row<T, swap>(reinterpret_cast<uint8_t*>(tile[j]), source + j * columns.from_stride,
                          {height, size, rows.from_stride});
      }
      for (ptrdiff_t i = 0; i < height; ++i) {
        for (ptrdiff_t j = 0; j < width; ++j) transposed[i][j] = tile[j][i];
      }
      for (ptrdiff_t i = 0; i < height; ++i) {
        copy_row<T, false>(target + i * rows.to_stride, reinterpret_cast<uint8_t*>(transposed[i]),
                           {width, columns.to_stride, size});
      }
    }
  }
}

template <class T, bool swap>
void copy_rows(uint8_t* to, const uint8_t* from, CopyAxis rows, CopyAxis columns) {
  if (rows.length > 1 && std::abs(rows.from_stride) < std::abs(columns.from_stride)) {
    return transpose<T, swap>(to, from, rows, columns);
  }
  for (ptrdiff_t i = 0; i < rows.length; ++i) {
    copy_row<T, swap>(to + i * rows.to_stride, from + i * rows.from_stride, columns);
  }
}

CopyRows copy_function(size_t item_bytes, bool swap) {
  if (item_bytes == 1) return copy_rows<uint8_t, false>;
  if (item_bytes == 2) return swap ? copy_rows<uint16_t, true> : copy_rows<uint16_t, false>;
  if (item_bytes == 4) return swap ? copy_rows<uint32_t, true> : copy_rows<uint32_t, false>;
  if (item_bytes == 8) return swap ? copy_rows<uint64_t, true> : copy_rows<uint64_t, false>;
  if (item_bytes == 16 && !swap) return copy_rows<std::array<uint64_t, 2>, false>;
  throw std::invalid_argument("expected items of 1, 2, 4 or 8 bytes, or of 16 without a byte swap");
}

// Merges contiguous axes, and orders them for copying. Returns at least two: the last has the
// smallest stride in the target, and the one before it the smallest in the source.
std::vector<CopyAxis> simplify_axes(std::vector<CopyAxis> axes) {
  std::ranges::stable_sort(axes, std::greater{},
                           [](CopyAxis axis) { return std::abs(axis.to_stride); });
  std::vector<CopyAxis> merged;
  for (CopyAxis axis : axes) {
    if (axis.length == 1) continue;
    if (!merged.empty() && merged.back().to_stride == axis.length * axis.to_stride &&
        merged.back().from_stride == axis.length * axis.from_stride) {
      axis.length *= merged.back().length;
      merged.pop_back();
    }
    merged.push_back(axis);
  }
  while (merged.size() < 2) merged.insert(merged.begin(), {1, 0, 0});
  const auto densest = std::min_element(
      merged.begin(), merged.end() - 1,
      [](CopyAxis a, CopyAxis b) { return std::abs(a.from_stride) < std::abs(b.from_stride); });
  std::rotate(densest, densest + 1, merged.end() - 1);
  return merged;
}

void copy_axes(CopyRows copy, uint8_t* to, const uint8_t* from, std::span<const CopyAxis> axes) {
  if (axes.size() == 2) return copy(to, from, axes[0], axes[1]);
  for (ptrdiff_t i = 0; i < axes[0].length; ++i) {
    copy_axes(copy, to + i * axes[0].to_stride, from + i * axes[0].from_stride, axes.subspan(1));
  }
}

}  // namespace

void copy_strided(uint8_t* to, const uint8_t* from, std::vector<CopyAxis> axes, size_t item_bytes,
                  bool swap) {
  if (std::ranges::any_of(axes, [](CopyAxis axis) { return axis.length == 0; })) return;
  copy_axes(copy_function(item_bytes, swap), to, from, simplify_axes(std::move(axes)));
}

}  // namespace hptio
