// What an emulated kernel asks of the scheduler.
#include <stdint.h>

namespace emulator {

struct Index {
  unsigned x, y, z;
};

struct Position {
  Index thread, block, threads, blocks;
};

struct Range {
  uintptr_t begin, end;
};

struct Launch {
  unsigned blocks, threads;
  void (*kernel)(void** arguments);
  void** arguments;
  const Range* allowed;
  int allowed_count;
  Range shared;
};

// What went wrong, or null.
const char* run(const Launch& launch);

[[gnu::const]] const Position& position();

// Waits for the block. Returns how many of its threads voted.
int meet_block(bool vote, int line);

// Waits for the warp. Returns what each of its 32 lanes offered.
const uint64_t* meet_warp(unsigned mask, uint64_t offer, int line);

}  // namespace emulator
