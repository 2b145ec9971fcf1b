// The terms of the value that all paths share: the radial function, row weights, the origin term and the
// partial sums.
#pragma once

#include "block.cuh"

namespace cw::cuda {

// The elementary functions of radial_functions.h. Kernels exclude a pair by passing an infinite t.
struct Math {
  static CW_DEVICE float rsqrt(float x) { return ptx::rsqrt(x); }
  static CW_DEVICE double rsqrt(double x) { return ::rsqrt(x); }
  static CW_DEVICE float reciprocal(float x) { return ptx::reciprocal(x); }
  static CW_DEVICE double reciprocal(double x) { return 1 / x; }
  // All pairs have the same factor, so it is converted to base 2 once.
  static CW_DEVICE float exp_of_product(float factor, float x) {
    return ptx::exp2(factor * float(M_LOG2E) * x);
  }
  static CW_DEVICE double exp_of_product(double factor, double x) { return ::exp(factor * x); }
};

template <class T>
CW_DEVICE const RadialParameters<T>& get_radial_parameters(const KernelParams& params) {
  if constexpr (std::is_same_v<T, float>) {
    return params.float_parameters;
  } else {
    return params.double_parameters;
  }
}

// Evaluates params.radial_function at each t.
template <class T, int kCount>
CW_DEVICE void evaluate_pairs(const KernelParams& params, const T (&t)[kCount], T (&values)[kCount],
                              T (&derivatives)[kCount]) {
  dispatch_radial_function(params.radial_function, [&](auto kind) {
    evaluate_radial_function<decltype(kind)::value, Math>(get_radial_parameters<T>(params), t, values,
                                                          derivatives);
  });
}

// For pairs in row-major order, multiplies each derivative by its column's weight, and returns the sum of the
// values times both weights. The callers replace a masked row by zeros, so that all of these are finite.
template <class T, int kRows, int kColumns>
CW_DEVICE T apply_weights(const T (&row_weights)[kRows], const T (&column_weights)[kColumns],
                          const T (&values)[kRows * kColumns], T (&derivatives)[kRows * kColumns]) {
  T sum = -T(0);
  CW_UNROLL
  for (int i = 0; i < kRows; ++i) {
    T row_sum = -T(0);
    CW_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      row_sum += column_weights[j] * values[i * kColumns + j];
      derivatives[i * kColumns + j] *= column_weights[j];
    }
    sum += row_weights[i] * row_sum;
  }
  return sum;
}

// Returns whether a row is finite and small enough for the kernels. negative_distance does not decay, so none
// of its pairs may be dropped as distant. Its limit keeps each squared distance, scaled or not, below
// kMaskedArgument, and each centered row below the kMaxGramNorm of pack.cu.
template <class T>
CW_DEVICE bool is_norm_in_range(const KernelParams& params, double pair_scale, double squared_norm) {
  if (params.radial_function != RadialFunctionKind::negative_distance)
    return squared_norm < kMaxSquaredNorm<T>;
  return fmax(pair_scale, 1.0) * squared_norm < 0.01 * kMaskedArgument<T>;
}

// Returns the weighted origin term of a row (0 with two inputs), or NaN if it is unmasked and its norm is out
// of range. Stores its origin factor at `row`, an index in [batch_size][row_count]. All of this is in double,
// because the value is a small difference of larger terms.
template <class T>
CW_DEVICE double compute_row_term(const KernelParams& params, int batch_index, int64_t row, T weight,
                                  double squared_norm) {
  const Coefficients& coefficients = params.get_coefficients(batch_index);
  double term = 0;
  if (params.pairing == Pairing::one_sample) {
    const double t[] = {params.offset + coefficients.origin_scale * squared_norm};
    double value[1], derivative[1];
    evaluate_pairs(params, t, value, derivative);
    term = weight * coefficients.origin * value[0];
    if (params.origin_factors) {
      params.origin_factors[row] = -coefficients.origin * coefficients.origin_scale * derivative[0];
    }
  }
  if (weight == 0) return 0;
  return is_norm_in_range<T>(params, coefficients.pair_scale, squared_norm) ? term : double(NAN);
}

// Stores the block's sum of `value` as partial sum number `index` of the batch element.
template <int kThreads>
CW_DEVICE void store_partial_sum(const KernelParams& params, BlockReduce<kThreads>& block_reduce,
                                 int batch_index, int index, double value) {
  value = block_reduce.compute_sum(value);
  if (threadIdx.x == 0) params.partial_sums[int64_t(batch_index) * params.partial_sum_count + index] = value;
}

// Likewise for a kernel with one block and one partial sum per work item.
template <int kThreads>
CW_DEVICE void store_work_item_sum(const KernelParams& params, BlockReduce<kThreads>& block_reduce,
                                   double value) {
  const unsigned work_item_count = params.count_work_items();
  store_partial_sum(params, block_reduce, blockIdx.x / work_item_count, blockIdx.x % work_item_count, value);
}

}  // namespace cw::cuda
