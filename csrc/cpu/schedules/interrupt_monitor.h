// Lets the caller stop a long call, as on Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "../run.h"

namespace cw::cpu {

// Runs an InterruptCheck on the thread that created the monitor, as Python requires for its signal handlers,
// and passes the result on to the other threads.
class InterruptMonitor {
 public:
  explicit InterruptMonitor(const InterruptCheck& check) : check_(check) {}

  bool is_interrupted() const { return is_interrupted_.load(std::memory_order_relaxed); }
  bool is_calling_thread() const { return std::this_thread::get_id() == calling_thread_; }

  // Returns whether the call must stop. `work` counts the operand bytes since this thread's last poll, so
  // that short work items need not read the clock.
  bool poll(double work) {
    if (is_interrupted()) return true;
    if (!check_.should_stop || !is_calling_thread() || (pending_work_ += work) < kWorkPerClockRead)
      return false;
    pending_work_ = 0;
    const Clock::time_point now = Clock::now();
    if (last_check_ == Clock::time_point{}) last_check_ = now;
    if (now - last_check_ < check_.period) return false;
    last_check_ = now;
    if (check_.should_stop()) is_interrupted_.store(true, std::memory_order_relaxed);
    return is_interrupted();
  }

  static constexpr double kWorkPerClockRead = 1e7;

 private:
  using Clock = std::chrono::steady_clock;

  const InterruptCheck check_;
  const std::thread::id calling_thread_ = std::this_thread::get_id();
  std::atomic<bool> is_interrupted_{false};
  // Only the calling thread uses these, so they have their own cache line.
  alignas(64) double pending_work_ = 0;
  Clock::time_point last_check_;
};

}  // namespace cw::cpu
