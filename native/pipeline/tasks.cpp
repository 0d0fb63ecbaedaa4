#include "pipeline/tasks.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "pipeline/files.h"

namespace hptio {
namespace {

constexpr size_t kLeastTaskBytes = 1 << 20, kMostGap = 32 << 10, kProbedBytes = 16 << 20;
// A task's reads are made one after another, and it cannot start before the last has ended.
constexpr size_t kEnoughRoom = 2 << 20, kEnoughReads = 8;

bool lies_in(Bytes part, Bytes whole) {
  const auto distance =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(whole.data());
  return distance < whole.size();
}

// Looks at the page cache once for many requests.
class Router {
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

void add_read(Task& task, const ChunkRequest& request, size_t room) {
  const uint64_t end = request.offset + request.size;
  if (task.room() + request.size + kMostGap + 2 * kPage > room) return;
  for (DirectRead& read : task.reads) {
    if (read.file == request.file && request.offset >= read.begin &&
        request.offset <= read.end + kMostGap) {
      read.end = std::max(read.end, end);
      return;
    }
  }
  task.reads.push_back({request.file, request.offset - request.offset % kPage, end});
}

}  // namespace

std::vector<Task> inseparable(std::span<const ChunkRequest> requests) {
  std::vector<Task> groups;
  for (size_t end = requests.size(), first; end > 0; end = first) {
    const Bytes out = requests[end - 1].out;
    for (first = end - 1; first > 0 && lies_in(requests[first - 1].out, out);) --first;
    groups.push_back({first, end, out.size()});
  }
  std::ranges::reverse(groups);
  return groups;
}

size_t Task::room() const {
  size_t sum = 0;
  for (const DirectRead& read : reads) sum += read.room();
  return sum;
}

std::vector<Task> cut_into_tasks(std::span<const ChunkRequest> requests, TaskSizes sizes) {
  const std::vector<Task> groups = inseparable(requests);
  size_t left = 0;
  for (const Task& group : groups) left += group.bytes;
  Router router;
  std::vector<Task> tasks;
  const auto is_full = [&](const Task& task) {
    const size_t share = std::max(kLeastTaskBytes, left / (2 * sizes.threads));
    return task.bytes >= std::min(sizes.bytes, share) || task.reads.size() >= kEnoughReads ||
           task.room() >= kEnoughRoom;
  };
  for (const Task& group : groups) {
    if (tasks.empty() || is_full(tasks.back())) tasks.push_back({group.first, group.first});
    Task& task = tasks.back();
    for (; task.end < group.end; ++task.end) {
      const ChunkRequest& request = requests[task.end];
      if (sizes.room && router.is_direct(request)) add_read(task, request, sizes.room);
    }
    task.bytes += group.bytes;
    left -= group.bytes;
  }
  return tasks;
}

}  // namespace hptio
