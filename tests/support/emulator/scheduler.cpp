// Runs a block's threads as fibers, and checks each access that they make.
#include "scheduler.h"

#include <link.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

namespace emulator {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kMostGuards = 1 << 16;
// Not a power of two, which would put every stack in the same cache sets.
constexpr size_t kStackBytes = (64 << 10) + 320;

enum class State { kUnborn, kReady, kAtWarp, kAtBlock, kDone };

// The compiler's own jumps save three registers, and unlike `swapcontext` make no system call.
using Context = void* [5];

[[noreturn, gnu::noipa]] void jump(Context to) { __builtin_longjmp(to, 1); }

struct Fiber {
  Context context;
  State state;
  int line;
  uint64_t offer;
};

Launch launch;
unsigned current_thread, current_block, warp_votes;
Fiber fibers[kMostThreads];
alignas(64) char stacks[kMostThreads][kStackBytes];
Context scheduler, abandon;
uint64_t offers[kWarp];
int votes;
char fault[200];
bool running;
Range recent[2];  // Of those that are allowed.

// The kernel's own library, in which the compiler has put a guard after each variable.
Range image, guards[kMostGuards], own_guards[kMostGuards];
unsigned guard_count, own_guard_count;

[[noreturn]] void fail(const char* what, long detail) {
  snprintf(fault, sizeof fault, "%s %ld, in thread %u of block %u", what, detail, current_thread,
           current_block);
  jump(abandon);
}

[[gnu::noipa]] void wait(State state, uint64_t offer, int line) {
  Fiber& self = fibers[current_thread];
  self.state = state, self.offer = offer, self.line = line;
  if (!__builtin_setjmp(self.context)) jump(scheduler);
}

// A fiber serves its thread of every block. Only its start costs a system call.
void live() {
  for (;;) {
    launch.kernel(launch.arguments);
    wait(State::kDone, 0, 0);
  }
}

[[gnu::noipa]] void resume(unsigned thread) {
  current_thread = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (fibers[thread].state != State::kUnborn) jump(fibers[thread].context);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = stacks[thread], .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&start, live, 0);
  setcontext(&start);
}

unsigned in_turn(unsigned i, unsigned count) { return current_block % 2 ? count - 1 - i : i; }

// Until each of its threads is done or waits for the block.
void run_warp(unsigned first) {
  const unsigned lanes = launch.threads - first < kWarp ? launch.threads - first : kWarp;
  for (const Fiber* const warp = fibers + first;;) {
    const Fiber* waiting = nullptr;
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned lane = in_turn(i, lanes);
      if (warp[lane].state != State::kDone) resume(first + lane);
      if (warp[lane].state == State::kAtWarp) waiting = warp + lane;
    }
    if (!waiting) return;
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      if (lane >= lanes || warp[lane].state != State::kAtWarp || warp[lane].line != waiting->line)
        fail("only part of a warp came to the warp operation in line", waiting->line);
      offers[lane] = warp[lane].offer;
      warp_votes = warp_votes >> 1 | offers[lane] << 31;
    }
  }
}

void run_block() {
  const unsigned warps = (launch.threads + kWarp - 1) / kWarp;
  memset(reinterpret_cast<void*>(launch.shared.begin), 0xA5 + current_block,
         launch.shared.end - launch.shared.begin);
  for (;;) {
    for (unsigned i = 0; i < warps; ++i) run_warp(in_turn(i, warps) * kWarp);
    votes = 0;
    for (const Fiber* each = fibers; each < fibers + launch.threads; ++each) {
      if (each->line != fibers->line)
        fail("only part of a block came to the barrier in line", each->line ?: fibers->line);
      votes += each->offer;
    }
    if (fibers->state == State::kDone) break;
  }
  for (unsigned i = 0; i < launch.threads; ++i) fibers[i].state = State::kReady;
}

bool holds(Range range, uintptr_t address, size_t size) {
  return address >= range.begin && address <= range.end && size <= range.end - address;
}

template <class T>
bool is_within(const T& object, uintptr_t address, size_t size) {
  const auto begin = reinterpret_cast<uintptr_t>(&object);
  return holds({begin, begin + sizeof object}, address, size);
}

void check(uintptr_t address, size_t size, const char* what) {
  if (!running || is_within(stacks[current_thread], address, size)) return;
  if (holds(recent[0], address, size) || holds(recent[1], address, size)) return;
  if (holds(image, address, size)) {
    for (const Range* guard = own_guards; guard < own_guards + own_guard_count; ++guard) {
      if (address < guard->end && address + size > guard->begin) fail(what, size);
    }
    return;
  }
  for (int i = 0; i < launch.allowed_count; ++i) {
    if (!holds(launch.allowed[i], address, size)) continue;
    recent[1] = recent[0], recent[0] = launch.allowed[i];
    return;
  }
  fail(what, size);
}

int find_image(dl_phdr_info* library, size_t, void*) {
  image = {library->dlpi_addr, library->dlpi_addr};
  for (const auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum;
       ++part) {
    if (part->p_type == PT_LOAD) image.end = image.begin + part->p_vaddr + part->p_memsz;
  }
  return holds(image, reinterpret_cast<uintptr_t>(launch.kernel), 1);
}

}  // namespace

Index thread() { return {current_thread, 0, 0}; }
Index block() { return {current_block, 0, 0}; }
Index threads() { return {launch.threads, 1, 1}; }
Index blocks() { return {launch.blocks, 1, 1}; }

int meet_block(bool vote, int line) {
  wait(State::kAtBlock, vote, line);
  return votes;
}

uint64_t shuffle(unsigned mask, uint64_t offer, unsigned lane, int line) {
  if (~mask) fail("only whole warps are emulated, but a mask leaves lanes out in line", line);
  wait(State::kAtWarp, offer, line);
  return offers[lane];
}

unsigned ballot(unsigned mask, bool vote, int line) {
  shuffle(mask, vote, 0, line);
  return warp_votes;
}

const char* run(const Launch& asked) {
  launch = asked;
  current_block = 0, recent[0] = recent[1] = {};
  dl_iterate_phdr(find_image, nullptr);
  own_guard_count = 0;
  for (unsigned i = 0; i < guard_count; ++i) {
    if (holds(image, guards[i].begin, 1)) own_guards[own_guard_count++] = guards[i];
  }
  for (Fiber& each : fibers) each.state = State::kUnborn;
  running = true;
  if (__builtin_setjmp(abandon)) return running = false, fault;
  for (; current_block < launch.blocks; ++current_block) run_block();
  return running = false, nullptr;
}

// What the compiler's sanitisers call. The kernel is linked with these, and not with their own.
extern "C" {

#define CHECK(bytes, size, ...)                                                 \
  void __asan_load##bytes##_noabort(uintptr_t at __VA_OPT__(, ) __VA_ARGS__) {  \
    check(at, size, "a read out of bounds, of size");                           \
  }                                                                             \
  void __asan_store##bytes##_noabort(uintptr_t at __VA_OPT__(, ) __VA_ARGS__) { \
    check(at, size, "a write out of bounds, of size");                          \
  }
CHECK(1, 1)
CHECK(2, 2)
CHECK(4, 4)
CHECK(8, 8)
CHECK(16, 16)
CHECK(N, size, size_t size)

struct Variable {
  uintptr_t begin, size, size_with_guard, names[5];
};
void __asan_register_globals(const Variable* all, size_t count) {
  for (; count > 0 && guard_count < kMostGuards; --count, ++all)
    guards[guard_count++] = {all->begin + all->size, all->begin + all->size_with_guard};
}
void __asan_unregister_globals() {}
void __asan_handle_no_return() {}
void __asan_before_dynamic_init() {}
void __asan_after_dynamic_init() {}

struct Place {
  const char* file;
  unsigned line;
};
void __ubsan_handle_type_mismatch_v1(Place* at) { fail("a misaligned access in line", at->line); }
void __ubsan_handle_out_of_bounds(Place* at) { fail("an index out of bounds in line", at->line); }
void __ubsan_handle_divrem_overflow(Place* at) { fail("a division by zero in line", at->line); }
void __ubsan_handle_shift_out_of_bounds(Place* at) { fail("too long a shift in line", at->line); }
}

}  // namespace emulator
