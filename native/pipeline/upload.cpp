#include "pipeline/upload.h"

#include <algorithm>

namespace hptio {
namespace {

// Waits for it spin: on an H100, events that let a thread sleep cost a sixth of the speed.
constexpr unsigned kEventWithoutTiming = 2;
constexpr size_t kAlignment = 64;

void check(int status) {
  if (status) throw std::runtime_error("a copy failed with CUDA error " + std::to_string(status));
}

uintptr_t address_of(Bytes bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }

// One thread's two slots.
class Slots {
 public:
  Slots(const Driver& driver, void* stream, MutableBytes pinned)
      : driver_(driver), stream_(stream), pinned_(pinned) {}
  Slots(const Slots&) = delete;

  ~Slots() {
    for (void* const event : events_) {
      if (event) driver_.wait_for_event(event), driver_.destroy_event(event);
    }
  }

  // As Fetching::Relay.
  bool relay(std::span<const ChunkRequest> requests, const Fetching::Fill& fill) {
    const std::vector<Task> groups = inseparable(requests);
    for (auto group = groups.begin(); group != groups.end();) {
      const MutableBytes slot = next_slot();
      moved_.clear(), copies_.clear();
      for (size_t used = 0; group != groups.end() && used + group->bytes <= slot.size(); ++group) {
        const auto members = requests.subspan(group->first, group->end - group->first);
        if (!move(members, slot.subspan(used, group->bytes))) return false;
        used += ceil_div(group->bytes, kAlignment) * kAlignment;
      }
      if (moved_.empty() || !fill(moved_)) return false;
      for (const auto& [target, place] : copies_)
        check(driver_.copy(target, place.data(), place.size(), stream_));
      check(driver_.record_event(events_[turn_], stream_));
    }
    return true;
  }

 private:
  // Once its last copy is over.
  MutableBytes next_slot() {
    if (void*& event = events_[turn_ ^= 1]) {
      check(driver_.wait_for_event(event));
    } else {
      void* context = nullptr;
      check(driver_.context_of_stream(stream_, &context));
      check(driver_.set_context(context));
      check(driver_.create_event(&event, kEventWithoutTiming));
    }
    return pinned_.subspan(turn_ * (pinned_.size() / 2), pinned_.size() / 2);
  }

  // Aims a group at `place`. False if it reaches beyond its last request, as targets that overlap
  // can.
  bool move(std::span<const ChunkRequest> group, MutableBytes place) {
    const uintptr_t target = address_of(group.back().out);
    for (ChunkRequest request : group) {
      const size_t at = address_of(request.out) - target;
      if (at + request.out.size() > place.size()) return false;
      request.out = place.subspan(at, request.out.size());
      moved_.push_back(request);
    }
    copies_.emplace_back(target, place);
    return true;
  }

  const Driver& driver_;
  void* const stream_;
  const MutableBytes pinned_;
  void* events_[2] = {};
  size_t turn_ = 1;
  std::vector<ChunkRequest> moved_;
  std::vector<std::pair<uintptr_t, Bytes>> copies_;
};

}  // namespace

Uploader::Uploader(Driver driver, void* stream, MutableBytes pinned, size_t slot)
    : slot_bytes(slot), driver_(driver), stream_(stream), unclaimed_(pinned) {
  threads_.start(pinned.size() / (2 * slot), [this] { serve(); });
}

void Uploader::serve() {
  std::unique_lock lock(mutex_);
  Slots slots(driver_, stream_, unclaimed_.first(2 * slot_bytes));
  unclaimed_ = unclaimed_.subspan(2 * slot_bytes);
  while (!is_closed_) {
    const auto entry = std::ranges::find_if(entries_, &Fetching::has_work, &Entry::job);
    if (entry == entries_.end()) {
      added_.wait(lock);
      continue;
    }
    ++entry->threads;
    lock.unlock();
    std::exception_ptr error;
    try {
      entry->job->work(std::chrono::hours(1), [&](auto requests, const auto& fill) {
        return slots.relay(requests, fill);
      });
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) entry->error = error;
    if (--entry->threads == 0) left_.notify_all();
  }
  lock.unlock();  // Before the slots wait for their copies.
}

void Uploader::add(Fetching& job) {
  const std::lock_guard lock(mutex_);
  if (is_closed_ || threads_.empty()) job.cancel();
  entries_.push_back({&job});
  added_.notify_all();
}

bool Uploader::wait(Fetching& job, std::chrono::duration<double> time) {
  std::unique_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, &job, &Entry::job);
  if (entry == entries_.end()) return true;
  if (!left_.wait_for(lock, time, [&] { return !job.has_work() && entry->threads == 0; }))
    return false;
  const std::exception_ptr error = entry->error;
  entries_.erase(entry);
  if (error) std::rethrow_exception(error);
  return true;
}

void Uploader::remove(Fetching& job) {
  job.cancel();
  std::unique_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, &job, &Entry::job);
  if (entry == entries_.end()) return;
  left_.wait(lock, [&] { return entry->threads == 0; });
  entries_.erase(entry);
}

void Uploader::close() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    for (const Entry& entry : entries_) entry.job->cancel();
    added_.notify_all();
  }
  threads_.join();
}

}  // namespace hptio
