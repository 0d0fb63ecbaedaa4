// What an emulated kernel asks of the scheduler.
#include <stdint.h>

namespace emulator {

struct Index {
  unsigned x, y, z;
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

// None changes during a call of a kernel.
[[gnu::const]] Index thread();
[[gnu::const]] Index block();
[[gnu::const]] Index threads();
[[gnu::const]] Index blocks();

// Waits for the block. Returns how many of its threads voted.
int meet_block(bool vote, int line);

// These wait for the warp, and return what a lane offered, or a bit for each lane.
uint64_t shuffle(unsigned mask, uint64_t offer, unsigned lane, int line);
unsigned ballot(unsigned mask, bool vote, int line);

}  // namespace emulator
