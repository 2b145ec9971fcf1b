// The elementwise work on a warp tile of 16 x 64 pairs. Between the two GEMMs it turns dot products into t,
// runs the cancellation check, evaluates the radial function and converts the derivatives to operand A. After
// them it stores the gradient.
#pragma once

#include "../common/value.cuh"
#include "operands.cuh"

namespace cw::cuda {

// Minimum and maximum by integer comparison, for which Hopper has a three-input instruction. They are exact
// unless both arguments are negative, and then the result is negative too. Derivatives are never negative. A
// t is negative only by rounding error, for offset 0: it then fails every threshold from 0 up, and a negative
// threshold means that the radial function tolerates that error.
CW_DEVICE float min_by_bits(float a, float b) {
  return __int_as_float(get_min(__float_as_int(a), __float_as_int(b)));
}

CW_DEVICE float max_by_bits(float a, float b) {
  const int first = __float_as_int(a), second = __float_as_int(b);
  return __int_as_float(first < second ? second : first);
}

static_assert(RowArray::kSize == kWarpTileN);

// The constants of a lane's two rows in a warp tile.
struct alignas(16) RowConstants {
  float norm_terms[2];       // offset / 2 + pair_scale |a|^2
  float product_factors[2];  // -2 pair_scale scale_factor
  float thresholds[2];
  float weights[2];
};

// `packed_row` is the first row of the warp tile.
CW_DEVICE RowConstants load_row_constants(const KernelParams& params, int batch_index, unsigned packed_row) {
  const float pair_scale = float(params.get_coefficients(batch_index).pair_scale);
  RowMetadata& metadata = params.packed.get_metadata(packed_row);
  RowConstants rows;
  CW_UNROLL
  for (int row_index = 0; row_index < 2; ++row_index) {
    const unsigned row = packed_row + get_lane_row(row_index);
    rows.norm_terms[row_index] = metadata.scaled_norm_terms[row] * metadata.scale_factors[row];
    rows.product_factors[row_index] = -2 * pair_scale * metadata.scale_factors[row];
    rows.thresholds[row_index] = params.packed.thresholds[row];
    rows.weights[row_index] = metadata.weights[row];
  }
  return rows;
}

// Returns the element of `array` for column get_lane_column(0) + `column`. The four calls for a pair of
// fragments compile to one load.
CW_DEVICE float load_column(const RowArray& array, int column) {
  const auto elements = load_vector<4>(array.elements + column / 16 * 16 + get_lane_index() % kQuadSize * 4);
  return elements[column % 16 / kMmaN * 2 + column % 2];
}

// Calls body(element, row_index, column) for each of a lane's elements, with `column` counted from
// get_lane_column(0).
template <class Body>
CW_DEVICE void for_each_element(WarpTile& tile, Body body) {
  CW_UNROLL
  for (int index = 0; index < 4 * kFragmentCount; ++index) {
    body(tile[index / 4][index % 4], index % 4 / 2, index / 4 * kMmaN + index % 2);
  }
}

// Replaces dot products by t. If 0 <= diagonal < 64, row r is also column diagonal + r, and gets t =
// infinity.
CW_DEVICE void convert_products_to_t(const RowConstants& rows, const RowMetadata& columns, int diagonal,
                                     WarpTile& tile) {
  for_each_element(tile, [&](float& element, int row_index, int column) {
    const float scaled =
        fmaf(rows.product_factors[row_index], element, load_column(columns.scaled_norm_terms, column));
    element = fmaf(load_column(columns.scale_factors, column), scaled, rows.norm_terms[row_index]);
  });
  if (diagonal < 0 || diagonal >= kWarpTileN) return;
  for_each_element(tile, [&](float& t, int row_index, int column) {
    if (column == diagonal + get_lane_row(row_index) - get_lane_column(0)) t = INFINITY;
  });
}

// Returns the fallback mask, which has a bit for each column in which a pair fails the cancellation check.
// Sets t to infinity in those columns.
CW_DEVICE uint64_t check_cancellation(const RowConstants& rows, WarpTile& tile) {
  float min_t[2] = {tile[0][0], tile[0][2]};
  for_each_element(
      tile, [&](float& t, int row_index, int) { min_t[row_index] = min_by_bits(min_t[row_index], t); });
  // With && the compiler would branch around the second row.
  if (__all_sync(kFullMask, (min_t[0] > rows.thresholds[0]) & (min_t[1] > rows.thresholds[1]))) return 0;

  uint64_t lane_mask = 0;
  for_each_element(tile, [&](float& t, int row_index, int column) {
    lane_mask |= uint64_t(!(t > rows.thresholds[row_index])) << column;
  });
  lane_mask <<= get_lane_column(0);
  const uint64_t fallback_mask =
      uint64_t(ptx::reduce_or(uint32_t(lane_mask >> 32))) << 32 | ptx::reduce_or(uint32_t(lane_mask));
  for_each_element(tile, [&](float& t, int, int column) {
    if (fallback_mask >> get_lane_column(0) >> column & 1) t = INFINITY;
  });
  return fallback_mask;
}

// Replaces t by derivatives times their columns' weights, and returns this lane's weighted sum of the radial
// function. It evaluates groups of two fragments, in which a lane has 2 rows and 4 columns.
template <RadialFunctionKind Kind>
CW_DEVICE float evaluate_warp_tile(const KernelParams& params, bool has_weights, const RowConstants& rows,
                                   const RowMetadata& columns, WarpTile& tile) {
  float value_sums[kFragmentCount / 2];
  CW_UNROLL
  for (int group = 0; group < kFragmentCount / 2; ++group) {
    const auto get_element = [&](int pair) -> float& {
      return tile[2 * group + pair % 4 / 2][pair / 4 * 2 + pair % 2];
    };
    float t[8], values[8], derivatives[8];
    CW_UNROLL
    for (int pair = 0; pair < 8; ++pair) t[pair] = get_element(pair);
    evaluate_radial_function<Kind, Math>(params.float_parameters, t, values, derivatives);
    if (has_weights) {
      float column_weights[4];
      CW_UNROLL
      for (int j = 0; j < 4; ++j)
        column_weights[j] = load_column(columns.weights, (2 * group + j / 2) * kMmaN + j % 2);
      value_sums[group] = apply_weights(rows.weights, column_weights, values, derivatives);
    } else {
      value_sums[group] = sum_pairwise<8>(values);
    }
    CW_UNROLL
    for (int pair = 0; pair < 8; ++pair) get_element(pair) = derivatives[pair];
  }
  return sum_pairwise<kFragmentCount / 2>(value_sums);
}

// Calls evaluate_warp_tile for params.radial_function. A branch per group would lengthen the mainloop of
// inverse_sqrt, the cheapest function, so that one is compiled both with and without weights.
CW_DEVICE float convert_t_to_derivatives(const KernelParams& params, const RowConstants& rows,
                                         const RowMetadata& columns, WarpTile& tile) {
  constexpr auto kInverseSqrt = RadialFunctionKind::inverse_sqrt;
  if (params.radial_function == kInverseSqrt && !params.has_weights) {
    return evaluate_warp_tile<kInverseSqrt>(params, false, rows, columns, tile);
  }
  return dispatch_radial_function(params.radial_function, [&](auto kind) {
    constexpr RadialFunctionKind Kind = decltype(kind)::value;
    return evaluate_warp_tile<Kind>(params, Kind == kInverseSqrt || params.has_weights, rows, columns, tile);
  });
}

// Converts derivative * (the column's scale factor) to operand A of the second GEMM, which has the register
// layout of an accumulator. Adds this lane's derivatives to `derivative_sums`. Each row gets its own entry in
// `scale_factors`, because derivatives span far more than the range of float16.
CW_DEVICE void convert_derivatives_to_operand(const RowMetadata& columns, WarpTile& tile,
                                              Operand (&operand_a)[kWarpTileN / kMmaK],
                                              float (&scale_factors)[2], float (&derivative_sums)[2]) {
  float maxima[2] = {}, sums[2] = {-0.0f, -0.0f}, inverse_scale_factors[2];
  for_each_element(tile, [&](float& element, int row_index, int column) {
    sums[row_index] += element;
    element *= load_column(columns.scale_factors, column);
    maxima[row_index] = max_by_bits(maxima[row_index], element);
  });
  CW_UNROLL
  for (int row_index = 0; row_index < 2; ++row_index) {
    const ScaleFactor factor = choose_scale_factor(reduce_lanes_max(kQuadSize, maxima[row_index]));
    scale_factors[row_index] = factor.value;
    inverse_scale_factors[row_index] = factor.inverse;
    derivative_sums[row_index] += sums[row_index];
  }
  CW_UNROLL
  for (int index = 0; index < 2 * kFragmentCount; ++index) {
    const float* elements = &tile[index / 2][index % 2 * 2];
    const float inverse = inverse_scale_factors[index % 2];
    Operand& operand = operand_a[index / 4];
    split_to_half2(elements[0] * inverse, elements[1] * inverse, operand.hi[index % 4],
                   operand.lo[index % 4]);
  }
}

// The components of two adjacent coordinates.
struct SplitHalf2 {
  uint32_t hi, lo;
};

// Stores factor * sum_j derivative_ij (a_i - a_j), or adds it if `accumulate`, for 16 rows from `row_offset`
// of the work item's tile and the coordinates from `k_offset`. `sums` is sum_j derivative_ij a_j, and the
// `derivative_sums` of a quad add up to sum_j derivative_ij. load_row(row_index, fragment) returns the
// SplitHalf2 of a_i that corresponds to sums[fragment].
template <int kFragments, class LoadRow>
CW_DEVICE void store_gradient(const KernelParams& params, const WorkItem& work, int row_offset, int k_offset,
                              float factor, bool accumulate, const float (&derivative_sums)[2],
                              const AccumulatorFragment (&sums)[kFragments], LoadRow load_row) {
  CW_UNROLL
  for (int row_index = 0; row_index < 2; ++row_index) {
    const float derivative_sum = reduce_lanes_sum(kQuadSize, derivative_sums[row_index]);
    const int row = row_offset + get_lane_row(row_index), lane_k = k_offset + get_lane_column(0);
    if (row >= params.count_rows(work.tile)) continue;
    const unsigned packed_row = params.get_packed_row(work.batch_index, work.tile) + row;
    const float scale_factor = params.packed.get_metadata(packed_row).scale_factors[packed_row];
    float* const grad = params.get_partial_grad<float>(work) + int64_t(row) * params.dim + lane_k;

    // A group of loads precedes its stores, because the compiler must assume that they alias.
    constexpr int kGroupSize = get_min(2 * kFragments, 16);
    CW_UNROLL
    for (int begin = 0; begin < 2 * kFragments; begin += kGroupSize) {
      if (begin > 0 && k_offset + begin / 2 * kMmaN >= params.dim) break;
      float results[kGroupSize];
      CW_UNROLL
      for (int index = begin; index < begin + kGroupSize; ++index) {
        const int e = index % 2, k = index / 2 * kMmaN + e;
        const SplitHalf2 components = load_row(row_index, index / 2);
        const float a = scale_factor * (extract_half(components.hi, e) + extract_half(components.lo, e));
        const float previous = accumulate && lane_k + k < params.dim ? grad[k] : 0;
        results[index - begin] =
            previous + factor * fmaf(derivative_sum, a, -sums[index / 2][2 * row_index + e]);
      }
      CW_UNROLL
      for (int index = begin; index < begin + kGroupSize; ++index) {
        const int k = index / 2 * kMmaN + index % 2;
        if (lane_k + k < params.dim) grad[k] = results[index - begin];
      }
    }
  }
}

}  // namespace cw::cuda
