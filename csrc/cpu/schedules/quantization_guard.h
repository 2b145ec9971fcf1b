// Runs the steps of a tile in int16 where the limits of error_budget.h allow it.
#pragma once

#include "error_budget.h"

namespace cw::cpu {

template <class T>
class QuantizationGuard {
 public:
  // `kernels` is null if no panel has a QuantizedPanel.
  QuantizationGuard(const QuantizedKernels<T>* kernels, const KernelParams<T>& params)
      : kernels_(kernels), params_(params) {}

  // Computes the limits for a batch element, whose center must be in `params` already.
  void start(const BatchElement<T>& element, int64_t panel_rows) {
    allows_distances_ = allows_gradients_ = false;
    if (!kernels_) return;
    const Problem& problem = *params_.problem;
    for (const int term : {0, 1, 2}) {
      const Input<T>&a = element.get_input(term == 2), &b = element.get_input(term > 0);
      const bool is_used = params_.center &&
                           is_worth_quantizing(element.get_row_count(), problem.dim, panel_rows) &&
                           (term == 1 || problem.pairing != Pairing::cross_only);
      limits_[term] = is_used ? compute_pair_limits(*kernels_, params_, a, b, panel_rows) : PairLimits{};
      allows_distances_ |= limits_[term].distances.value > 0;
      allows_gradients_ |= limits_[term].gradient_variance > 0 && (a.gradient || b.gradient);
    }
  }

  void quantize_panel(const PackedPanel<T>& panel) const {
    if (kernels_) kernels_->quantize_panel(params_, panel, allows_distances_, allows_gradients_);
  }

  // Returns whether the results are accurate enough. Otherwise the tile must be computed in float32.
  bool try_sum_pairs(const PackedPanel<T>& rows, const PackedPanel<T>& columns, bool needs_derivatives,
                     Tile<T>& tile, double& sum) const {
    if (!allows_distances_) return false;
    const QuantizedPanel<T>&a = *rows.quantized, &b = *columns.quantized;
    if (!a.has_coordinate_pairs || !b.has_coordinate_pairs) return false;
    const PairLimits& limits = get_limits(rows, columns);
    const double variance = a.relative_variance * b.coherence + b.relative_variance * a.coherence;
    // The diagonal tiles predict the outcome, so that few attempts are wasted.
    if (!limits.allows_distances(a.diagonal_sensitivity, variance) ||
        !limits.allows_distances(b.diagonal_sensitivity, variance))
      return false;
    kernels_->sum_pairs(params_, rows, columns, needs_derivatives, tile, sum);
    return limits.allows_distances(tile.sensitivity, variance);
  }

  bool try_add_gradients(const PackedPanel<T>& rows, const PackedPanel<T>& columns, T factor,
                         const Tile<T>& tile) const {
    if (!allows_gradients_ || !rows.quantized->has_row_pairs || !columns.quantized->has_row_pairs)
      return false;
    const double max_variance = get_limits(rows, columns).gradient_variance;
    return max_variance > 0 && kernels_->add_gradients(params_, rows, columns, factor, max_variance, tile);
  }

  void add_deferred_gradient(const PackedPanel<T>& panel) const {
    if (allows_gradients_ && panel.quantized->has_row_pairs) kernels_->add_deferred_gradient(params_, panel);
  }

 private:
  const PairLimits& get_limits(const PackedPanel<T>& rows, const PackedPanel<T>& columns) const {
    return limits_[rows.input->is_y + columns.input->is_y];
  }

  const QuantizedKernels<T>* const kernels_;
  const KernelParams<T>& params_;
  PairLimits limits_[3];  // xx, xy and yy
  bool allows_distances_, allows_gradients_;
};

}  // namespace cw::cpu
