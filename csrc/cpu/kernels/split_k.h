// The kernels of the split-K schedule. They read the input in place, with vectors along the coordinates: with
// few rows, panels would spend most of their time on packing and leave lanes empty. Distances always use
// direct differences. Gradients use the Gram form if those distances show that it would not cancel.
#pragma once

#include "packing.h"
#include "register_blocks.h"

namespace cw::cpu::CW_ISA {

// Vectors that are summed in T before the sum is flushed to a double.
constexpr int kSplitKDepth = 64;

// Adds to the squared distances between R rows from row_offset and C rows from column_offset. Padding rows
// repeat the last row.
template <int R, int C, class T>
CW_INLINE void add_distance_block(const SplitKParams<T>& params, int row_offset, int column_offset,
                                  int64_t begin, int64_t end, SquaredDistances& squares) {
  const T *first[R], *second[C];
  for (int r = 0; r < R; ++r) first[r] = params.source[min(row_offset + r, params.row_count - 1)];
  for (int c = 0; c < C; ++c) second[c] = params.source[min(column_offset + c, params.row_count - 1)];
  Vec<T> sums[R * C] = {};
  for_each_vector<T>(begin, end, [&](int64_t k, int width) CW_INLINE_LAMBDA {
    Vec<T> column[C];
    CW_UNROLL
    for (int c = 0; c < C; ++c) column[c] = load_first(second[c] + k, width);
    CW_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<T> row = load_first(first[r] + k, width);
      CW_UNROLL
      for (int c = 0; c < C; ++c) sums[r * C + c] += (column[c] - row) * (column[c] - row);
    }
  });
  T totals[R * C];
  CW_UNROLL
  for (int i = 0; i < R * C; i += kLanes<T>) store(totals + i, reduce_each<T>(sums + i));
  for (int r = 0; r < R; ++r) {
    for (int c = 0; c < C; ++c) squares.pairs[row_offset + r][column_offset + c] += totals[r * C + c];
  }
}

template <class T>
void accumulate_split_k_distances(const SplitKParams<T>& params, int64_t begin, int64_t end,
                                  SquaredDistances& squares) {
  constexpr int R = 4, C = kBlockVectors;
  __builtin_memset(squares.norms, 0, sizeof squares.norms);
  __builtin_memset(squares.pairs, 0, divide_up(params.row_count, R) * R * sizeof squares.pairs[0]);
  for (int64_t chunk_end; begin < end; begin = chunk_end) {
    chunk_end = min<int64_t>(begin + kSplitKDepth * kLanes<T>, end);
    for (int row = 0; row < params.row_count; ++row) {
      DoubleAccumulator<T> norm{};
      for_each_vector<T>(begin, chunk_end, [&](int64_t k, int width) CW_INLINE_LAMBDA {
        const Vec<T> vector = load_first(params.source[row] + k, width);
        norm.add_product(vector, vector);
      });
      squares.norms[row] += norm.reduce_sum();
    }
    for (int row_offset = 0; row_offset < params.row_count; row_offset += R) {
      for (int column_offset = row_offset; column_offset < params.row_count; column_offset += C)
        add_distance_block<R, C>(params, row_offset, column_offset, begin, chunk_end, squares);
    }
  }
}

template <class T>
double evaluate_split_k_pairs(SplitKParams<T>& params, const SquaredDistances* splits, int split_count) {
  const Problem& problem = *params.problem;
  const Coefficients& coefficients = params.coefficients;
  const auto gather = [&](auto select_array, int first) CW_INLINE_LAMBDA {
    DoubleAccumulator<T> sum{};
    for (const SquaredDistances* split = splits; split < splits + split_count; ++split) {
      for (int p = 0; p < DoubleAccumulator<T>::kParts; ++p)
        sum.part[p] += load(select_array(*split) + first + p * kLanes<double>);
    }
    return sum;
  };

  double value = 0;
  for (int first = 0; first < params.row_count; first += kLanes<T>) {
    const DoubleAccumulator<T> norms =
        gather([](const SquaredDistances& split) { return split.norms; }, first);
    value += compute_origin_term(problem, coefficients, norms, params.weights + first,
                                 min(kLanes<T>, params.row_count - first), params.origin_factors + first);
  }

  const double symmetry_factor = problem.pairing == Pairing::cross_only ? 0 : 2;
  const double pair_coefficients[] = {symmetry_factor * coefficients.xx, coefficients.xy,
                                      symmetry_factor * coefficients.yy};
  // The derivatives get coefficients relative to the largest one, because small coefficients could make them
  // underflow.
  double largest = __DBL_MIN__;
  for (const double coefficient : pair_coefficients) largest = max(largest, __builtin_fabs(coefficient));
  params.gradient_scale = T(largest * coefficients.pair_scale);
  const double inverse_largest = 1 / largest;
  // For each row, the squared distances to the first row and to the nearest one, and the sum of its
  // derivatives.
  double center_distances[kMaxSplitKRows], min_distances[kMaxSplitKRows], derivative_sums[kMaxSplitKRows];
  for (int i = 0; i < params.row_count; ++i)
    center_distances[i] = derivative_sums[i] = 0, min_distances[i] = __DBL_MAX__;
  for (int i = 0; i < params.row_count; ++i) {
    double row_value = 0, min_distance = min_distances[i], derivative_sum = derivative_sums[i];
    for (int first = i / kLanes<T> * kLanes<T>; first < params.row_count; first += kLanes<T>) {
      DoubleAccumulator<T> values, derivatives;
      const DoubleAccumulator<T> distances =
          gather([i](const SquaredDistances& split) { return split.pairs[i]; }, first);
      evaluate_in_double(problem, coefficients.pair_scale, distances, values, derivatives);
      for (int j = max(first, i + 1); j < min(first + kLanes<T>, params.row_count); ++j) {
        const double coefficient = pair_coefficients[(i >= params.x_row_count) + (j >= params.x_row_count)] *
                                   params.weights[i] * params.weights[j];
        row_value += coefficient * values.get_lane(j - first);
        const double derivative = coefficient * inverse_largest * derivatives.get_lane(j - first),
                     distance = distances.get_lane(j - first);
        params.derivatives[i][j] = params.derivatives[j][i] = T(derivative);
        derivative_sum += derivative;
        derivative_sums[j] += derivative;
        min_distance = min(min_distance, distance);
        min_distances[j] = min(min_distances[j], distance);
        if (i == 0) center_distances[j] = distance;
      }
    }
    value += row_value;
    min_distances[i] = min_distance;
    derivative_sums[i] = derivative_sum;
  }
  // The cancellation check of problem.h, without its tolerance.
  params.is_centered = true;
  for (int i = 0; i < params.row_count; ++i)
    params.is_centered &= 2 * center_distances[i] / kMaxCancellationRatio < min_distances[i];
  for (int i = 0; i < params.row_count; ++i)
    params.derivatives[i][i] = params.is_centered ? T(-derivative_sums[i]) : 0;
  return value;
}

// Writes the gradients of R rows from row_offset, for the coordinates from k that `slab` holds. `widths` has
// the number of valid lanes of each vector.
template <bool IsCentered, int R, int V, class T>
CW_INLINE void write_split_k_gradient_block(const SplitKParams<T>& params, const Vec<T> (*slab)[V],
                                            int row_offset, int64_t k, const int (&widths)[V]) {
  Vec<T> sums[R][V] = {}, block_rows[R][V];
  CW_UNROLL
  for (int i = 0; i < R * V; ++i) block_rows[i / V][i % V] = slab[row_offset + i / V][i % V];
  int j = 0;
  do {
    CW_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<T> derivative = splat(params.derivatives[j][row_offset + r]);
      CW_UNROLL
      for (int v = 0; v < V; ++v)
        sums[r][v] += derivative * (IsCentered ? slab[j][v] : slab[j][v] - block_rows[r][v]);
    }
  } while (++j < params.row_count);
  const T scale = params.gradient_scale;
  CW_UNROLL
  for (int r = 0; r < R; ++r) {
    T* result = params.result[row_offset + r];
    CW_UNROLL
    for (int v = 0; v < V; ++v) {
      if (widths[v] <= 0) continue;
      const Vec<T> row = IsCentered ? load_first(params.source[row_offset + r] + k + v * kLanes<T>, widths[v])
                                    : block_rows[r][v];
      store_first(result + k + v * kLanes<T>,
                  scale * sums[r][v] + params.origin_factors[row_offset + r] * row * (1 / kOriginPrescale<T>),
                  widths[v]);
    }
  }
}

template <bool IsCentered, class T>
void write_slab_gradients(const SplitKParams<T>& params, int64_t begin, int64_t end) {
  // Direct differences also keep the block's own rows in registers.
  constexpr int R = IsCentered ? 6 : 4, V = kRegisterCount == 32 ? 3 : 2, kWidth = V * kLanes<T>;
  const int x_row_count = params.x_row_count;
  const int first = params.result[0] ? 0 : x_row_count,
            last = params.result[params.row_count - 1] ? params.row_count : x_row_count;
  // A copy of kWidth coordinates of every row. In place, rows whose length is a power of two would evict each
  // other from the cache.
  Vec<T> slab[kMaxSplitKRows][V];
  const auto write_slab = [&](int64_t k, int width) CW_INLINE_LAMBDA {
    int widths[V];
    CW_UNROLL
    for (int v = 0; v < V; ++v) widths[v] = min(width - v * kLanes<T>, kLanes<T>);
    const auto load_vector = [&](int row, int v) CW_INLINE_LAMBDA {
      return widths[v] > 0 ? load_first(params.source[row] + k + v * kLanes<T>, widths[v]) : Vec<T>{};
    };
    Vec<T> center[V] = {};
    CW_UNROLL
    for (int v = 0; IsCentered && v < V; ++v) center[v] = load_vector(0, v);
    for (int row = 0; row < params.row_count; ++row) {
      CW_UNROLL
      for (int v = 0; v < V; ++v) slab[row][v] = load_vector(row, v) - center[v];
    }
    const auto block = [&](auto count, auto, int row_offset, int) CW_INLINE_LAMBDA {
      for (int row = row_offset; row < row_offset + count.value; ++row) {
        prefetch_block<1, V>(params.source[row], k + kWidth, 0);
        prefetch_block<1, V>(params.result[row], k + kWidth, 0);
      }
      write_split_k_gradient_block<IsCentered, count.value>(params, slab, row_offset, k, widths);
    };
    for_each_row_block<R, V>(first, last, 0, block);
  };
  for (; begin + kWidth <= end; begin += kWidth) write_slab(begin, kWidth);
  if (begin < end) write_slab(begin, end - begin);
}

template <class T>
void write_split_k_gradients(const SplitKParams<T>& params, int64_t begin, int64_t end) {
  (params.is_centered ? write_slab_gradients<true, T> : write_slab_gradients<false, T>)(params, begin, end);
}

}  // namespace cw::cpu::CW_ISA
