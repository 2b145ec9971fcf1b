// The steps of a tile in int16. Each step bounds the variance of its rounding errors, and declines the tile
// if that exceeds the limit from schedules/error_budget.h. docs/cpu.md derives the bounds.
#pragma once

#include "pair_gradients.h"
#include "pair_sums.h"
#include "quantization.h"

namespace cw::cpu::CW_ISA {

inline void evaluate_samples(const KernelParams<float>& params, const float* const (*pairs)[2],
                             PairSample* samples) {
  const Problem& problem = *params.problem;
  const Coefficients& coefficients = params.coefficients;
  constexpr int L = kLanes<float>;
  for (int first = 0; first < kSampleCount; first += L) {
    // Squared distances: between the rows, from each row to the center, and from the first row to the origin.
    Vec<float> sums[4][L];
    for (int lane = 0; lane < L; ++lane) {
      Vec<float> squares[4] = {};
      for_each_vector<float>(0, problem.dim, [&](int64_t k, int width) CW_INLINE_LAMBDA {
        const Vec<float> a = load_first(pairs[first + lane][0] + k, width),
                         b = load_first(pairs[first + lane][1] + k, width);
        const Vec<float> center = load_first(params.center + k, width);
        const Vec<float> differences[] = {a - b, a - center, b - center, a};
        CW_UNROLL
        for (int index = 0; index < 4; ++index) squares[index] += differences[index] * differences[index];
      });
      for (int index = 0; index < 4; ++index) sums[index][lane] = squares[index];
    }
    DoubleAccumulator<float> squares[4] = {}, values, derivatives, origin_values{}, origin_derivatives{};
    for (int index = 0; index < 4; ++index) squares[index].add(reduce_each<float>(sums[index]));
    evaluate_in_double(problem, coefficients.pair_scale, squares[0], values, derivatives);
    if (problem.pairing == Pairing::one_sample)
      evaluate_in_double(problem, coefficients.origin_scale, squares[3], origin_values, origin_derivatives);
    for (int lane = 0; lane < L; ++lane) {
      const auto get_scaled = [&](int index) {
        return coefficients.pair_scale * squares[index].get_lane(lane);
      };
      samples[first + lane] = {get_scaled(0),
                               {get_scaled(1), get_scaled(2)},
                               values.get_lane(lane),
                               derivatives.get_lane(lane),
                               origin_values.get_lane(lane),
                               coefficients.origin_scale * origin_derivatives.get_lane(lane) *
                                   __builtin_sqrt(squares[3].get_lane(lane))};
    }
  }
}

// Returns 1 plus the Frobenius norm of the cosines between distinct rows, from the panel's products with
// itself. That bounds the largest eigenvalue of the matrix of cosines.
inline double compute_coherence(const KernelParams<float>& params, const PackedPanel<float>& panel,
                                const Tile<float>& products) {
  constexpr int L = kLanes<float>;
  const QuantizedPanel<float>& quantized = *panel.quantized;
  alignas(64) float inverse_norms[kMaxPanelRows<float>];  // of the integer rows
  for (int first = 0; first < panel.row_count; first += L) {
    const Vec<float> squared_norms =
        load(quantized.scaled_squared_norms + first) / float(params.coefficients.pair_scale);
    store(inverse_norms + first, load(quantized.row_steps + first) * Math::rsqrt(squared_norms));
  }
  DoubleAccumulator<float> total{};
  for (int column = 0; column < panel.row_count; column += L) {
    Vec<float> sum{};
    for (int row = 0; row < panel.row_count; ++row) {
      // The diagonal and the padding hold -infinity.
      const Vec<float> product = load(&products.entries[row][column]);
      const Vec<float> scaled = product > -__builtin_inff() ? product * inverse_norms[row] : Vec<float>{};
      sum += scaled * scaled;
    }
    total.add(sum * load(inverse_norms + column) * load(inverse_norms + column));
  }
  return 1 + __builtin_sqrt(total.reduce_sum());
}

inline void quantize_panel(const KernelParams<float>& params, const PackedPanel<float>& panel,
                           bool for_distances, bool for_gradients) {
  QuantizedPanel<float>& quantized = *panel.quantized;
  // With an unpadded stride, the padding lanes of a gradient would be added to other elements.
  const bool is_supported = panel.is_gram_in_range && panel.stride % kLanes<float> == 0;
  quantized.has_coordinate_pairs = is_supported && for_distances;
  quantized.has_row_pairs = is_supported && for_gradients;
  if (quantized.has_row_pairs) {
    quantize_coordinates(params, panel);
    __builtin_memset(quantized.deferred_factors, 0, sizeof quantized.deferred_factors);
    __builtin_memset(quantized.deferred_offsets, 0, count_vectors<float>(params.problem->dim) * kVectorBytes);
  }
  if (!quantized.has_coordinate_pairs) return;
  quantize_rows(params, panel);
  Tile<float> tile;
  fill_distances<Method::quantized>(params.problem->dim, panel, panel, tile);
  quantized.coherence = compute_coherence(params, panel, tile);
  double sum;
  evaluate_tile<Method::quantized>(params, panel, panel, false, tile, sum);
  quantized.diagonal_sensitivity = tile.sensitivity;
}

inline void sum_quantized_pairs(const KernelParams<float>& params, const PackedPanel<float>& rows,
                                const PackedPanel<float>& columns, bool needs_derivatives, Tile<float>& tile,
                                double& sum) {
  fill_distances<Method::quantized>(params.problem->dim, rows, columns, tile);
  evaluate_tile<Method::quantized>(params, rows, columns, needs_derivatives, tile, sum);
}

struct TileStatistics {
  alignas(64) float row_sums[kMaxPanelRows<float>];
  double mean, max, mean_square;
};

CW_INLINE void compute_tile_statistics(const Tile<float>& tile, int row_count, int column_count,
                                       TileStatistics& result) {
  constexpr int L = kLanes<float>, kChains = 4;
  Vec<float> sum{}, maxima[2] = {}, squares[kChains] = {};
  for (int row_offset = 0; row_offset < row_count; row_offset += L) {
    Vec<float> row_sums[L] = {};
    for (int column = 0; column < column_count; column += L) {
      CW_UNROLL
      for (int r = 0; r < L; ++r) {
        const Vec<float> entry = load(&tile.entries[row_offset + r][column]);
        row_sums[r] += entry;
        maxima[r % 2] = max(maxima[r % 2], entry);
        squares[r % kChains] += entry * entry;
      }
    }
    store(result.row_sums + row_offset, reduce_each<float>(row_sums));
    sum += row_sums[0];
  }
  DoubleAccumulator<float> total{}, total_square{};
  total.add(sum);
  for (const auto& square : squares) total_square.add(square);
  result.mean = total.reduce_sum() / (row_count * column_count);
  result.max = reduce_max<float>(max(maxima[0], maxima[1]));
  // A square may have underflowed.
  result.mean_square = total_square.reduce_sum() / (row_count * column_count) + __FLT_MIN__;
}

// With derivative_ij = mean + step * entry_ij, adds factor * sum_i derivative_ij (column_j - row_i) to the
// gradient of each column j. The terms other than the integer product have rank one, and are deferred to the
// flush.
CW_INLINE void add_quantized_column_gradients(int64_t dim, const PackedPanel<float>& rows,
                                              const PackedPanel<float>& columns, double factor, double mean,
                                              double step, const int32_t* entries, const float* column_sums) {
  constexpr int L = kLanes<float>;
  QuantizedPanel<float>& quantized = *columns.quantized;
  for (int column = 0; column < columns.row_count; column += L) {
    float* factors = quantized.deferred_factors + column;
    store(factors, load(factors) + float(factor) * load(column_sums + column));
  }
  for (int64_t k = 0; k < dim; k += L) {
    float* offsets = quantized.deferred_offsets + k;
    store(offsets, load(offsets) - float(factor * mean) * load(rows.quantized->coordinate_sums + k));
  }
  add_column_gradients<Method::quantized>(dim, rows, columns, float(-factor * step), entries, column_sums);
}

inline bool add_quantized_gradients(const KernelParams<float>& params, const PackedPanel<float>& rows,
                                    const PackedPanel<float>& columns, float factor, double max_variance,
                                    const Tile<float>& tile) {
  TileStatistics statistics;
  compute_tile_statistics(tile, rows.row_count, columns.row_count, statistics);
  // The mean is subtracted before rounding, so that the errors of the rows are multiplied only by the
  // deviations. The lower limit keeps 1 / step and factor * step from leaving the range of float32.
  const double range = max(statistics.max - statistics.mean, statistics.mean);
  const float scale =
      float(1 / max(range / kMaxQuantizedDerivative, 1e-36 / min<double>(__builtin_fabs(factor), 1)));
  const double step = 1.0 / scale;
  const double variance = max(statistics.mean_square - statistics.mean * statistics.mean, 0.0);
  double error_variance = 0;
  for (const PackedPanel<float>* panel : {&rows, &columns}) {
    error_variance +=
        get_gradient_variance(step, variance, panel->quantized->scaled_squared_norm_sum, panel->row_count);
  }
  if (!(error_variance <= max_variance)) return false;

  const int offset = int(statistics.mean * scale + 0.5);
  const bool needs_transpose = rows.gradient && &rows != &columns;
  QuantizedTile quantized;
  quantize_tile(tile, rows.row_count, columns.row_count, scale, float(offset),
                hash_bits(rows.quantized->seed) + columns.quantized->seed, needs_transpose, quantized);
  const int64_t dim = params.problem->dim;
  if (columns.gradient)
    add_quantized_column_gradients(dim, rows, columns, factor, offset * step, step, quantized.entries[0],
                                   tile.column_sums);
  if (needs_transpose)
    add_quantized_column_gradients(dim, columns, rows, factor, offset * step, step, quantized.transposed[0],
                                   statistics.row_sums);
  return true;
}

inline void add_deferred_gradient(const KernelParams<float>& params, const PackedPanel<float>& panel) {
  QuantizedPanel<float>& quantized = *panel.quantized;
  const int64_t dim = params.problem->dim, stride = panel.stride;
  const int row_count = panel.row_count;
  float *const offsets = quantized.deferred_offsets, *gradient = panel.gradient;
  const float* centered = panel.centered;
  for (int64_t k = 0; k < dim; ++k, gradient += stride, centered += stride) {
    const float offset = offsets[k];
    offsets[k] = 0;
    for (int row = 0; row < row_count; row += kLanes<float>)
      store(gradient + row,
            load(gradient + row) + (load(quantized.deferred_factors + row) * load(centered + row) + offset));
  }
  __builtin_memset(quantized.deferred_factors, 0, sizeof quantized.deferred_factors);
}

}  // namespace cw::cpu::CW_ISA
