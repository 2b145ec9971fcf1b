// The first GEMM of the unfused path: dot products of 128 x 128 tiles, with an epilogue that computes their
// values and stores their derivatives.
//
// Under split-K, unfused_derivatives stores partial dot products instead, and split_k_reduce adds them and
// runs the epilogue.
#include "unfused.cuh"

namespace cw::cuda {
namespace {

using namespace unfused;

// The partial dot products of one pair of tiles and one split of the coordinates, in register layout.
struct ProductTile {
  Vector<float, 4> fragments[kWarpTileCountM][kWarpTileCountN][kFragmentCount][kWarpSize];
};

// The pair of tiles with a given index in the launch.
struct TilePair {
  int batch_index, tile, column_tile;

  CW_DEVICE TilePair(const TileChunk& chunk, unsigned index) {
    column_tile = chunk.columns.begin + index % chunk.get_launch_width();
    index /= chunk.get_launch_width();
    tile = chunk.rows.begin + index % chunk.rows.size();
    batch_index = index / chunk.rows.size();
  }

  CW_DEVICE bool is_active(const KernelParams& params) const {
    return params.chunk.columns.contains(column_tile) && params.get_column_tiles(tile).contains(column_tile);
  }

  CW_DEVICE ProductTile* get_products(const TileChunk& chunk) const {
    return static_cast<ProductTile*>(chunk.products) +
           get_index_in_chunk(chunk, batch_index, tile, column_tile) * chunk.split_k_count;
  }

  // Adds a block's sum of the radial function to partial sum `index` of this pair's position in the chunk.
  CW_DEVICE void add_partial_sum(const KernelParams& params, int index, double sum) const {
    if (threadIdx.x != 0) return;
    const TileChunk& chunk = params.chunk;
    const int64_t position = int64_t(tile) * chunk.max_width + column_tile - chunk.columns.begin;
    double& partial_sum = params.partial_sums[int64_t(batch_index) * params.partial_sum_count +
                                              position * chunk.count_partial_sums_per_tile() + index];
    const double coefficient = params.get_pair_coefficient(batch_index, tile, column_tile) *
                               params.get_symmetry_factor(tile, column_tile);
    partial_sum = (chunk.is_first() ? 0 : partial_sum) + coefficient * sum;
  }
};

// The epilogue of warp tile (m, n) of a pair of tiles. Both methods return this lane's sum of the radial
// function.
class Epilogue {
 public:
  CW_DEVICE Epilogue(const KernelParams& params, const TilePair& pair, int m, int n)
      : params_(params),
        batch_index_(pair.batch_index),
        m_(m),
        packed_row_(params.get_packed_row(pair.batch_index, pair.tile) + m * kWarpTileM),
        packed_column_(params.get_packed_row(pair.batch_index, pair.column_tile) + n * kWarpTileN),
        bounds_(get_bounds(params, pair.tile, m * kWarpTileM, pair.column_tile, n * kWarpTileN)),
        output_(params.needs_grad(pair.tile)
                    ? get_subtiles(params.chunk, pair.batch_index, pair.tile, pair.column_tile) + n
                    : nullptr) {}

  // Turns dot products into stored derivatives, and sets `fallback_mask` to the columns that it omits.
  CW_DEVICE float process_products(WarpTile& tile, uint64_t& fallback_mask) const {
    const RowMetadata& columns = params_.packed.get_metadata(packed_column_);
    const RowConstants rows = load_row_constants(params_, batch_index_, packed_row_);
    convert_products_to_t(rows, columns, bounds_.diagonal, tile);
    fallback_mask = check_cancellation(rows, tile);
    const float value = convert_t_to_derivatives(params_, rows, columns, tile);
    if (output_) store_derivatives(columns, tile, fallback_mask);
    return value;
  }

  CW_DEVICE float process_fallback_columns(uint64_t fallback_mask) const {
    float value = 0;
    while (fallback_mask) {
      const UncenteredRows input(params_.packed, params_.packed.dim, packed_row_, packed_column_);
      const ColumnGroup group(fallback_mask);
      float derivatives[kGroupPairs];
      value += compute_fallback_derivatives(params_, batch_index_, input, bounds_, group, derivatives);
      CW_UNROLL
      for (int pair = 0; pair < kGroupPairs; ++pair) {
        if (output_ && pair % kGroupColumns < group.count) {
          output_->store_fallback_derivative(m_, pair / kGroupColumns, group.columns[pair % kGroupColumns],
                                             derivatives[pair]);
        }
      }
    }
    return value;
  }

 private:
  CW_DEVICE void store_derivatives(const RowMetadata& columns, WarpTile& derivatives,
                                   uint64_t fallback_mask) const {
    Operand operand_a[kStepsPerWarpTile];
    float scale_factors[2], derivative_sums[2] = {};
    convert_derivatives_to_operand(columns, derivatives, operand_a, scale_factors, derivative_sums);
    CW_UNROLL
    for (int step = 0; step < kStepsPerWarpTile; ++step) {
      const auto &hi = operand_a[step].hi, &lo = operand_a[step].lo;
      output_->operands[step].hi[m_][get_lane_index()] = {hi[0], hi[1], hi[2], hi[3]};
      output_->operands[step].lo[m_][get_lane_index()] = {lo[0], lo[1], lo[2], lo[3]};
    }
    CW_UNROLL
    for (int row_index = 0; row_index < 2; ++row_index) {
      const float derivative_sum = reduce_lanes_sum(kQuadSize, derivative_sums[row_index]);
      if (get_lane_index() % kQuadSize != 0) continue;
      const int row = m_ * kWarpTileM + get_lane_row(row_index);
      output_->header.scale_factors[row] = scale_factors[row_index];
      output_->derivative_sums[row] = derivative_sum;
    }
    if (get_lane_index() == 0) output_->header.fallback_masks[m_] = fallback_mask;
  }

  const KernelParams& params_;
  const int batch_index_, m_;
  const unsigned packed_row_, packed_column_;
  const WarpTileBounds bounds_;
  DerivativeSubtile* const output_;  // null if the rows need no gradient
};

template <class Mma>
struct GemmSharedStorage {
  struct Stage {
    SplitHalfTile<kTileRows, WarpLayout<Mma>::kStageK> rows, columns;
  } stages[kStageCount];
  BlockReduce<kThreads> block_reduce;
};

// Adds this warp's dot products over one split of the coordinates to `products`.
template <class Mma>
CW_DEVICE void multiply_tiles(const KernelParams& params, const TilePair& pair, int split_k_index,
                              GemmSharedStorage<Mma>& shared, WarpTile (&products)[kTilesPerWarp]) {
  using Layout = WarpLayout<Mma>;
  using Stage = typename GemmSharedStorage<Mma>::Stage;
  const PackedInput& packed = params.packed;
  const Range stages = Range{0, int(divide_up(params.dim, Layout::kStageK))}.get_split(
      split_k_index, params.chunk.split_k_count);
  const unsigned packed_row = params.get_packed_row(pair.batch_index, pair.tile);
  const unsigned packed_column = params.get_packed_row(pair.batch_index, pair.column_tile);
  dispatch_bool(packed.has_lo[pair.batch_index], [&](auto has_lo) {
    constexpr bool kHasLo = decltype(has_lo)::value;
    const auto copy_stage = [&](Stage& stage, int index) {
      const int k_offset = (stages.begin + index) * Layout::kStageK;
      stage.rows.template copy_async<kThreads>(packed, packed.dim, packed_row, k_offset, kHasLo);
      stage.columns.template copy_async<kThreads>(packed, packed.dim, packed_column, k_offset, kHasLo);
    };
    run_pipeline<Mma>(shared.stages, stages.size(), copy_stage, [&](const Stage& stage, int index) {
      const auto load_rows = [&](int i, int step) {
        return stage.rows.template load_operand_a<kHasLo>(Layout::get_m(i) * kWarpTileM, kMmaK * step);
      };
      Mma::template add_dot_products<kHasLo>(load_rows, stage.columns, Layout::get_n(0) * kWarpTileN,
                                             params.dim - (stages.begin + index) * Layout::kStageK, products);
    });
  });
}

// A block multiplies the rows of one tile by those of another, over one split of the coordinates.
template <class Mma>
__global__ void __launch_bounds__(kThreads, 1)
    unfused_derivatives(const __grid_constant__ KernelParams params) {
  if constexpr (ptx::kIsCompiled<Mma>) {
    auto& shared = get_shared_storage<GemmSharedStorage<Mma>>();
    const int split_k_count = params.chunk.split_k_count, split_k_index = blockIdx.x % split_k_count;
    const TilePair pair(params.chunk, blockIdx.x / split_k_count);
    double value = 0;
    if (pair.is_active(params)) {
      WarpTile products[kTilesPerWarp] = {};
      multiply_tiles(params, pair, split_k_index, shared, products);
      // The epilogue is large, so it is compiled once, and each iteration moves the next tile to products[0].
      CW_NO_UNROLL
      for (int index = 0; index < kTilesPerWarp; ++index) {
        const int m = WarpLayout<Mma>::get_m(index), n = WarpLayout<Mma>::get_n(index);
        if (split_k_count > 1) {
          auto& fragments = pair.get_products(params.chunk)[split_k_index].fragments[m][n];
          CW_UNROLL
          for (int fragment = 0; fragment < kFragmentCount; ++fragment) {
            const AccumulatorFragment& partial = products[0][fragment];
            fragments[fragment][get_lane_index()] = {partial[0], partial[1], partial[2], partial[3]};
          }
        } else {
          const Epilogue epilogue(params, pair, m, n);
          uint64_t fallback_mask;
          value += epilogue.process_products(products[0], fallback_mask);
          value += epilogue.process_fallback_columns(fallback_mask);
        }
        static_assert(kTilesPerWarp == 2);
        CW_UNROLL
        for (int e = 0; e < 4 * kFragmentCount; ++e) products[0][e / 4][e % 4] = products[1][e / 4][e % 4];
      }
    }
    if (split_k_count == 1) pair.add_partial_sum(params, 0, shared.block_reduce.compute_sum(value));
  }
}

struct ReduceSharedStorage {
  Vector<float, 4> fragments[kFragmentCount][kWarpSize];
  uint64_t fallback_mask;
  BlockReduce<kThreads> block_reduce;
};

static_assert(kThreads == kFragmentCount * kWarpSize);

// The highest occupancy at which no register spills.
constexpr int kReduceBlocksPerSm = ptx::kArchitecture < 100 ? 2 : 1;

// A block completes one warp tile. Each warp adds the splits of one fragment in order, warp 0 runs the
// epilogue on the sums, and each warp then processes the fallback columns of its fragment.
__global__ void __launch_bounds__(kThreads, kReduceBlocksPerSm)
    split_k_reduce(const __grid_constant__ KernelParams params) {
  if constexpr (ptx::kHasTensorCores) {
    auto& shared = get_shared_storage<ReduceSharedStorage>();
    const int warp_tile_index = blockIdx.x % kWarpTilesPerTile;
    const int m = warp_tile_index / kWarpTileCountN, n = warp_tile_index % kWarpTileCountN;
    const TilePair pair(params.chunk, blockIdx.x / kWarpTilesPerTile);
    float value = 0;
    if (pair.is_active(params)) {
      const ProductTile* const splits = pair.get_products(params.chunk);
      Vector<float, 4> sum{};
#pragma unroll 8
      for (int index = 0; index < params.chunk.split_k_count; ++index) {
        const Vector<float, 4> partial = splits[index].fragments[m][n][get_warp_index()][get_lane_index()];
        CW_UNROLL
        for (int e = 0; e < 4; ++e) sum[e] += partial[e];
      }
      shared.fragments[get_warp_index()][get_lane_index()] = sum;
      __syncthreads();  // The sums have been written.

      const Epilogue epilogue(params, pair, m, n);
      if (get_warp_index() == 0) {
        WarpTile products;
        CW_UNROLL
        for (int index = 0; index < 4 * kFragmentCount; ++index) {
          products[index / 4][index % 4] = shared.fragments[index / 4][get_lane_index()][index % 4];
        }
        uint64_t fallback_mask;
        value = epilogue.process_products(products, fallback_mask);
        if (get_lane_index() == 0) shared.fallback_mask = fallback_mask;
      }
      __syncthreads();  // The mask, and the operands that fallback derivatives replace, have been written.
      const uint64_t fragment_mask = uint64_t(0xff) << kMmaN * get_warp_index();
      value += epilogue.process_fallback_columns(shared.fallback_mask & fragment_mask);
    }
    pair.add_partial_sum(params, warp_tile_index, shared.block_reduce.compute_sum(value));
  }
}

template <class Mma>
Kernel make_kernel() {
  return {unfused_derivatives<Mma>, kThreads, sizeof(GemmSharedStorage<Mma>)};
}

}  // namespace

int64_t get_derivative_tile_bytes() { return kWarpTileCountN * sizeof(DerivativeSubtile); }
int64_t get_product_tile_bytes() { return sizeof(ProductTile); }

Kernel get_unfused_derivatives_kernel(MmaKind mma) {
  return mma == MmaKind::warpgroup ? make_kernel<WarpgroupMma>() : make_kernel<WarpMma>();
}

Kernel get_split_k_reduce_kernel() { return {split_k_reduce, kThreads, sizeof(ReduceSharedStorage)}; }

}  // namespace cw::cuda
