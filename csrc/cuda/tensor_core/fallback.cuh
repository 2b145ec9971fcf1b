// Direct differences of the uncentered rows, for the columns of a warp tile that fail the cancellation check.
//
// The cost is proportional to the number of such columns, so a few duplicate rows cost little. Columns are
// processed in groups of four, which share each load of the warp tile's rows.
#pragma once

#include "../common/value.cuh"
#include "operands.cuh"

namespace cw::cuda {

constexpr int kGroupColumns = 4, kGroupPairs = 2 * kGroupColumns;

// The uncentered rows and columns of a warp tile.
struct UncenteredRows {
  const float *rows, *columns;
  unsigned packed_row, packed_column;
  int dim;

  CW_DEVICE UncenteredRows(const PackedInput& packed, int packed_dim, unsigned first_row,
                           unsigned first_column)
      : rows(packed.uncentered_rows + int64_t(first_row) * packed_dim),
        columns(packed.uncentered_rows + int64_t(first_column) * packed_dim),
        packed_row(first_row),
        packed_column(first_column),
        dim(packed_dim) {}

  CW_DEVICE const float* get_row(int row_index) const {
    return rows + int64_t(get_lane_row(row_index)) * dim;
  }
  CW_DEVICE const float* get_column(int column) const { return columns + int64_t(column) * dim; }
};

// Up to four columns of a warp tile. Pair 4 row_index + j is of columns[j] and row get_lane_row(row_index).
struct ColumnGroup {
  int columns[kGroupColumns];  // 0 from index `count` on
  int count;

  // Takes the lowest set bits of `fallback_mask`, and clears them.
  CW_DEVICE explicit ColumnGroup(uint64_t& fallback_mask) {
    count = get_min(kGroupColumns, __popcll(fallback_mask));
    CW_UNROLL
    for (int& column : columns) {
      column = fallback_mask ? __ffsll(fallback_mask) - 1 : 0;
      fallback_mask &= fallback_mask - 1;
    }
  }
};

// Calls body(pair, e, row[k + e] - column[k + e]) for each pair of the group and each e below kCount.
template <int kCount, class Body>
CW_DEVICE void for_each_difference(const UncenteredRows& input, const ColumnGroup& group, int k, Body body) {
  const Vector<float, kCount> rows[] = {load_vector<kCount>(input.get_row(0) + k),
                                        load_vector<kCount>(input.get_row(1) + k)};
  CW_UNROLL
  for (int j = 0; j < kGroupColumns; ++j) {
    const auto column = load_vector<kCount>(input.get_column(group.columns[j]) + k);
    CW_UNROLL
    for (int index = 0; index < 2 * kCount; ++index) {
      body(index / kCount * kGroupColumns + j, index % kCount,
           rows[index / kCount][index % kCount] - column[index % kCount]);
    }
  }
}

// The valid pairs of a warp tile.
struct WarpTileBounds {
  int row_count, column_count;  // either may exceed the warp tile, or be negative
  int diagonal;                 // row r is also column diagonal + r
};

CW_DEVICE WarpTileBounds get_bounds(const KernelParams& params, int tile, int row_offset, int column_tile,
                                    int column_offset) {
  return {params.count_rows(tile) - row_offset, params.count_rows(column_tile) - column_offset,
          tile == column_tile ? row_offset - column_offset : kWarpTileN};
}

// Computes the group's derivatives times their columns' weights, and returns this lane's part of its weighted
// sum of the radial function. All lanes of a quad have the same pairs.
CW_DEVICE float compute_fallback_derivatives(const KernelParams& params, int batch_index,
                                             const UncenteredRows& input, const WarpTileBounds& bounds,
                                             const ColumnGroup& group, float (&derivatives)[kGroupPairs]) {
  constexpr int kChunkDim = 256;  // coordinates between compensated additions
  KahanSum<float> squared_distances[kGroupPairs];
  float t[kGroupPairs], values[kGroupPairs];
  for (int k_offset = 0; k_offset < input.dim; k_offset += kChunkDim) {
    float sums[kGroupPairs] = {};
#pragma unroll 2
    for (int k = k_offset; k < get_min(k_offset + kChunkDim, input.dim); k += 4 * kQuadSize) {
      for_each_difference<4>(input, group, k + get_lane_index() % kQuadSize * 4,
                             [&](int pair, int, float difference) { sums[pair] += difference * difference; });
    }
    CW_UNROLL
    for (int pair = 0; pair < kGroupPairs; ++pair) squared_distances[pair].add(sums[pair]);
  }
  const float pair_scale = float(params.get_coefficients(batch_index).pair_scale);
  CW_UNROLL
  for (int pair = 0; pair < kGroupPairs; ++pair) {
    const float squared_distance = reduce_lanes_sum(kQuadSize, squared_distances[pair].get_total());
    const int row = get_lane_row(pair / kGroupColumns), column = group.columns[pair % kGroupColumns];
    const bool is_valid = pair % kGroupColumns < group.count && row < bounds.row_count &&
                          column < bounds.column_count && column != bounds.diagonal + row;
    t[pair] = is_valid ? params.offset + pair_scale * squared_distance : INFINITY;
  }
  evaluate_pairs(params, t, values, derivatives);
  if (!params.has_weights) return sum_pairwise<kGroupPairs>(values) / kQuadSize;
  RowArray& weights = params.packed.get_metadata(input.packed_row).weights;
  const float row_weights[] = {weights[input.packed_row + get_lane_row(0)],
                               weights[input.packed_row + get_lane_row(1)]};
  float column_weights[kGroupColumns];
  CW_UNROLL
  for (int j = 0; j < kGroupColumns; ++j) {
    column_weights[j] = params.packed.get_metadata(input.packed_column).weights[group.columns[j]];
  }
  return apply_weights(row_weights, column_weights, values, derivatives) / kQuadSize;
}

// Adds sum_j derivative_ij (column_j - row_i) to the `sums` of store_gradient, for coordinates from
// `k_offset`.
template <int kFragments>
CW_DEVICE void add_fallback_gradient(const KernelParams& params, const UncenteredRows& input,
                                     const ColumnGroup& group, const float (&derivatives)[kGroupPairs],
                                     int k_offset, AccumulatorFragment (&sums)[kFragments]) {
  CW_UNROLL
  for (int fragment = 0; fragment < kFragments; ++fragment) {
    if (fragment % 2 == 0 && k_offset + kMmaN * fragment >= params.dim) break;
    AccumulatorFragment partial = {-0.0f, -0.0f, -0.0f, -0.0f};
    for_each_difference<2>(input, group, k_offset + kMmaN * fragment + get_lane_column(0),
                           [&](int pair, int e, float difference) {
                             partial[pair / kGroupColumns * 2 + e] += derivatives[pair] * difference;
                           });
    CW_UNROLL
    for (int e = 0; e < 4; ++e) sums[fragment][e] -= partial[e];
  }
}

}  // namespace cw::cuda
