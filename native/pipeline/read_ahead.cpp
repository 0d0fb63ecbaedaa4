#include "pipeline/read_ahead.h"

#include <algorithm>
#include <atomic>

namespace hptio {
namespace {

constexpr size_t kNoRun = SIZE_MAX, kMostGap = 32 << 10, kProbedBytes = 16 << 20;

// What keeps a disk busy, shared among the threads that are reading. Each needs two at least.
constexpr size_t kRequestsInFlight = 12, kLeastSlots = 2;
std::atomic<size_t> readers;

}  // namespace

ReadAhead::ReadAhead(std::span<const ChunkRequest> requests, MutableBytes room) {
  const size_t skipped = -reinterpret_cast<uintptr_t>(room.data()) % kPage;
  for (size_t at = skipped; at + kSlotBytes <= room.size(); at += kSlotBytes)
    free_slots_.insert(free_slots_.begin(), room.subspan(at, kSlotBytes));
  run_of_.assign(requests.size(), kNoRun);
  std::map<int, size_t> latest;
  for (size_t i = 0; i < requests.size() && !free_slots_.empty(); ++i) {
    const ChunkRequest& request = requests[i];
    if (request.size == 0 || request.direct == Direct::kNever) continue;
    const uint64_t end = request.offset + request.size;
    size_t& number = latest.try_emplace(request.file, kNoRun).first->second;
    if (number == kNoRun || request.offset < runs_[number].end ||
        request.offset > runs_[number].end + kMostGap ||
        end - runs_[number].begin > kMostStoredBytes) {
      number = runs_.size();
      runs_.push_back({request.file, request.direct, request.offset, end, i});
    }
    runs_[number].end = end;
    runs_[number].last_request = i;
    run_of_[i] = number;
  }
  ++readers;
}

ReadAhead::~ReadAhead() { --readers; }

bool ReadAhead::is_direct(const Run& run) {
  File& file = files_[run.file];
  if (run.direct == Direct::kIfUncached && (run.begin < file.begin || run.begin >= file.end)) {
    file.begin = run.begin;
    file.end = run.begin + kProbedBytes;
    file.is_cached = is_cached(run.file, run.begin, kProbedBytes);
  }
  return run.direct == Direct::kAlways || !file.is_cached;
}

void ReadAhead::start(Run& run) {
  std::optional<DirectFile>& file = files_[run.file].direct;
  if (!file) file.emplace(run.file);
  run.begin -= run.begin % kPage;
  run.slot = free_slots_.back();
  free_slots_.pop_back();
  ++in_flight_;
  const size_t needed = run.end - run.begin;
  // Such a thread only sleeps in the kernel. If none is to be had, the read happens when asked for.
  run.reading = std::async(std::launch::async | std::launch::deferred, &DirectFile::read, &*file,
                           run.begin, run.slot.first(ceil_div(needed, kPage) * kPage), needed);
}

std::optional<Fetched> ReadAhead::take(size_t request) {
  if (request > 0 && run_of_[request - 1] != kNoRun) {
    const Run& before = runs_[run_of_[request - 1]];
    if (before.last_request == request - 1 && !before.slot.empty()) {
      free_slots_.push_back(before.slot);
      --in_flight_;
    }
  }
  const size_t most = std::max(kLeastSlots, kRequestsInFlight / readers);
  for (; next_run_ < runs_.size() && !free_slots_.empty() && in_flight_ < most; ++next_run_) {
    if (is_direct(runs_[next_run_])) start(runs_[next_run_]);
  }
  if (run_of_[request] == kNoRun) return std::nullopt;
  // With more files in use than slots, one may find none.
  next_run_ = std::max(next_run_, run_of_[request] + 1);
  Run& run = runs_[run_of_[request]];
  if (run.slot.empty()) return std::nullopt;
  if (run.reading.valid()) run.size = run.reading.get();
  return Fetched{run.begin, run.slot.first(run.size)};
}

}  // namespace hptio
