#pragma once

#include <memory>

namespace hptio {

// Left uninitialised, so that a thread pays only for the pages that it uses.
template <class Buffers>
Buffers& of_this_thread() {
  thread_local const std::unique_ptr<Buffers> mine(new Buffers);
  return *mine;
}

}  // namespace hptio
