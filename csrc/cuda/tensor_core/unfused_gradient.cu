// The second GEMM of the unfused path: multiplies the stored derivatives by the columns, and adds the result
// to the gradient.
#include "unfused.cuh"

namespace cw::cuda {
namespace {

using namespace unfused;

template <class Mma>
struct alignas(128) Stage {
  SplitHalfTile<WarpLayout<Mma>::kStageK, kTileRows> columns;
  StoredOperand operands[WarpLayout<Mma>::kStepsPerStage];
  SubtileHeader header;
};

// Zeroes the columns of `fallback_mask`, in which a DerivativeSubtile holds float32 derivatives.
template <int kSteps>
CW_DEVICE void clear_fallback_columns(uint64_t fallback_mask, Operand (&operand_a)[kSteps]) {
  fallback_mask >>= get_lane_column(0);
  CW_UNROLL
  for (int index = 0; index < 4 * kSteps; ++index) {
    const unsigned bits = unsigned(fallback_mask >> index / 2 * kMmaN);
    const uint32_t mask = (bits & 1 ? 0 : 0xffff) | (bits & 2 ? 0 : 0xffff0000);
    operand_a[index / 4].hi[index % 4] &= mask;
    operand_a[index / 4].lo[index % 4] &= mask;
  }
}

// Adds the stage's derivatives times its columns to `sums`. The stage begins at `first_step` of its subtile.
template <class Mma, bool kHasLo>
CW_DEVICE void multiply_stage(const Stage<Mma>& stage, int first_step, WarpTile (&sums)[kTilesPerWarp]) {
  using Layout = WarpLayout<Mma>;
  Operand operand_a[Layout::kOperandACount][Layout::kStepsPerStage];
  float scale_factors[Layout::kOperandACount][2];
  CW_UNROLL
  for (int index = 0; index < Layout::kOperandACount; ++index) {
    const int m = Layout::get_m(index);
    CW_UNROLL
    for (int step = 0; step < Layout::kStepsPerStage; ++step) {
      const AccessType hi = stage.operands[step].hi[m][get_lane_index()];
      const AccessType lo = stage.operands[step].lo[m][get_lane_index()];
      operand_a[index][step] = {{hi[0], hi[1], hi[2], hi[3]}, {lo[0], lo[1], lo[2], lo[3]}};
    }
    CW_UNROLL
    for (int row_index = 0; row_index < 2; ++row_index) {
      scale_factors[index][row_index] = stage.header.scale_factors[m * kWarpTileM + get_lane_row(row_index)];
    }
    if (const uint64_t fallback_mask = stage.header.fallback_masks[m]) {
      clear_fallback_columns(fallback_mask >> kMmaK * first_step, operand_a[index]);
    }
  }
  Mma::template add_gradient_products<kHasLo>(operand_a, scale_factors, stage.columns,
                                              Layout::get_n(0) * kWarpTileN, kWarpTileN, sums);
}

// Adds the fallback columns to `sums`, and stores the gradient of warp tile m for 64 coordinates from
// `k_offset`.
CW_DEVICE void run_epilogue(const KernelParams& params, const WorkItem& work,
                            const DerivativeSubtile* subtiles, int m, int k_offset, WarpTile& sums) {
  constexpr int kMaxSubtileCount = kMaxChunkWidth * kWarpTileCountN;
  static_assert(kMaxSubtileCount <= kWarpSize, "each lane reads the fallback mask of one subtile");
  const PackedInput& packed = params.packed;
  const int subtile_count = work.columns.size() * kWarpTileCountN, row_offset = m * kWarpTileM;
  const unsigned packed_row = params.get_packed_row(work.batch_index, work.tile) + row_offset;
  const bool has_fallback =
      int(get_lane_index()) < subtile_count && subtiles[get_lane_index()].header.fallback_masks[m] != 0;
  float derivative_sums[2] = {};
  CW_UNROLL
  for (int offset = 0; offset < kMaxSubtileCount; offset += kQuadSize) {
    const int index = offset + get_lane_index() % kQuadSize;
    CW_UNROLL
    for (int row_index = 0; row_index < 2; ++row_index) {
      derivative_sums[row_index] +=
          index < subtile_count ? subtiles[index].derivative_sums[row_offset + get_lane_row(row_index)] : 0;
    }
  }

  for (unsigned pending = __ballot_sync(kFullMask, has_fallback); pending; pending &= pending - 1) {
    const int index = __ffs(pending) - 1;
    const UncenteredRows input(
        packed, packed.dim, packed_row,
        params.get_packed_row(work.batch_index, work.columns.begin) + index * kWarpTileN);
    for (uint64_t fallback_mask = subtiles[index].header.fallback_masks[m]; fallback_mask;) {
      const ColumnGroup group(fallback_mask);
      float derivatives[kGroupPairs];
      CW_UNROLL
      for (int pair = 0; pair < kGroupPairs; ++pair) {
        const int j = pair % kGroupColumns;
        const float derivative =
            subtiles[index].load_fallback_derivative(m, pair / kGroupColumns, group.columns[j]);
        derivatives[pair] = j < group.count ? derivative : 0;
      }
      add_fallback_gradient(params, input, group, derivatives, k_offset, sums);
    }
  }

  const int column_tile = params.chunk.columns.begin;
  const int64_t offset =
      get_component_index(packed_row + get_lane_row(0), k_offset + get_lane_column(0), packed.dim);
  store_gradient(params, work, row_offset, k_offset,
                 float(params.get_gradient_factor(work.batch_index, work.tile, column_tile)),
                 column_tile != params.get_column_tiles(work.tile).begin, derivative_sums, sums,
                 [&](int row_index, int fragment) {
                   const int64_t index =
                       offset + get_component_index(8 * row_index, kMmaN * fragment, packed.dim);
                   return SplitHalf2{packed.hi[index], packed.lo[index]};
                 });
}

// A block multiplies the derivatives of one row tile, over a split of the chunk's columns, by 128 coordinates
// of those columns.
template <class Mma>
__global__ void __launch_bounds__(kThreads, 1) unfused_gradient(const __grid_constant__ KernelParams params) {
  if constexpr (ptx::kIsCompiled<Mma>) {
    using Layout = WarpLayout<Mma>;
    constexpr int kStagesPerSubtile = kStepsPerWarpTile / Layout::kStepsPerStage;
    const PackedInput& packed = params.packed;
    const TileChunk& chunk = params.chunk;
    const unsigned blocks_per_item = divide_up(params.dim, kTileRows),
                   item_index = blockIdx.x / blocks_per_item;
    const int split_index = item_index % params.split_count;
    const int tile = chunk.rows.begin + item_index / params.split_count % chunk.rows.size();
    if (!params.needs_grad(tile) || !params.get_column_tiles(tile).contains(chunk.columns.begin)) return;
    const WorkItem work{int(item_index / params.split_count / chunk.rows.size()), tile, split_index,
                        chunk.columns.get_split(split_index, params.split_count)};
    const int block_k_offset = blockIdx.x % blocks_per_item * kTileRows;
    const auto get_k_offset = [&](int index) { return block_k_offset + Layout::get_n(index) * kWarpTileN; };
    const auto get_first_step = [](unsigned index) {
      return index % kStagesPerSubtile * Layout::kStepsPerStage;
    };
    const DerivativeSubtile* const subtiles = get_subtiles(chunk, work.batch_index, tile, work.columns.begin);

    WarpTile sums[kTilesPerWarp] = {};
    dispatch_bool(packed.has_lo[work.batch_index], [&](auto has_lo) {
      constexpr bool kHasLo = decltype(has_lo)::value;
      const auto copy_stage = [&](Stage<Mma>& stage, unsigned index) {
        const DerivativeSubtile& subtile = subtiles[index / kStagesPerSubtile];
        copy_object_async<kThreads>(stage.operands, subtile.operands + get_first_step(index));
        copy_object_async<kThreads>(stage.header, &subtile.header);
        const unsigned packed_row =
            params.get_packed_row(work.batch_index, work.columns.begin) + index * Layout::kStageK;
        stage.columns.template copy_async<kThreads>(packed, packed.dim, packed_row, block_k_offset, kHasLo);
      };
      run_pipeline<Mma>(get_shared_storage<Stage<Mma>[kStageCount]>(),
                        work.columns.size() * kWarpTileCountN * kStagesPerSubtile, copy_stage,
                        [&](const Stage<Mma>& stage, unsigned index) {
                          if (!Mma::kIsWarpgroup && get_k_offset(0) >= params.dim) return;
                          multiply_stage<Mma, kHasLo>(stage, get_first_step(index), sums);
                        });
    });
    CW_UNROLL
    for (int index = 0; index < kTilesPerWarp; ++index) {
      if (get_k_offset(index) >= params.dim) continue;
      run_epilogue(params, work, subtiles, Layout::get_m(index), get_k_offset(index), sums[index]);
    }
  }
}

template <class Mma>
Kernel make_kernel() {
  return {unfused_gradient<Mma>, kThreads, kStageCount * sizeof(Stage<Mma>)};
}

}  // namespace

Kernel get_unfused_gradient_kernel(MmaKind mma) {
  return mma == MmaKind::warpgroup ? make_kernel<WarpgroupMma>() : make_kernel<WarpMma>();
}

}  // namespace cw::cuda
