#include "pipeline/upload.h"

#include <algorithm>

namespace hptio {
namespace {

// Waiting for such an event spins. On an H100, events that let a thread sleep cost a sixth of the
// speed.
constexpr unsigned kEventWithoutTiming = 2;
constexpr size_t kAlignment = 64;

void check(int status) {
  if (status)
    throw std::runtime_error("a copy to the GPU failed with CUDA error " + std::to_string(status));
}

uintptr_t address_of(Bytes bytes) { return reinterpret_cast<uintptr_t>(bytes.data()); }

// One thread's two pinned buffers, and an event for each that marks the end of its copies.
class PinnedBuffers {
 public:
  PinnedBuffers(const CudaDriver& driver, void* stream, MutableBytes pinned)
      : driver_(driver), stream_(stream), pinned_(pinned) {}
  PinnedBuffers(const PinnedBuffers&) = delete;

  ~PinnedBuffers() {
    for (void* const event : events_) {
      if (!event) continue;
      driver_.wait_for_event(event);
      driver_.destroy_event(event);
    }
  }

  // Fills the requests in the pinned buffers, and queues their copies to the GPU.
  bool upload(std::span<const ChunkRequest> requests, const FetchJob::Fill& fill) {
    const std::vector<Task> groups = group_by_output(requests);
    for (auto group = groups.begin(); group != groups.end();) {
      const MutableBytes slot = next_buffer();
      redirected_.clear();
      copies_.clear();
      for (size_t used = 0; group != groups.end() && used + group->bytes <= slot.size(); ++group) {
        const auto members = requests.subspan(group->first, group->end - group->first);
        if (!redirect(members, slot.subspan(used, group->bytes))) return false;
        used += ceil_div(group->bytes, kAlignment) * kAlignment;
      }
      if (redirected_.empty() || !fill(redirected_)) return false;
      for (const auto& [target, place] : copies_)
        check(driver_.copy(target, place.data(), place.size(), stream_));
      check(driver_.record_event(events_[current_], stream_));
    }
    return true;
  }

 private:
  // Switches to the other buffer, and waits until its last copy is over.
  MutableBytes next_buffer() {
    current_ ^= 1;
    if (void*& event = events_[current_]) {
      check(driver_.wait_for_event(event));
    } else {
      void* context = nullptr;
      check(driver_.context_of_stream(stream_, &context));
      check(driver_.set_context(context));
      check(driver_.create_event(&event, kEventWithoutTiming));
    }
    return pinned_.subspan(current_ * (pinned_.size() / 2), pinned_.size() / 2);
  }

  // Points a group of requests at `place`. Returns false if one reaches beyond the last request's
  // output, as targets that overlap can.
  bool redirect(std::span<const ChunkRequest> group, MutableBytes place) {
    const uintptr_t target = address_of(group.back().out);
    for (ChunkRequest request : group) {
      const size_t at = address_of(request.out) - target;
      if (at + request.out.size() > place.size()) return false;
      request.out = place.subspan(at, request.out.size());
      redirected_.push_back(request);
    }
    copies_.emplace_back(target, place);
    return true;
  }

  const CudaDriver& driver_;
  void* const stream_;
  const MutableBytes pinned_;
  void* events_[2] = {};
  size_t current_ = 1;
  std::vector<ChunkRequest> redirected_;
  std::vector<std::pair<uintptr_t, Bytes>> copies_;
};

}  // namespace

Uploader::Uploader(CudaDriver driver, void* stream, MutableBytes pinned, size_t slot)
    : slot_bytes(slot), driver_(driver), stream_(stream), unclaimed_(pinned) {
  threads_.start(pinned.size() / (2 * slot), [this] { serve(); });
}

void Uploader::serve() {
  std::unique_lock lock(mutex_);
  PinnedBuffers buffers(driver_, stream_, unclaimed_.first(2 * slot_bytes));
  unclaimed_ = unclaimed_.subspan(2 * slot_bytes);
  while (!is_closed_) {
    const auto entry = std::ranges::find_if(entries_, &FetchJob::has_work, &Entry::job);
    if (entry == entries_.end()) {
      job_added_.wait(lock);
      continue;
    }
    ++entry->threads;
    lock.unlock();
    std::exception_ptr error;
    try {
      entry->job->work(std::chrono::hours(1), [&](auto requests, const auto& fill) {
        return buffers.upload(requests, fill);
      });
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) entry->error = error;
    if (--entry->threads == 0) thread_left_.notify_all();
  }
  lock.unlock();  // Before the buffers wait for their copies.
}

void Uploader::add(FetchJob& job) {
  const std::lock_guard lock(mutex_);
  if (is_closed_ || threads_.empty()) job.cancel();
  entries_.push_back({&job});
  job_added_.notify_all();
}

bool Uploader::wait(FetchJob& job, std::chrono::duration<double> time) {
  std::unique_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, &job, &Entry::job);
  if (entry == entries_.end()) return true;
  if (!thread_left_.wait_for(lock, time, [&] { return !job.has_work() && entry->threads == 0; }))
    return false;
  const std::exception_ptr error = entry->error;
  entries_.erase(entry);
  if (error) std::rethrow_exception(error);
  return true;
}

void Uploader::remove(FetchJob& job) {
  job.cancel();
  std::unique_lock lock(mutex_);
  const auto entry = std::ranges::find(entries_, &job, &Entry::job);
  if (entry == entries_.end()) return;
  thread_left_.wait(lock, [&] { return entry->threads == 0; });
  entries_.erase(entry);
}

void Uploader::close() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    for (const Entry& entry : entries_) entry.job->cancel();
    job_added_.notify_all();
  }
  threads_.join();
}

}  // namespace hptio
