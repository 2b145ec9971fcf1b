#include "combine_splits.cuh"

namespace cw::cuda {
namespace {

constexpr int kThreads = 256;

// Values are assigned to blocks from the first, and gradient elements from the last, so that a small problem
// computes both concurrently.
template <class T>
__global__ void __launch_bounds__(kThreads) combine_splits(const __grid_constant__ KernelParams params) {
  for (int batch_index = blockIdx.x; batch_index < params.batch_size; batch_index += gridDim.x) {
    combine_value<T>(params, get_shared_storage<BlockReduce<kThreads>>(), batch_index);
  }
  const int64_t begin = int64_t(gridDim.x - 1 - blockIdx.x) * kThreads + threadIdx.x;
  const int64_t stride = int64_t(gridDim.x) * kThreads;
  combine_gradient<T>(params, params.x, begin, params.count_elements(params.x), stride);
  combine_gradient<T>(params, params.y, begin, params.count_elements(params.y), stride);
}

}  // namespace

Kernel get_combine_splits_kernel(Dtype dtype) {
  return {dtype == Dtype::float64 ? combine_splits<double> : combine_splits<float>, kThreads,
          sizeof(BlockReduce<kThreads>)};
}

}  // namespace cw::cuda
