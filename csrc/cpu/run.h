// The entry point of the CPU backend.
#pragma once

#include <chrono>
#include <functional>

#include "kernel_interface.h"

namespace cw::cpu {

struct ThreadPool {
  int thread_count;
  // Calls work() `count` times, on as many threads as are free, and returns when all calls have.
  void (*run)(int count, const std::function<void()>& work);
};

// A long call runs should_stop() on the calling thread once per period, and is interrupted if it returns
// true.
struct InterruptCheck {
  bool (*should_stop)() = nullptr;
  std::chrono::milliseconds period{100};
};

// Runs the task on float32 or float64 input. The result is bitwise reproducible for given kernels and
// pool.thread_count. Returns false if it was interrupted, which leaves the outputs undefined.
bool run(Task task, const Problem& problem, const KernelSet& kernels, const ThreadPool& pool,
         const InterruptCheck& interrupt_check = {});

}  // namespace cw::cpu
