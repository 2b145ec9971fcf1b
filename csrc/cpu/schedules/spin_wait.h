// Busy-waiting between the threads of one call.
#pragma once

#include <cstdint>
#include <thread>

namespace cw::cpu {

// Spins until is_ready() returns true. It yields only after many polls, because waits are short unless the
// awaited thread was preempted.
template <class Predicate>
void wait_until(Predicate is_ready) {
  for (int64_t poll_count = 0; !is_ready(); ++poll_count) {
    if (poll_count > 10000) std::this_thread::yield();
  }
}

}  // namespace cw::cpu
