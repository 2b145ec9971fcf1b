// The kernels and their launch configurations, as the host code sees them.
#pragma once

#include "params.h"

namespace cw::cuda {

struct Kernel {
  void (*function)(KernelParams);
  int thread_count;
  int shared_bytes;
};

// direct/simt_small_dim.cu
constexpr int kSmallDimTileRows = 128, kMaxSmallDim = 8;
Kernel get_simt_small_dim_kernel(Dtype dtype, int dim);

// direct/simt_tiled.cu
constexpr int kSimtTileRows = 32;
Kernel get_simt_tiled_kernel(Dtype dtype);

// The MMA instruction of the code that runs on a GPU: none, mma.sync or wgmma.
enum class MmaKind { none, warp, warpgroup };

// tensor_core/pack.cu. The block counts are per batch element, and a center block takes kPackThreads
// coordinates.
constexpr int kPackThreads = 256;
CW_INLINE int count_center_blocks(const KernelParams& params) {
  return int(divide_up(params.dim, kPackThreads));
}
CW_INLINE int count_pack_blocks(const KernelParams& params) {
  return params.tile_count * (params.rows_per_tile * params.packed.threads_per_row / kPackThreads);
}
Kernel get_center_kernel();
Kernel get_pack_kernel();

// tensor_core/fused.cu. packed_dim is a power of two.
constexpr int kFusedThreadsPerRow = 2, kMinFusedDim = 16, kMaxFusedDim = 128;
Kernel get_fused_kernel(MmaKind mma, int packed_dim);

// tensor_core/unfused_*.cu. A block of the gradient kernel takes kUnfusedTileRows coordinates.
constexpr int kUnfusedTileRows = 128, kUnfusedDimAlignment = 64, kMaxChunkWidth = 16;
int64_t get_derivative_tile_bytes();
int64_t get_product_tile_bytes();  // per split of the coordinates
Kernel get_unfused_derivatives_kernel(MmaKind mma);
Kernel get_split_k_reduce_kernel();
Kernel get_unfused_gradient_kernel(MmaKind mma);

// common/combine_splits.cu
Kernel get_combine_splits_kernel(Dtype dtype);

// host/probe.cu. It is never launched: its thread limit tells the host whether the loaded code has wgmma.
constexpr int kWarpgroupThreads = 128;
Kernel get_probe_kernel();

}  // namespace cw::cuda
