// The O(N D) preprocessing of the tensor-core paths: computes a center, and stores the centered rows as
// float16 components.
#include "center.cuh"
#include "split_half.cuh"

namespace cw::cuda {
namespace {

// Limits on n = pair_scale |a|^2 of a centered row a. From kMaxGramNorm on, a row is excluded from the Gram
// products, which could overflow. From kMinFallbackNorm on, all its pairs take direct differences. The pairs
// that neither covers are so distant that their derivatives underflow.
constexpr double kMaxGramNorm = 1e36, kMinFallbackNorm = 1e31;

// The highest occupancy at which no register spills.
constexpr int kPackBlocksPerSm = ptx::kArchitecture < 100 ? 4 : 2;

// A block computes kPackThreads coordinates of one batch element's center.
__global__ void __launch_bounds__(kPackThreads) compute_centers(const __grid_constant__ KernelParams params) {
  if constexpr (ptx::kHasTensorCores) {
    auto& shared = get_shared_storage<PackSharedStorage>();
    const int block_count = count_center_blocks(params), batch_index = blockIdx.x / block_count;
    const int k = blockIdx.x % block_count * kPackThreads + threadIdx.x;
    float* const center = params.packed.centers + int64_t(batch_index) * params.packed.dim;
    const double center_offset =
        shared.block_reduce.compute_sum(compute_center_coordinate(params, batch_index, k, shared, center));
    if (threadIdx.x == 0) params.packed.center_offsets[blockIdx.x] = center_offset;
  }
}

// Returns the center to subtract from the batch element's rows, or null for 16-bit rows near the origin.
// Those are exact in the hi component alone as long as they are not centered, which halves the MMAs.
CW_DEVICE const float* load_center(const KernelParams& params, int batch_index, PackSharedStorage& shared) {
  const PackedInput& packed = params.packed;
  const float* center = shared.center;
  double center_offset = 0;
  if (packed.centers) {
    center = packed.centers + int64_t(batch_index) * packed.dim;
    const int block_count = params.dtype == Dtype::float32 ? 0 : count_center_blocks(params);
    for (int block = threadIdx.x; block < block_count; block += kPackThreads) {
      center_offset += packed.center_offsets[int64_t(batch_index) * block_count + block];
    }
  } else {
    center_offset = compute_center_coordinate(params, batch_index, threadIdx.x, shared, shared.center);
    __syncthreads();  // The center has been written.
  }
  const bool should_center =
      params.dtype == Dtype::float32 || shared.block_reduce.compute_sum(center_offset) > 0;
  return should_center ? center : nullptr;
}

// Returns a t above which every pair of a row with n = pair_scale |a|^2 passes the cancellation check of
// problem.h, so that a kernel needs only the minimum t of each row. It follows from the bound
// 3 n / 2 + 3 (t - offset) on the n of the pair's other row.
CW_DEVICE float compute_row_threshold(const KernelParams& params, double n) {
  return float((kMaxCancellationRatio * params.cancellation_threshold + 2.5 * n - 2 * params.offset) /
               (kMaxCancellationRatio - 3));
}

// A block packs consecutive rows. A row has up to a warp of threads, or else the whole block, and a thread
// takes four coordinates at a time.
__global__ void __launch_bounds__(kPackThreads, kPackBlocksPerSm)
    pack_rows(const __grid_constant__ KernelParams params) {
  if constexpr (ptx::kHasTensorCores) {
    auto& shared = get_shared_storage<PackSharedStorage>();
    const PackedInput& packed = params.packed;
    const int lane_count = packed.threads_per_row, lane = threadIdx.x % lane_count;
    const int block_count = count_pack_blocks(params);
    const int batch_index = blockIdx.x / block_count, block = blockIdx.x % block_count;
    const int padded_row = block * (kPackThreads / lane_count) + threadIdx.x / lane_count;
    const int tile = padded_row / params.rows_per_tile, row = padded_row % params.rows_per_tile;
    const TileRows rows = params.get_rows(batch_index, tile);
    const unsigned packed_row = params.get_packed_row(batch_index, tile) + row;
    const float weight = row < rows.count ? params.get_input(tile).get_weight<float>(rows.offset + row) : 0;
    const bool is_valid = weight != 0;  // neither padding nor masked
    const int dim = is_valid ? params.dim : 0;
    float* const uncentered_row = packed.uncentered_rows + int64_t(packed_row) * packed.dim;
    const auto load_coordinates = [&](int k) {
      Vector<float, 4> x;
      dispatch_dtype<float>(params.dtype, params.get_input(tile).rows, [&](auto input) {
        CW_UNROLL
        for (int e = 0; e < 4; ++e) x[e] = k + e < dim ? float(input[(rows.offset + row) * dim + k + e]) : 0;
      });
      return x;
    };
    // This load overlaps those of the center, and is the only one of a short row.
    const Vector<float, 4> first = load_coordinates(4 * lane);

    const float* const center = load_center(params, batch_index, shared);
    if (block == 0 && threadIdx.x == 0) packed.has_lo[batch_index] = center != nullptr;
    const int centered_dim = center ? dim : 0;
    const auto subtract_center = [&](float x, int k) { return k < centered_dim ? x - center[k] : x; };

    double squared_norm = 0, centered_squared_norm = 0;
    float max_magnitude = 0;
    Vector<float, 4> next = first;
    for (int k = 4 * lane; k < packed.dim; k += 4 * lane_count) {
      const Vector<float, 4> x = next;
      next = load_coordinates(k + 4 * lane_count);
      CW_UNROLL
      for (int e = 0; e < 4; ++e) {
        const float a = subtract_center(x[e], k + e);
        squared_norm += double(x[e]) * x[e];
        centered_squared_norm += double(a) * a;
        max_magnitude = fmaxf(max_magnitude, fabsf(a));
      }
      store_vector(uncentered_row + k, x);
    }
    const auto reduce_row = [&](double x) {
      return lane_count > kWarpSize ? shared.block_reduce.compute_sum(x) : reduce_lanes_sum(lane_count, x);
    };
    squared_norm = reduce_row(squared_norm);
    max_magnitude = lane_count > kWarpSize ? shared.block_reduce.compute_max(max_magnitude)
                                           : reduce_lanes_max(lane_count, max_magnitude);
    // pair_scale is rounded to float as in the GEMM kernels, so that t cancels to the offset for equal rows.
    const double n =
        float(params.get_coefficients(batch_index).pair_scale) * reduce_row(centered_squared_norm);
    const bool is_in_gram = is_valid && n < kMaxGramNorm;
    const ScaleFactor factor = is_in_gram ? choose_scale_factor(max_magnitude) : ScaleFactor{1, 1};

    next = first;
    for (int k = 4 * lane; k < packed.dim; k += 4 * lane_count) {
      Vector<float, 4> a = next;
      next = load_coordinates(k + 4 * lane_count);
      CW_UNROLL
      for (int e = 0; e < 4; ++e) a[e] = is_in_gram ? subtract_center(a[e], k + e) * factor.inverse : 0;
      Vector<uint32_t, 2> hi, lo;
      split_to_half2(a[0], a[1], hi[0], lo[0]);
      split_to_half2(a[2], a[3], hi[1], lo[1]);
      store_vector(packed.hi + get_component_index(packed_row, k, packed.dim), hi);
      store_vector(packed.lo + get_component_index(packed_row, k, packed.dim), lo);
    }

    double value = 0;
    if (lane == 0) {
      RowMetadata& metadata = packed.get_metadata(packed_row);
      metadata.scale_factors[packed_row] = factor.value;
      metadata.scaled_norm_terms[packed_row] =
          is_in_gram ? float(0.5 * params.offset + n) * factor.inverse : INFINITY;
      metadata.weights[packed_row] = weight;
      const float threshold = n < kMinFallbackNorm ? compute_row_threshold(params, n) : INFINITY;
      packed.thresholds[packed_row] = is_valid ? threshold : -INFINITY;
      if (row < rows.count)
        value = compute_row_term(params, batch_index, rows.offset + row, weight, squared_norm);
    }
    store_partial_sum(params, shared.block_reduce, batch_index,
                      params.partial_sum_count - block_count + block, value);
  }
}

}  // namespace

Kernel get_center_kernel() { return {compute_centers, kPackThreads, sizeof(PackSharedStorage)}; }
Kernel get_pack_kernel() { return {pack_rows, kPackThreads, sizeof(PackSharedStorage)}; }

}  // namespace cw::cuda
