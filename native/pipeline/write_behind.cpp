#include "pipeline/write_behind.h"

#include <algorithm>
#include <stdexcept>

namespace hptio {
namespace {

constexpr size_t kMinReserved = 8 << 20, kMaxReserved = 128 << 20;
constexpr size_t kBlocksBetweenSyncs = 32;

MutableBytes whole_blocks(MutableBytes ring) {
  ring = whole_pages(ring);
  if (ring.size() < WriteBehind::kBlockBytes)
    throw std::invalid_argument("expected a ring buffer of at least 2 MiB");
  return ring.first(ring.size() - ring.size() % WriteBehind::kBlockBytes);
}

}  // namespace

WriteBehind::WriteBehind(int file, uint64_t start, MutableBytes ring)
    : descriptor_(file),
      file_(descriptor_.file, Access::kWrite),
      start_(start),
      ring_(whole_blocks(ring)),
      slots_(ring_.size() / kBlockBytes),
      reserved_(start) {
  const uint64_t first = start / kBlockBytes;
  for (uint64_t block = first; block < first + slots_.size(); ++block) slot_of(block).block = block;
  slot_of(first).filled = start % kBlockBytes;
  // Half of the ring is on its way to the disk while the rest fills.
  writers_.start(is_direct() ? slots_.size() / 2 : 0, [this] { keep_writing(); });
}

void WriteBehind::write(uint64_t offset, std::span<const Bytes> parts) {
  for (Bytes rest : parts) {
    while (!rest.empty()) {
      const size_t size = std::min<size_t>(rest.size(), kBlockBytes - offset % kBlockBytes);
      if (!copy_in(offset, rest.first(size))) return;
      offset += size;
      rest = rest.subspan(size);
    }
  }
}

// Copies a part that lies within one block into the ring. Returns false once stopped.
bool WriteBehind::copy_in(uint64_t offset, Bytes part) {
  const uint64_t block = offset / kBlockBytes;
  Slot& slot = slot_of(block);
  std::unique_lock lock(mutex_);
  block_written_.wait(lock, [&] { return is_stopped_ || slot.block == block; });
  if (error_) std::rethrow_exception(error_);
  if (is_stopped_) return false;
  lock.unlock();
  std::ranges::copy(part, address_of(offset));
  lock.lock();
  copied_bytes_ += part.size();
  slot.filled += part.size();
  if (slot.filled == kBlockBytes) {
    full_.push_back(block);
    ++unwritten_;
    if (writers_.empty()) write_next(lock);
    block_filled_.notify_one();
  }
  return true;
}

void WriteBehind::keep_writing() {
  std::unique_lock lock(mutex_);
  while (true) {
    block_filled_.wait(lock, [&] { return is_stopped_ || !full_.empty(); });
    if (is_stopped_) return;
    write_next(lock);
  }
}

void WriteBehind::write_next(std::unique_lock<std::mutex>& lock) {
  const uint64_t block = full_.front(), end = (block + 1) * kBlockBytes;
  full_.pop_front();
  lock.unlock();
  try {
    reserve(end);
    write_range(end - kBlockBytes, end);
    free_slot(block);
    // A disk may empty its own cache only when asked, and can do that while more is encoded.
    if ((block + 1) % kBlocksBetweenSyncs == 0) file_.sync();
    lock.lock();
    --unwritten_;
  } catch (...) {
    lock.lock();
    if (!error_) error_ = std::current_exception();
    is_stopped_ = true;
  }
  block_written_.notify_all();
}

void WriteBehind::free_slot(uint64_t block) {
  const std::lock_guard lock(mutex_);
  slot_of(block) = {block + slots_.size()};
  block_written_.notify_all();
}

void WriteBehind::write_range(uint64_t begin, uint64_t end) {
  begin = std::max(begin, start_);
  file_.write(begin, {address_of(begin), end - begin});
}

// Allocates the file ahead of the writes, since file systems let only one write at a time make it
// longer. It takes little in advance, since others may need the space.
void WriteBehind::reserve(uint64_t end) {
  const std::lock_guard lock(reserving_);
  const uint64_t ahead = std::min<uint64_t>((end - start_) / 4, kMaxReserved);
  if (end <= reserved_ || ahead < kMinReserved) return;
  file_.try_to_allocate(std::max(reserved_, end - kBlockBytes), end + ahead);
  reserved_ = end + ahead;
}

void WriteBehind::finish(uint64_t end) {
  {
    std::unique_lock lock(mutex_);
    block_written_.wait(lock, [&] { return is_stopped_ || unwritten_ == 0; });
    if (error_) std::rethrow_exception(error_);
    if (is_stopped_ || start_ + copied_bytes_ != end)
      throw std::logic_error("a range of the file was never written");
  }
  write_range(end - end % kBlockBytes, end);
  if (reserved_ > end) file_.truncate(end);
}

void WriteBehind::cancel() {
  const std::lock_guard lock(mutex_);
  is_stopped_ = true;
  block_filled_.notify_all();
  block_written_.notify_all();
}

void WriteBehind::stop() {
  cancel();
  writers_.join();
}

}  // namespace hptio
