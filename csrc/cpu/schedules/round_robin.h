// The round-robin schedule of the block pairs of one batch element.
//
// A tile adds to the gradients of both its panels, so two threads must never write to the same block. Round 0
// packs the blocks, and round r pairs block i with block (r - 1 - i) mod block_count. Threads claim work
// items in that order from one counter, and wait only until both blocks have completed the previous round.
// Each gradient is therefore summed in a fixed order, with no barrier and no per-thread copy. The earliest
// incomplete work item never waits, so the schedule completes with any number of threads.
#pragma once

#include <cmath>

#include "interrupt_monitor.h"
#include "quantization_guard.h"
#include "spin_wait.h"
#include "workspace.h"

namespace cw::cpu {

template <class T>
class RoundRobinScheduler {
 public:
  RoundRobinScheduler(Task task, const Problem& problem, const PanelKernels<T>& kernels, int thread_count,
                      InterruptMonitor& monitor)
      : problem_(problem),
        monitor_(monitor),
        kernels_(kernels),
        element_(problem),
        workspace_(task, problem, kernels.lane_count, kernels.quantized, thread_count),
        params_{&problem, problem.parameters.cast<T>(), {}, false, nullptr, workspace_.get_tangent_center()},
        guard_(workspace_.is_quantized() ? kernels.quantized : nullptr, params_),
        blocks_(workspace_.get_blocks()),
        round_count_(blocks_.size()),
        // Summing in two levels keeps float32 gradients from drifting over thousands of tiles.
        rounds_per_flush_(std::max<int64_t>(64 / workspace_.get_block_panels(), std::sqrt(round_count_))) {}

  void start(int64_t batch_index) {
    element_.select(batch_index);
    workspace_.assign_rows(element_);
    params_.coefficients = element_.get_coefficients();
    params_.has_weights = element_.has_weights();
    for (auto& block : blocks_) block.completed_rounds.store(0, std::memory_order_relaxed);
    next_work_item_.store(0, std::memory_order_relaxed);
    choose_center();
    guard_.start(element_, workspace_.get_panel_rows());
  }

  // Processes work items until none is left or the call is interrupted. Every thread calls it. A claimed item
  // is always completed, because other threads may wait for it.
  void run_worker() {
    const int64_t count = blocks_.size();
    const double block_rows = workspace_.get_block_panels() * workspace_.get_panel_rows();
    while (!monitor_.poll(sizeof(T) * block_rows * block_rows * (problem_.dim + 16))) {
      const int64_t work_item = next_work_item_.fetch_add(1, std::memory_order_relaxed);
      if (work_item >= count * (round_count_ + 1)) return;
      const int64_t round = work_item / count, i = work_item % count, j = (round - 1 - i + count) % count;
      if (round == 0) {
        pack_block(blocks_[i]);
      } else if (i <= j) {
        process_block_pair(blocks_[i], blocks_[j], round);
      }
    }
  }

  // Like run_worker, for a single thread. It avoids the atomic counter, which would dominate a tiny input.
  void run_single_threaded() {
    if (blocks_.size() > 1) return run_worker();
    pack_block(blocks_[0]);
    process_block_pair(blocks_[0], blocks_[0], 1);
  }

  double get_value() const {
    double sum = 0;
    for (const auto& block : blocks_) sum += block.sum;
    return sum + params_.coefficients.constant;
  }

 private:
  void choose_center() {
    const int64_t row_count = element_.get_row_count(), count = std::min<int64_t>(row_count, kCenterRowCount);
    params_.center = row_count > 0 ? workspace_.get_center() : nullptr;
    if (!params_.center) return;
    const T* center_rows[kCenterRowCount];
    const auto select_center = [&](bool is_tangent, T* center) {
      for (int64_t i = 0; i < count; ++i)
        center_rows[i] = element_.get_row((2 * i + 1) * row_count / (2 * count), is_tangent);
      kernels_.compute_center(problem_.dim, center_rows, count, center);
    };
    if (params_.tangent_center) select_center(true, params_.tangent_center);
    select_center(false, params_.center);
    // Skip the cancellation pre-check if row_count <= 2 * kMaxPanelRows: it costs more than a failed Gram
    // tile.
    if (row_count > 2 * kMaxPanelRows<T> && kernels_.should_skip_gram(params_, center_rows, count))
      params_.center = nullptr;
  }

  static void wait_for_rounds(const Block<T>& a, const Block<T>& b, int64_t rounds) {
    for (const Block<T>* block : {&a, &b}) {
      wait_until([&] { return block->completed_rounds.load(std::memory_order_acquire) >= rounds; });
    }
  }

  void pack_block(Block<T>& block) {
    block.sum = 0;
    for (auto& panel : block) {
      block.sum += kernels_.pack_panel(params_, panel);
      guard_.quantize_panel(panel);
    }
    block.are_gradients_initialized = false;
    block.uncentered_state.store(params_.center ? PackState::missing : PackState::packed,
                                 std::memory_order_relaxed);
    block.completed_rounds.store(1, std::memory_order_release);
  }

  // Packs the uncentered rows on first use. Any thread may do so in any round, as they are read-only
  // afterwards.
  void ensure_uncentered_packed(Block<T>& block) {
    PackState state = block.uncentered_state.load(std::memory_order_acquire);
    if (state == PackState::missing &&
        block.uncentered_state.compare_exchange_strong(state, PackState::in_progress)) {
      for (const auto& panel : block) kernels_.pack_uncentered(params_, panel);
      block.uncentered_state.store(PackState::packed, std::memory_order_release);
    }
    wait_until([&] { return block.uncentered_state.load(std::memory_order_acquire) == PackState::packed; });
  }

  // Zeroes the block's gradients on first use, so that they are in the cache of the thread that adds to them.
  void initialize_gradients(Block<T>& block) {
    if (block.are_gradients_initialized || !block.first->gradient) return;
    for (const auto& panel : block) std::fill_n(panel.gradient, workspace_.count_elements(panel), T(0));
    block.are_gradients_initialized = true;
  }

  void process_block_pair(Block<T>& a, Block<T>& b, int64_t round) {
    const bool is_cross = a.is_y != b.is_y;
    const double sum = is_cross || problem_.pairing != Pairing::cross_only ? sum_tiles(a, b, round) : 0;
    wait_for_rounds(a, b, round);
    a.sum += sum;
    finish_round(a, round);
    if (&a != &b) finish_round(b, round);
  }

  double sum_tiles(Block<T>& a, Block<T>& b, int64_t round) {
    const Coefficients& coefficients = params_.coefficients;
    // A tile of xx or yy also stands for its transpose.
    const double coefficient =
        a.is_y != b.is_y ? coefficients.xy : 2 * (a.is_y ? coefficients.yy : coefficients.xx);
    const bool needs_derivatives = a.first->gradient || b.first->gradient;
    // Exponential backoff: data that fails the cancellation check once tends to fail it throughout, so each
    // failure doubles the number of tiles that skip the Gram attempt.
    int remaining_direct_tiles = 0, backoff = 1;
    double total = 0;
    Tiles<T> tiles;
    wait_for_rounds(a, b, 1);
    for (const auto& rows : a) {
      for (const PackedPanel<T>* columns = &a == &b ? &rows : b.first; columns != b.last; ++columns) {
        double sum;
        Method method = Method::direct;
        if (remaining_direct_tiles > 0) {
          --remaining_direct_tiles;
        } else if (guard_.try_sum_pairs(rows, *columns, needs_derivatives, tiles.derivatives, sum) ||
                   kernels_.sum_pairs(params_, rows, *columns, Method::gram, needs_derivatives, tiles, sum)) {
          method = Method::gram;
          backoff = 1;
        } else {
          remaining_direct_tiles = backoff *= 2;
        }
        if (method == Method::direct) {
          ensure_uncentered_packed(a);
          ensure_uncentered_packed(b);
          kernels_.sum_pairs(params_, rows, *columns, method, needs_derivatives, tiles, sum);
        }
        total += &rows == columns ? sum / 2 : sum;
        if (!needs_derivatives) continue;
        wait_for_rounds(a, b, round);
        initialize_gradients(a);
        initialize_gradients(b);
        const T factor = T(-coefficient * coefficients.pair_scale);
        if (method == Method::direct || !guard_.try_add_gradients(rows, *columns, factor, tiles.derivatives))
          kernels_.add_gradients(params_, rows, *columns, method, factor, tiles);
      }
    }
    return coefficient * total;
  }

  void finish_round(Block<T>& block, int64_t round) {
    if (block.first->gradient && (round == round_count_ || round % rounds_per_flush_ == 0)) {
      initialize_gradients(block);
      for (const auto& panel : block) {
        guard_.add_deferred_gradient(panel);
        kernels_.flush_gradient(params_, panel, round <= rounds_per_flush_);
      }
      block.are_gradients_initialized = false;
    }
    block.completed_rounds.store(round + 1, std::memory_order_release);
  }

  const Problem& problem_;
  InterruptMonitor& monitor_;
  const PanelKernels<T>& kernels_;
  BatchElement<T> element_;
  Workspace<T> workspace_;
  KernelParams<T> params_;
  QuantizationGuard<T> guard_;
  std::vector<Block<T>>& blocks_;
  const int64_t round_count_, rounds_per_flush_;
  alignas(64) std::atomic<int64_t> next_work_item_;
};

}  // namespace cw::cpu
