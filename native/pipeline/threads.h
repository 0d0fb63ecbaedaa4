// Threads that wait for a disk. Their owner must be able to do with fewer, or with none.
#pragma once

#include <system_error>
#include <thread>
#include <vector>

namespace hptio {

class Threads {
 public:
  // Starts as many of `count` as the system gives.
  void start(size_t count, auto work) {
    all_.reserve(count);
    try {
      while (all_.size() < count) all_.emplace_back(work);
    } catch (const std::system_error&) {
    }
  }

  bool empty() const { return all_.empty(); }

  void join() {
    for (std::thread& thread : all_) {
      if (thread.joinable()) thread.join();
    }
  }

 private:
  std::vector<std::thread> all_;
};

}  // namespace hptio
