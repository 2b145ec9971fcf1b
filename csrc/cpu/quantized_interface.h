// The part of kernel_interface.h for tiles whose matrix products run in int16.
#pragma once

#include "kernel_interface.h"

namespace cw::cpu {

// The magnitudes after scaling. Rounding changes each element by less than 1, so by the Cauchy-Schwarz
// inequality every sum of products fits in int32:
//
//   distances, over the 2 kDepth coordinates of a pass: (kMaxQuantizedRowNorm + sqrt(2 kDepth))^2 < 2^31
//   gradients, over 64 rows: 8 (kMaxQuantizedDerivative + 2) (kMaxQuantizedCoordinateNorm + 8) < 2^31
constexpr float kMaxQuantizedRowNorm = 46300, kMaxQuantizedCoordinateNorm = 16370,
                kMaxQuantizedDerivative = 16380;

// Returns whether the input is large enough for quantization to cost less than it saves.
CW_INLINE bool is_worth_quantizing(int64_t row_count, int64_t dim, int64_t panel_rows) {
  return row_count >= 200 && dim >= 16 && row_count * dim >= 24000 && panel_rows >= 32;
}

// The largest variance of stochastic rounding, in squared steps.
constexpr double kRoundingVariance = 0.25;

// The centered rows of a panel, rounded twice: a product needs one scale along the dimension that it sums
// over.
template <class T>
struct alignas(64) QuantizedPanel {
  T row_steps[kMaxPanelRows<T>];             // the value of one integer step in coordinate_pairs
  T scaled_squared_norms[kMaxPanelRows<T>];  // pair_scale |centered row|^2
  // The gradient of row i still lacks deferred_factors[i] * centered row + deferred_offsets.
  T deferred_factors[kMaxPanelRows<T>];
  uint32_t seed;
  bool has_coordinate_pairs, has_row_pairs;

  // For distances.
  int32_t* coordinate_pairs;  // [dim / 2][stride]: coordinates 2 k and 2 k + 1 of one row
  double relative_variance;   // bounds the variance of an element's error, over the squared norm of its row
  double coherence;           // from 1 if the rows are orthogonal to 64 if they are parallel
  double max_scaled_squared_norm;
  Sensitivity diagonal_sensitivity;  // of the panel's tile with itself

  // For gradients. The arrays of T are [dim], padded to whole vectors.
  int32_t* row_pairs;  // [dim][row_pair_stride]: the same lane of vectors 2 v and 2 v + 1 of the rows
  int row_pair_stride;
  T *coordinate_steps, *coordinate_sums, *deferred_offsets;
  double scaled_squared_norm_sum;
};

// Returns the variance that one pair of a tile adds to a gradient, in units of coefficient^2 pair_scale. The
// derivatives have the given variance and are rounded to multiples of `step`, and they multiply a panel.
CW_INLINE double get_gradient_variance(double step, double derivative_variance,
                                       double scaled_squared_norm_sum, int row_count) {
  constexpr double kRelativeStep = 1.0 / kMaxQuantizedCoordinateNorm;
  return kRoundingVariance * scaled_squared_norm_sum *
         (step * step / row_count + derivative_variance * kRelativeStep * kRelativeStep);
}

constexpr int kSampleCount = 64;

// One pair of rows, without their weights. Norms are those of the centered rows.
struct PairSample {
  double scaled_squared_distance, scaled_squared_norms[2], value, derivative;
  double origin_value, origin_gradient_norm;  // of the first row, without Coefficients::origin
};

template <class T>
struct QuantizedKernels {
  // Evaluates kSampleCount pairs of rows.
  void (*evaluate_samples)(const KernelParams<T>& params, const T* const (*pairs)[2], PairSample* samples);

  // Fills panel.quantized from the packed panel, for either use or both.
  void (*quantize_panel)(const KernelParams<T>& params, const PackedPanel<T>& panel, bool for_distances,
                         bool for_gradients);

  // Like PanelKernels::sum_pairs with Method::gram, but it fills tile.sensitivity instead of returning a
  // check.
  void (*sum_pairs)(const KernelParams<T>& params, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                    bool needs_derivatives, Tile<T>& tile, double& sum);

  // Like PanelKernels::add_gradients with Method::gram. Returns false and adds nothing if the sum of
  // get_gradient_variance for the two panels exceeds max_variance.
  bool (*add_gradients)(const KernelParams<T>& params, const PackedPanel<T>& rows,
                        const PackedPanel<T>& columns, T factor, double max_variance, const Tile<T>& tile);

  // Completes panel.gradient before a flush.
  void (*add_deferred_gradient)(const KernelParams<T>& params, const PackedPanel<T>& panel);
};

}  // namespace cw::cpu
