// The center that the pack kernel subtracts: the coordinate-wise median of kCenterRowCount rows, evenly
// spaced among the rows of x and y whose weight is not 0.
#pragma once

#include "../common/value.cuh"

namespace cw::cuda {

struct PackSharedStorage {
  float center[kPackThreads];
  int center_rows[kCenterRowCount];  // only with row weights; numbered through x and then y
  BlockReduce<kPackThreads> block_reduce;
};

// Returns the position of center row number `index` among `row_count` rows.
CW_DEVICE int get_center_row_rank(int index, int row_count) {
  return int(int64_t(row_count) * (2 * index + 1) / (2 * kCenterRowCount));
}

// Sets shared.center_rows. Each thread counts the unmasked rows of one range, and searches it for the ranks
// that fall within it. The whole block must call this.
CW_DEVICE void select_center_rows(const KernelParams& params, int batch_index, PackSharedStorage& shared) {
  const auto is_unmasked = [&](int row) {
    const InputParams& input = row < params.x.row_count ? params.x : params.y;
    const int input_row = row < params.x.row_count ? row : row - params.x.row_count;
    return input.get_weight<float>(int64_t(batch_index) * input.row_count + input_row) != 0;
  };
  const Range rows = Range{0, params.x.row_count + params.y.row_count}.get_split(threadIdx.x, kPackThreads);
  int count = 0, total_count;
  for (int row = rows.begin; row < rows.end; ++row) count += is_unmasked(row);
  const int first_rank = shared.block_reduce.compute_prefix_sum(count, total_count);
  CW_NO_UNROLL
  for (int index = 0; index < kCenterRowCount; ++index) {
    int skip_count = get_center_row_rank(index, total_count) - first_rank;
    if (skip_count < 0 || skip_count >= count) continue;
    int row = rows.begin;
    while (!is_unmasked(row) || skip_count-- > 0) ++row;
    shared.center_rows[index] = row;
  }
  // With every row masked the center is unused, but its loads must stay in bounds.
  if (total_count == 0 && threadIdx.x < kCenterRowCount) shared.center_rows[threadIdx.x] = 0;
  __syncthreads();  // The center rows have been written.
}

// Loads coordinate k of the center rows, and sorts it.
CW_DEVICE void load_sorted_coordinate(const KernelParams& params, int batch_index, int k,
                                      const PackSharedStorage& shared, float (&sorted)[kCenterRowCount]) {
  const int64_t x_row_count = params.x.row_count, y_row_count = params.y.row_count;
  dispatch_dtype<float>(params.dtype, params.x.rows, [&](auto x) {
    const auto y = static_cast<decltype(x)>(params.y.rows);
    CW_UNROLL
    for (int index = 0; index < kCenterRowCount; ++index) {
      const int row = params.has_weights ? shared.center_rows[index]
                                         : get_center_row_rank(index, int(x_row_count + y_row_count));
      const auto first_row = row < x_row_count ? x + batch_index * x_row_count * params.dim
                                               : y + batch_index * y_row_count * params.dim;
      sorted[index] = first_row[(row < x_row_count ? row : row - x_row_count) * params.dim + k];
    }
  });
  CW_UNROLL
  for (int round = 0; round < kCenterRowCount; ++round) {  // odd-even transposition sort
    CW_UNROLL
    for (int index = round % 2; index + 1 < kCenterRowCount; index += 2) {
      const float larger = fmaxf(sorted[index], sorted[index + 1]);
      sorted[index] = fminf(sorted[index], sorted[index + 1]);
      sorted[index + 1] = larger;
    }
  }
}

// Stores the median of coordinate k in center[k]. Returns median^2 - (interquartile range)^2, whose sum over
// k is positive if the rows are farther from the origin than from each other. The whole block must call this.
CW_DEVICE double compute_center_coordinate(const KernelParams& params, int batch_index, int k,
                                           PackSharedStorage& shared, float* center) {
  if (params.has_weights) select_center_rows(params, batch_index, shared);
  if (k >= params.dim) return 0;
  float sorted[kCenterRowCount];
  load_sorted_coordinate(params, batch_index, k, shared, sorted);
  const double median = center[k] = sorted[kCenterRowCount / 2];
  const double range = sorted[kCenterRowCount * 3 / 4] - sorted[kCenterRowCount / 4];
  return median * median - range * range;
}

}  // namespace cw::cuda
