#include "memory/arena.h"

#include <algorithm>
#include <atomic>
#include <new>

#include "platform/platform.h"

namespace hptio {
namespace {

constexpr size_t kAlignment = 64, kHugePage = 2 << 20, kMostBytes = size_t{1} << 60;

size_t round_up(size_t size, size_t unit) { return ceil_div(size, unit) * unit; }

// Even an empty block has an address of its own.
size_t footprint(size_t size) { return round_up(std::max<size_t>(size, 1), kAlignment); }

}  // namespace

class Arena {
 public:
  explicit Arena(size_t size) {
    if (size < kHugePage) {
      start_ = static_cast<uint8_t*>(operator new(size, std::align_val_t{kAlignment}));
      return;
    }
    const size_t pages = ceil_div(size, kHugePage);
    mapped_bytes_ = (pages + 1) * kHugePage;
    mapping_ = map_pages(mapped_bytes_);
    start_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
    users_ = std::vector<std::atomic<uint32_t>>(pages);
    // A last page that is mostly unused is cheaper in small pages.
    prefer_huge_pages(start_, (size + kHugePage * 3 / 4) / kHugePage * kHugePage);
  }

  Arena(const Arena&) = delete;

  ~Arena() {
    if (mapping_) {
      unmap_pages(mapping_, mapped_bytes_);
    } else {
      operator delete(start_, std::align_val_t{kAlignment});
    }
  }

  uint8_t* start() const { return start_; }

  void hold(Bytes bytes) {
    const auto [first, end] = pages_under(bytes);
    for (size_t page = first; page < end; ++page) ++users_[page];
  }

  void release(Bytes bytes) {
    const auto [first, end] = pages_under(bytes);
    for (size_t page = first; page < end; ++page) {
      if (--users_[page] == 0) release_pages(start_ + page * kHugePage, kHugePage);
    }
  }

 private:
  std::pair<size_t, size_t> pages_under(Bytes bytes) const {
    if (!mapping_ || bytes.empty()) return {0, 0};
    const size_t offset = bytes.data() - start_;
    return {offset / kHugePage, ceil_div(offset + bytes.size(), kHugePage)};
  }

  uint8_t* start_;
  void* mapping_ = nullptr;
  size_t mapped_bytes_ = 0;
  std::vector<std::atomic<uint32_t>> users_;
};

Block::Block(std::shared_ptr<Arena> arena, MutableBytes bytes)
    : arena_(std::move(arena)), bytes_(bytes) {
  arena_->hold(bytes_);
}

Block::~Block() {
  if (arena_) arena_->release(bytes_);
}

std::vector<Block> allocate_blocks(std::span<const size_t> sizes) {
  size_t total = 0;
  for (size_t size : sizes) {
    if (size > kMostBytes || total > kMostBytes) throw std::bad_alloc();
    total += footprint(size);
  }
  const auto arena = std::make_shared<Arena>(std::max(total, kAlignment));
  std::vector<Block> blocks;
  blocks.reserve(sizes.size());
  uint8_t* next = arena->start();
  for (size_t size : sizes) {
    blocks.emplace_back(arena, MutableBytes(next, size));
    next += footprint(size);
  }
  return blocks;
}

}  // namespace hptio
