// The last step of every path: adds the partial sums into values, and the splits and origin terms into
// gradients, which it multiplies by the rows' weights.
#pragma once

#include "value.cuh"

namespace cw::cuda {

template <class T, int kThreads>
CW_DEVICE void combine_value(const KernelParams& params, BlockReduce<kThreads>& block_reduce,
                             int batch_index) {
  const double* partial_sums = params.partial_sums + int64_t(batch_index) * params.partial_sum_count;
  double sum = 0;
#pragma unroll 8
  for (int index = threadIdx.x; index < params.partial_sum_count; index += kThreads) {
    sum += partial_sums[index];
  }
  const double value = clamp_value(
      block_reduce.compute_sum(sum) + params.get_coefficients(batch_index).constant, params.is_nonnegative);
  if (threadIdx.x != 0) return;
  if (params.has_float64_value) {
    static_cast<double*>(params.value)[batch_index] = value;
  } else {
    static_cast<T*>(params.value)[batch_index] = T(value);
  }
}

// Completes the elements begin, begin + stride, ... below `end` of an input's gradient.
template <class T>
CW_DEVICE void combine_gradient(const KernelParams& params, const InputParams& input, int64_t begin,
                                int64_t end, int64_t stride) {
  T* const grad = static_cast<T*>(input.grad);
  const T* const split_grads = static_cast<const T*>(input.split_grads);
  if (!grad || (params.split_count == 1 && !params.origin_factors && !input.weights)) return;
  const int64_t element_count = params.count_elements(input);
  for (int64_t index = begin; index < end; index += stride) {
    const int64_t row = index / params.dim;
    const T weight = input.get_weight<T>(row);
    T sum = grad[index], x = 0;
    double origin_factor = 0;
    if (params.origin_factors) {
      origin_factor = params.origin_factors[row];
      dispatch_dtype<T>(params.dtype, input.rows, [&](auto rows) { x = rows[index]; });
    }
#pragma unroll 8
    for (int split_index = 1; split_index < params.split_count; ++split_index) {
      sum += split_grads[(split_index - 1) * element_count + index];
    }
    grad[index] = weight == 0 ? T(0) : weight * (sum + T(origin_factor * x));
  }
}

// The epilogue of a direct kernel: stores the block's partial sum. A block that has a whole batch element
// also combines its results, which saves a launch. Blocks never wait for each other, because under MPS or in
// a green context fewer may be resident than the device reports.
template <class T, int kThreads>
CW_DEVICE void run_direct_epilogue(const KernelParams& params, BlockReduce<kThreads>& block_reduce,
                                   int batch_index, double value) {
  store_work_item_sum(params, block_reduce, value);
  if (params.count_work_items() > 1) return;
  // The barriers of the block reduction order the gradient's writes before these reads. The one partial sum
  // is written and read by thread 0.
  combine_value<T>(params, block_reduce, batch_index);
  const int64_t element_count = int64_t(params.x.row_count) * params.dim;
  combine_gradient<T>(params, params.x, batch_index * element_count + threadIdx.x,
                      (batch_index + 1) * element_count, kThreads);
}

}  // namespace cw::cuda
