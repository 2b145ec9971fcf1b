// The split-K schedule, for few rows with many coordinates: threads partition the coordinates, not the pairs.
//
// Threads claim splits from a counter and accumulate their squared distances. The thread that completes the
// last split evaluates the radial function. Each thread then writes the gradients of its own splits, which
// are still in its cache. No thread waits until all splits are claimed, so the schedule completes with any
// number of threads. The interface is that of RoundRobinScheduler.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "../kernel_interface.h"
#include "aligned_buffer.h"
#include "batch_element.h"
#include "interrupt_monitor.h"
#include "spin_wait.h"

namespace cw::cpu {

inline bool should_use_split_k(const Problem& problem) {
  const int64_t row_count = problem.x_row_count + problem.y_row_count;
  // Split-K has a fixed cost per pair, which only a large dim amortizes.
  return row_count <= kMaxSplitKRows && problem.dim >= 32 + row_count * row_count / 6;
}

template <class T>
class SplitKScheduler {
 public:
  SplitKScheduler(Task, const Problem& problem, const SplitKKernels<T>& kernels, int thread_count,
                  InterruptMonitor& monitor)
      : problem_(problem),
        monitor_(monitor),
        kernels_(kernels),
        element_(problem),
        split_count_(std::min<int64_t>({thread_count * divide_up(problem.dim, thread_count * kMaxSplitDim),
                                        divide_up(problem.dim, kGrainSize), kMaxSplits})),
        squares_(allocate_aligned<SquaredDistances>(split_count_)),
        previous_split_(split_count_) {
    params_.problem = &problem;
    std::fill_n(params_.weights, kMaxSplitKRows, T(0));
  }

  void start(int64_t batch_index) {
    element_.select(batch_index);
    params_.coefficients = element_.get_coefficients();
    params_.x_row_count = element_.get_input(false).row_count;
    params_.row_count = 0;
    for (const bool is_y : {false, true}) {
      const Input<T>& input = element_.get_input(is_y);
      for (int row = 0; row < input.row_count; ++row, ++params_.row_count) {
        const int64_t offset = input.get_row_index(row) * problem_.dim;
        params_.source[params_.row_count] = input.rows + offset;
        params_.result[params_.row_count] = input.gradient ? input.gradient + offset : nullptr;
        params_.weights[params_.row_count] = input.get_weight(row);
      }
    }
    value_ = 0;
    for (auto* counter : {&next_split_, &completed_steps_}) counter->store(0, std::memory_order_relaxed);
  }

  void run_worker() {
    if (params_.row_count == 0) return;
    const double split_work =
        1.0 * sizeof(T) * params_.row_count * params_.row_count * problem_.dim / split_count_;
    int claimed = -1;
    for (int split; (split = next_split_.fetch_add(1, std::memory_order_relaxed)) < split_count_;
         claimed = split) {
      if (monitor_.poll(split_work)) return;
      previous_split_[split] = claimed;
      kernels_.accumulate_distances(params_, get_split_offset(split), get_split_offset(split + 1),
                                    squares_[split]);
      if (completed_steps_.fetch_add(1, std::memory_order_acq_rel) == split_count_ - 1) {
        value_ = kernels_.evaluate_pairs(params_, squares_.get(), split_count_);
        completed_steps_.store(split_count_ + 1, std::memory_order_release);
      }
    }
    if (claimed < 0 || !(problem_.buffers.grad_x || problem_.buffers.grad_y)) return;
    wait_until([&] {
      return completed_steps_.load(std::memory_order_acquire) > split_count_ || monitor_.is_interrupted();
    });
    for (; claimed >= 0 && !monitor_.poll(split_work); claimed = previous_split_[claimed])
      kernels_.write_gradients(params_, get_split_offset(claimed), get_split_offset(claimed + 1));
  }

  void run_single_threaded() { run_worker(); }

  double get_value() const { return value_ + params_.coefficients.constant; }

 private:
  // A multiple of every instruction set's slab width.
  static constexpr int64_t kGrainSize = 48;
  // Longer splits would delay an interrupt.
  static constexpr int64_t kMaxSplitDim = 1 << 16;
  // Bounds the memory, and the time that one thread takes to add up the splits.
  static constexpr int64_t kMaxSplits = 32;

  int64_t get_split_offset(int split) const {
    return std::min(divide_up(problem_.dim, kGrainSize) * split / split_count_ * kGrainSize, problem_.dim);
  }

  const Problem& problem_;
  InterruptMonitor& monitor_;
  const SplitKKernels<T>& kernels_;
  BatchElement<T> element_;
  const int split_count_;
  AlignedBuffer<SquaredDistances> squares_;
  std::vector<int> previous_split_;  // the split that the same thread claimed before, or -1
  SplitKParams<T> params_;
  double value_;
  alignas(64) std::atomic<int> next_split_, completed_steps_;
};

}  // namespace cw::cpu
