// Detects float32 Gram products whose rounding errors do not average out.
//
// The cancellation check relies on errors of random sign. With discrete data, a dot product adds many equal
// terms, which all round the same way, and every pair has the same error. This check measures that bias on a
// few rows of the tile.
#pragma once

#include "arguments.h"

namespace cw::cpu::CW_ISA {

// Returns t from direct differences, for the given rows and one vector of columns.
template <int R>
CW_INLINE void compute_direct_arguments(const KernelParams<float>& params, const PackedPanel<float>& rows,
                                        const int (&indices)[R], const PackedPanel<float>& columns,
                                        int column, Vec<float> (&t)[R]) {
  constexpr int kShortDepth = 16;  // too short for a bias of its own
  const int64_t dim = params.problem->dim;
  DoubleAccumulator<float> totals[R] = {};
  for (int64_t begin = 0; begin < dim; begin += kShortDepth) {
    Vec<float> sums[R] = {};
    for (int64_t k = begin; k < min(begin + kShortDepth, dim); ++k) {
      const Vec<float> column_data = load(columns.centered + k * columns.stride + column);
      CW_UNROLL
      for (int r = 0; r < R; ++r) {
        const Vec<float> difference = column_data - rows.centered[k * rows.stride + indices[r]];
        sums[r] += difference * difference;
      }
    }
    CW_UNROLL
    for (int r = 0; r < R; ++r) totals[r].add(sums[r]);
  }
  for (int r = 0; r < R; ++r)
    t[r] = totals[r].round_to_vector() * float(params.coefficients.pair_scale) +
           float(get_offset(params.problem->radial_function));
}

// Returns whether the sampled rows of a tile of Gram products are free of a bias that matters to the value.
template <RadialFunctionKind Kind>
bool passes_bias_check(const KernelParams<float>& params, const PackedPanel<float>& rows,
                       const PackedPanel<float>& columns, const Tile<float>& tile) {
  constexpr int L = kLanes<float>, R = 4;
  // The largest relative error of a sum of equal terms, per term, and the part of the value's tolerance for a
  // bias.
  constexpr double kErrorPerTerm = 2e-8, kMaxBias = 3e-7;
  // The odd stride and the offset keep periodic data from hiding between the rows.
  const unsigned offset = (rows.row_offset + columns.row_offset) / kMaxPanelRows<float> * 5;
  int indices[R];
  for (int r = 0; r < R; ++r) indices[r] = (offset + r * (rows.row_count / R | 1)) % rows.row_count;

  // An error e of t changes the value by e * slope.
  Vec<float> t[kMaxPanelRows<float> / L][R], slopes[kMaxPanelRows<float> / L][R], magnitudes{}, dots{};
  ArgumentBuilder<Method::gram, float> arguments(params, rows);
  for (int column = 0, v = 0; column < columns.row_count; column += L, ++v) {
    arguments.start_column(columns, column);
    Vec<float> values[R];
    CW_UNROLL
    for (int r = 0; r < R; ++r) t[v][r] = arguments(indices[r], load(&tile.entries[indices[r]][column]));
    evaluate_radial_function<Kind, Math>(params.parameters, t[v], values, slopes[v]);
    CW_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<float> weights = rows.weights[indices[r]] * load(columns.weights + column);
      const Vec<float> dot =
          load(columns.scaled_squared_norms + column) + rows.scaled_squared_norms[indices[r]] - t[v][r];
      slopes[v][r] *= 0.5f * weights;
      // The second term is the exponent of an exponential, and less than the value for the other functions.
      magnitudes += weights * max(values[r], -values[r]) + slopes[v][r] * t[v][r];
      dots += slopes[v][r] * max(dot, -dot);
    }
  }
  const double max_error = kMaxBias * reduce_sum<float>(magnitudes);
  // Small dot products cannot have a large error. The factor allows for the worst case being rare.
  if (kErrorPerTerm * min<int64_t>(params.problem->dim, kDepth) * reduce_sum<float>(dots) <= 2 * max_error)
    return true;

  Vec<float> errors{};
  for (int column = 0, v = 0; column < columns.row_count; column += L, ++v) {
    Vec<float> direct_t[R];
    compute_direct_arguments(params, rows, indices, columns, column, direct_t);
    for (int r = 0; r < R; ++r) errors += slopes[v][r] * (t[v][r] - direct_t[r]);
  }
  return __builtin_fabs(reduce_sum<float>(errors)) <= max_error;
}

}  // namespace cw::cpu::CW_ISA
