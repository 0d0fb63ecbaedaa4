// Direct reads for a list of requests, several in flight while the earlier ones are decoded.
#pragma once

#include <future>
#include <map>
#include <vector>

#include "pipeline/files.h"
#include "pipeline/request.h"

namespace hptio {

class ReadAhead {
 public:
  static constexpr size_t kSlotBytes = kMostStoredBytes + 2 * kPage, kMostSlots = 6;
  // The room that lets it do its best. It touches only what it uses.
  static constexpr size_t kRoomBytes = kMostSlots * kSlotBytes + kPage;

  ReadAhead(std::span<const ChunkRequest> requests, MutableBytes room);
  ReadAhead(const ReadAhead&) = delete;
  ~ReadAhead();

  // To be asked for each request in turn. Nothing, if the page cache is to serve it. The bytes
  // fall short where the file does, and are valid until the next call.
  std::optional<Fetched> take(size_t request);

 private:
  // Neighbouring requests, which are read as one.
  struct Run {
    int file;
    Direct direct;
    uint64_t begin, end;
    size_t last_request;
    MutableBytes slot = {};
    std::future<size_t> reading = {};
    size_t size = 0;
  };

  struct File {
    std::optional<DirectFile> direct;
    // The range that was last looked for in the page cache.
    uint64_t begin = 0, end = 0;
    bool is_cached = true;
  };

  bool is_direct(const Run& run);
  void start(Run& run);

  std::map<int, File> files_;
  // After the files, so that every read has ended before they close.
  std::vector<Run> runs_;
  std::vector<size_t> run_of_;
  std::vector<MutableBytes> free_slots_;
  size_t next_run_ = 0, in_flight_ = 0;
};

}  // namespace hptio
