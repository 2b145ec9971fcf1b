// Both GEMMs in one kernel, for rows short enough that a warp keeps 16 of them and their gradient in
// registers.
#include "fallback.cuh"
#include "warp_mma.cuh"
#include "warp_tile.cuh"
#include "warpgroup_mma.cuh"

namespace cw::cuda {
namespace {

template <class MmaType, int kPackedDim>
struct KernelTraits {
  using Mma = MmaType;
  static constexpr int kDim = kPackedDim;

  // At D = 128 a GPU with 100 KB of shared memory per SM holds one block, so that block has eight warps.
  static constexpr int kTileRows = kDim == 128 && !Mma::kIsWarpgroup ? 128 : 64;
  static constexpr int kThreads = kTileRows * kFusedThreadsPerRow;
  static constexpr int kStagesPerTile = kTileRows / kWarpTileN;

  // The highest occupancy at which no register spills.
  static constexpr bool kHasThreeBlocks =
      kDim == 32 || (kDim == 64 && (Mma::kIsWarpgroup || ptx::kArchitecture == 80));
  static constexpr int kBlocksPerSm = kDim == 16 ? 4 : kHasThreeBlocks ? 3 : 256 / kThreads;
};

static_assert(kFusedThreadsPerRow * kWarpTileM == kWarpSize);

// A pipeline stage: 64 columns in shared memory.
template <class Traits>
struct alignas(128) Stage {
  SplitHalfTile<kWarpTileN, Traits::kDim> columns;
  RowMetadata metadata;

  // Starts to copy the packed rows from 64 * index.
  CW_DEVICE void copy_async(const PackedInput& packed, unsigned index, bool has_lo) {
    columns.template copy_async<Traits::kThreads>(packed, Traits::kDim, index * kWarpTileN, 0, has_lo);
    copy_object_async<Traits::kThreads>(metadata, packed.metadata + index);
    ptx::commit_copies();
  }
};

template <class Traits>
struct SharedStorage {
  Stage<Traits> stages[2];
  BlockReduce<Traits::kThreads> block_reduce;

  // These are accessed at most once per stage, so they are kept out of registers.
  WorkItem work;
  RowConstants row_constants[Traits::kThreads / kQuadSize];
  double values[Traits::kThreads], chunk_values[Traits::kThreads];
};

// A warp's 16 rows, and their gradient accumulators in the form that store_gradient takes.
template <int kDim>
struct WarpState {
  Operand rows[kDim / kMmaK];
  AccumulatorFragment sums[1][kDim / kMmaN];
  float derivative_sums[2];

  CW_DEVICE void load_rows(const PackedInput& packed, unsigned packed_row) {
    const int64_t offset = get_component_index(packed_row + get_lane_row(0), get_lane_column(0), kDim);
    CW_UNROLL
    for (int step = 0; step < kDim / kMmaK; ++step) {
      CW_UNROLL
      for (int e = 0; e < 4; ++e) {
        const int64_t index = offset + get_component_index(e % 2 * 8, kMmaK * step + e / 2 * 8, kDim);
        rows[step].hi[e] = packed.hi[index];
        rows[step].lo[e] = packed.lo[index];
      }
    }
  }

  CW_DEVICE void clear_gradient() {
    CW_UNROLL
    for (auto& fragment : sums[0]) fragment[0] = fragment[1] = fragment[2] = fragment[3] = 0;
    derivative_sums[0] = derivative_sums[1] = 0;
  }
};

CW_DEVICE int get_warp_row_offset() { return get_warp_index() * kWarpTileM; }

// Adds the columns of a stage to the warp's gradient, and returns this lane's sum of the radial function.
// `stage_index` counts through all tiles of the batch element.
template <class Traits>
CW_DEVICE float process_stage(const KernelParams& params, const WorkItem& work, unsigned stage_index,
                              bool has_lo, bool needs_grad, const SharedStorage<Traits>& shared,
                              WarpState<Traits::kDim>& state) {
  using Mma = typename Traits::Mma;
  const Stage<Traits>& stage = shared.stages[stage_index % 2];
  const int column_tile = stage_index / Traits::kStagesPerTile;
  const int row_offset = get_warp_row_offset();
  const int column_offset = stage_index % Traits::kStagesPerTile * kWarpTileN;
  WarpTile tile[1];
  dispatch_bool(has_lo, [&](auto kHasLo) {
    // The compiler removes an addition to -0, but not one to +0.
    for_each_element(tile[0], [](float& element, int, int) { element = -0.0f; });
    Mma::template add_dot_products<decltype(kHasLo)::value>([&](int, int step) { return state.rows[step]; },
                                                            stage.columns, 0, params.dim, tile);
  });
  const RowConstants& rows = shared.row_constants[threadIdx.x / kQuadSize];
  convert_products_to_t(rows, stage.metadata, column_tile == work.tile ? row_offset - column_offset : -1,
                        tile[0]);
  uint64_t fallback_mask = check_cancellation(rows, tile[0]);
  float value = convert_t_to_derivatives(params, rows, stage.metadata, tile[0]);

  if (needs_grad) {
    Operand operand_a[1][kWarpTileN / kMmaK];
    float scale_factors[1][2];
    convert_derivatives_to_operand(stage.metadata, tile[0], operand_a[0], scale_factors[0],
                                   state.derivative_sums);
    dispatch_bool(has_lo, [&](auto kHasLo) {
      Mma::template add_gradient_products<decltype(kHasLo)::value>(operand_a, scale_factors, stage.columns, 0,
                                                                   params.dim, state.sums);
    });
  }

  while (fallback_mask) {
    const int batch_index = shared.work.batch_index;
    const UncenteredRows input(params.packed, Traits::kDim,
                               params.get_packed_row(batch_index, work.tile) + row_offset,
                               params.get_packed_row(batch_index, column_tile) + column_offset);
    const ColumnGroup group(fallback_mask);
    float derivatives[kGroupPairs];
    value += compute_fallback_derivatives(
        params, batch_index, input, get_bounds(params, work.tile, row_offset, column_tile, column_offset),
        group, derivatives);
    if (needs_grad) add_fallback_gradient(params, input, group, derivatives, 0, state.sums[0]);
  }
  return value;
}

// A block gives each warp 16 rows of its tile, and streams the columns of its split through shared memory. As
// in attention, the warp multiplies its rows by the columns, turns the result into derivatives in registers,
// and multiplies those by the same columns. The MMAs of one block overlap the arithmetic of the SM's others.
template <class Traits>
__global__ void __launch_bounds__(Traits::kThreads, Traits::kBlocksPerSm)
    fused(const __grid_constant__ KernelParams params) {
  if constexpr (ptx::kIsCompiled<typename Traits::Mma>) {
    static_assert(sizeof(SharedStorage<Traits>) <= Traits::Mma::kMaxSharedBytes);
    constexpr int kStagesPerTile = Traits::kStagesPerTile;
    auto& shared = get_shared_storage<SharedStorage<Traits>>();
    const WorkItem work = params.get_work_item(blockIdx.x);
    const unsigned packed_row = params.get_packed_row(work.batch_index, work.tile) + get_warp_row_offset();
    const unsigned stage_offset = work.batch_index * params.tile_count * kStagesPerTile;
    const bool has_lo = params.packed.has_lo[work.batch_index], needs_grad = params.needs_grad(work.tile);
    const auto prefetch_stage = [&](unsigned index) {
      if (int(index) >= work.columns.end * kStagesPerTile) return;
      shared.stages[index % 2].copy_async(params.packed, stage_offset + index, has_lo);
    };
    prefetch_stage(work.columns.begin * kStagesPerTile);
    if (threadIdx.x == 0) shared.work = work;
    WarpState<Traits::kDim> state;
    state.load_rows(params.packed, packed_row);
    if (threadIdx.x % kQuadSize == 0) {
      shared.row_constants[threadIdx.x / kQuadSize] =
          load_row_constants(params, work.batch_index, packed_row);
    }

    double& value = shared.values[threadIdx.x] = 0;
    double& chunk_value = shared.chunk_values[threadIdx.x];
    for (Range chunk{0, work.columns.begin}; chunk.end < work.columns.end;) {
      chunk = params.get_accumulation_chunk(chunk.end, work.columns.end);
      state.clear_gradient();
      chunk_value = 0;
      for (int index = chunk.begin * kStagesPerTile; index < chunk.end * kStagesPerTile; ++index) {
        ptx::wait_for_copies<0>();
        Traits::Mma::fence_copies();
        __syncthreads();  // This stage has arrived, and the previous one has been read.
        prefetch_stage(index + 1);
        const float stage_value = process_stage(params, work, index, has_lo, needs_grad, shared, state);
        chunk_value += params.get_symmetry_factor(work.tile, index / kStagesPerTile) * stage_value;
      }
      const int batch_index = shared.work.batch_index;
      value += params.get_pair_coefficient(batch_index, work.tile, chunk.begin) * chunk_value;
      if (!needs_grad) continue;
      store_gradient(params, shared.work, get_warp_row_offset(), 0,
                     float(params.get_gradient_factor(batch_index, work.tile, chunk.begin)),
                     chunk.begin != shared.work.columns.begin, state.derivative_sums, state.sums[0],
                     [&](int row_index, int fragment) {
                       const Operand& rows = state.rows[fragment / 2];
                       const int e = fragment % 2 * 2 + row_index;
                       return SplitHalf2{rows.hi[e], rows.lo[e]};
                     });
    }
    store_work_item_sum(params, shared.block_reduce, value);
  }
}

template <class Mma, int kDim = kMinFusedDim>
Kernel select_kernel(int packed_dim) {
  if constexpr (kDim < kMaxFusedDim) {
    if (packed_dim > kDim) return select_kernel<Mma, 2 * kDim>(packed_dim);
  }
  using Traits = KernelTraits<Mma, kDim>;
  static_assert(Traits::kStagesPerTile * kWarpTileN == Traits::kTileRows);
  return {fused<Traits>, Traits::kThreads, sizeof(SharedStorage<Traits>)};
}

}  // namespace

Kernel get_fused_kernel(MmaKind mma, int packed_dim) {
  return mma == MmaKind::warpgroup ? select_kernel<WarpgroupMma>(packed_dim)
                                   : select_kernel<WarpMma>(packed_dim);
}

}  // namespace cw::cuda
