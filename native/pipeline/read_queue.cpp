#include "pipeline/read_queue.h"

#ifdef __linux__

#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <ctime>

namespace hptio {
namespace {

// Destroying a context takes tens of milliseconds, so they are kept. No lock, for a fork's sake.
std::atomic<aio_context_t> spare_contexts[256];

aio_context_t take_context() {
  for (std::atomic<aio_context_t>& spare : spare_contexts) {
    const aio_context_t context = spare ? spare.exchange(0) : 0;
    // After a fork, those of the parent are void.
    timespec no_time = {};
    if (context && syscall(SYS_io_getevents, context, 0L, 0L, nullptr, &no_time) == 0)
      return context;
  }
  aio_context_t context = 0;
  return syscall(SYS_io_setup, ReadQueue::kMostReads, &context) == 0 ? context : 0;
}

void give_back(aio_context_t context) {
  for (std::atomic<aio_context_t>& spare : spare_contexts) {
    if (aio_context_t none = 0; spare.compare_exchange_strong(none, context)) return;
  }
  syscall(SYS_io_destroy, context);
}

}  // namespace

ReadQueue::~ReadQueue() {
  while (under_way_ > 0) collect();
  if (context_.value_or(0)) give_back(*context_);
}

bool ReadQueue::start(int file, uint64_t offset, MutableBytes out) {
  if (!context_) context_ = take_context();
  iocb request = {}, *requests[] = {&request};
  request.aio_lio_opcode = IOCB_CMD_PREAD;
  request.aio_fildes = file;
  request.aio_offset = static_cast<int64_t>(offset);
  request.aio_buf = request.aio_data = reinterpret_cast<uintptr_t>(out.data());
  request.aio_nbytes = out.size();
  if (file < 0 || !*context_ || syscall(SYS_io_submit, *context_, 1L, requests) != 1) return false;
  ++under_way_;
  return true;
}

size_t ReadQueue::wait(MutableBytes out) {
  const uint64_t key = reinterpret_cast<uintptr_t>(out.data());
  while (!ended_.contains(key) && under_way_ > 0) collect();
  const auto found = ended_.extract(key);
  return found ? found.mapped() : 0;
}

void ReadQueue::collect() {
  io_event events[kMostReads];
  const long count = syscall(SYS_io_getevents, *context_, 1L, kMostReads, events, nullptr);
  if (count < 0 && errno != EINTR) {
    // This waits for the reads too, and so leaves their buffers free for plain ones.
    syscall(SYS_io_destroy, *context_);
    context_ = under_way_ = 0;
  }
  for (long i = 0; i < count; ++i, --under_way_)
    ended_[events[i].data] = std::max<int64_t>(events[i].res, 0);
}

}  // namespace hptio

#else

hptio::ReadQueue::~ReadQueue() = default;
bool hptio::ReadQueue::start(int, uint64_t, MutableBytes) { return false; }
size_t hptio::ReadQueue::wait(MutableBytes) { return 0; }

#endif
