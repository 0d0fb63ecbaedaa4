#include "pipeline/read_ahead.h"

#include <algorithm>

namespace hptio {
namespace {

// There is a reader for each this much of the ring. They only sleep in the kernel, and together
// fill half of the ring while the rest is decoded.
constexpr size_t kRingBytesPerReader = 5 << 20;

}  // namespace

ReadAhead::ReadAhead(std::span<const Task> tasks, MutableBytes ring) : tasks_(tasks), ring_(ring) {
  size_t unread = 0;
  for (uint64_t at = 0; const Task& task : tasks) {
    const size_t size = task.ring_bytes();
    // A task never wraps around the end of the ring.
    if (size && at % ring.size() + size > ring.size()) at = ceil_div(at, ring.size()) * ring.size();
    slots_.push_back({at, at + size, size == 0});
    at += size;
    unread += size != 0;
  }
  skip_to_unread();
  const size_t wanted = unread > 1 ? std::min(unread, ring.size() / kRingBytesPerReader) : 0;
  // Whoever takes a task that nobody has started on reads it.
  readers_.start(wanted, [this] { keep_reading(); });
}

void ReadAhead::skip_to_unread() {
  while (next_ < slots_.size() && slots_[next_].is_read) ++next_;
}

bool ReadAhead::may_read() const {
  return next_ < slots_.size() && slots_[next_].end - slots_[finished_].begin <= ring_.size();
}

void ReadAhead::read_next(std::unique_lock<std::mutex>& lock, std::optional<DirectFile>& last) {
  const Task& task = tasks_[next_];
  Slot& slot = slots_[next_++];
  skip_to_unread();
  if (may_read()) ring_freed_.notify_one();
  lock.unlock();
  try {
    for (size_t at = slot.begin % ring_.size(); const DirectRead& read : task.reads) {
      const MutableBytes out = ring_.subspan(at, read.ring_bytes());
      if (!last || last->file() != read.file) last.emplace(read.file, Access::kRead);
      const size_t size = last->read(read.begin, out, read.end - read.begin);
      slot.fetched.push_back({read.begin, out.first(size)});
      at += out.size();
    }
  } catch (...) {
    slot.error = std::current_exception();
  }
  lock.lock();
  slot.is_read = true;
  changed_.notify_all();
}

void ReadAhead::keep_reading() {
  std::optional<DirectFile> last;
  std::unique_lock lock(mutex_);
  while (true) {
    ring_freed_.wait(lock, [&] { return is_stopped_ || may_read(); });
    if (is_stopped_) return;
    read_next(lock, last);
  }
}

std::optional<std::vector<FileRange>> ReadAhead::take(size_t task) {
  Slot& slot = slots_[task];
  std::optional<DirectFile> last;
  std::unique_lock lock(mutex_);
  while (!slot.is_read && !is_stopped_) {
    if (next_ == task && may_read()) {
      read_next(lock, last);
    } else {
      changed_.wait(lock);
    }
  }
  if (is_stopped_) return std::nullopt;
  if (slot.error) std::rethrow_exception(slot.error);
  return std::move(slot.fetched);
}

void ReadAhead::finish(size_t task) {
  const std::lock_guard lock(mutex_);
  slots_[task].is_finished = true;
  while (finished_ < slots_.size() && slots_[finished_].is_finished) ++finished_;
  if (!may_read()) return;
  ring_freed_.notify_one();
  if (readers_.empty()) changed_.notify_all();
}

size_t ReadAhead::finished() const {
  const std::lock_guard lock(mutex_);
  return finished_;
}

void ReadAhead::cancel() {
  const std::lock_guard lock(mutex_);
  is_stopped_ = true;
  ring_freed_.notify_all();
  changed_.notify_all();
}

void ReadAhead::stop() {
  cancel();
  readers_.join();
}

}  // namespace hptio
