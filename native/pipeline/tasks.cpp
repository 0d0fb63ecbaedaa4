#include "pipeline/tasks.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "pipeline/files.h"

namespace hptio {
namespace {

constexpr size_t kMinTaskBytes = 1 << 20, kMaxGap = 32 << 10, kProbedBytes = 16 << 20;
// A task's reads are made one after another, and it cannot start before the last has ended.
constexpr size_t kEnoughBufferBytes = 2 << 20, kEnoughReads = 8;

bool lies_in(Bytes part, Bytes whole) {
  const auto distance =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(whole.data());
  return distance < whole.size();
}

// Decides which requests to read directly. It probes the page cache once for many requests.
class DirectReadChooser {
 public:
  bool is_direct(const ChunkRequest& request) {
    if (request.size == 0 || request.direct == Direct::kNever) return false;
    const auto [file, is_unknown] = in_memory_.try_emplace(request.file);
    if (is_unknown) file->second = is_in_memory(request.file);
    if (file->second || request.direct == Direct::kAlways) return !file->second;
    const auto [found, is_new] = cached_.try_emplace({request.file, request.offset / kProbedBytes});
    if (is_new) found->second = is_cached(request.file, request.offset, kProbedBytes);
    return !found->second;
  }

 private:
  std::map<int, bool> in_memory_;
  std::map<std::pair<int, uint64_t>, bool> cached_;
};

// Extends one of the task's direct reads to cover a request, or adds one, unless that would exceed
// `ring_bytes`.
void add_read(Task& task, const ChunkRequest& request, size_t ring_bytes) {
  const uint64_t end = request.offset + request.size;
  if (task.ring_bytes() + request.size + kMaxGap + 2 * kPage > ring_bytes) return;
  for (DirectRead& read : task.reads) {
    if (read.file == request.file && request.offset >= read.begin &&
        request.offset <= read.end + kMaxGap) {
      read.end = std::max(read.end, end);
      return;
    }
  }
  task.reads.push_back({request.file, request.offset - request.offset % kPage, end});
}

}  // namespace

std::vector<Task> group_by_output(std::span<const ChunkRequest> requests) {
  std::vector<Task> groups;
  for (size_t end = requests.size(), first; end > 0; end = first) {
    const Bytes out = requests[end - 1].out;
    for (first = end - 1; first > 0 && lies_in(requests[first - 1].out, out);) --first;
    groups.push_back({first, end, out.size()});
  }
  std::ranges::reverse(groups);
  return groups;
}

size_t Task::ring_bytes() const {
  size_t sum = 0;
  for (const DirectRead& read : reads) sum += read.ring_bytes();
  return sum;
}

std::vector<Task> cut_into_tasks(std::span<const ChunkRequest> requests, TaskSizes sizes) {
  const std::vector<Task> groups = group_by_output(requests);
  size_t left = 0;
  for (const Task& group : groups) left += group.bytes;
  DirectReadChooser chooser;
  std::vector<Task> tasks;
  const auto is_full = [&](const Task& task) {
    const size_t share = std::max(kMinTaskBytes, left / (2 * sizes.threads));
    return task.bytes >= std::min(sizes.bytes, share) || task.reads.size() >= kEnoughReads ||
           task.ring_bytes() >= kEnoughBufferBytes;
  };
  for (const Task& group : groups) {
    if (tasks.empty() || is_full(tasks.back())) tasks.push_back({group.first, group.first});
    Task& task = tasks.back();
    for (; task.end < group.end; ++task.end) {
      const ChunkRequest& request = requests[task.end];
      if (sizes.ring_bytes && chooser.is_direct(request)) add_read(task, request, sizes.ring_bytes);
    }
    task.bytes += group.bytes;
    left -= group.bytes;
  }
  return tasks;
}

}  // namespace hptio
