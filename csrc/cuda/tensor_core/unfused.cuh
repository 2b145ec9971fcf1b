// What the two GEMM kernels of the unfused path share. For long rows, unfused_derivatives.cu stores the
// derivatives of one TileChunk, and unfused_gradient.cu reads them back while they are in the L2 cache.
#pragma once

#include <cstring>

#include "fallback.cuh"
#include "warp_mma.cuh"
#include "warp_tile.cuh"
#include "warpgroup_mma.cuh"

namespace cw::cuda::unfused {

// A block's 128 x 128 result is a grid of 8 x 2 warp tiles, indexed by (m, n). Each of 8 warps holds two.
constexpr int kTileRows = kUnfusedTileRows;
constexpr int kWarpTileCountM = kTileRows / kWarpTileM, kWarpTileCountN = kTileRows / kWarpTileN;
constexpr int kTilesPerWarp = 2, kThreads = kWarpTilesPerTile / kTilesPerWarp * kWarpSize;
constexpr int kStageCount = 3, kStepsPerWarpTile = kWarpTileN / kMmaK;

static_assert(kWarpTilesPerTile == kWarpTileCountM * kWarpTileCountN);

// With mma.sync a warp's two tiles have the same n, which needs the fewest ldmatrix loads. With wgmma they
// have the same m, because only operand A passes through registers.
template <class Mma>
struct WarpLayout {
  static constexpr int kOperandACount = Mma::kIsWarpgroup ? 1 : kTilesPerWarp;
  static constexpr int kStepsPerStage = Mma::kIsWarpgroup ? 4 : 2, kStageK = kStepsPerStage * kMmaK;

  static CW_DEVICE int get_m(int index) {
    return Mma::kIsWarpgroup ? get_warp_index() : get_warp_index() / kWarpTileCountN * kTilesPerWarp + index;
  }
  static CW_DEVICE int get_n(int index) {
    return Mma::kIsWarpgroup ? index : get_warp_index() % kWarpTileCountN;
  }
};

// Operand A of the second GEMM for 128 rows and 16 columns, in register layout.
struct StoredOperand {
  AccessType hi[kWarpTileCountM][kWarpSize], lo[kWarpTileCountM][kWarpSize];
};

struct alignas(16) SubtileHeader {
  float scale_factors[kTileRows];
  uint64_t fallback_masks[kWarpTileCountM];
};

// The derivatives of 128 rows and 64 columns. Operand A is zero in a fallback column, so its 2 x 16 bits hold
// the pair's float32 derivative instead, and the gradient kernel masks them out of the operand.
struct alignas(128) DerivativeSubtile {
  StoredOperand operands[kStepsPerWarpTile];
  SubtileHeader header;
  float derivative_sums[kTileRows];

  // These address the pair of `column` and row get_lane_row(row_index) of warp tile m. The store must follow
  // that of the operand: it is by the same thread in unfused_derivatives, and after a barrier in
  // split_k_reduce.
  CW_DEVICE void store_fallback_derivative(int m, int row_index, int column, float derivative) {
    if (int(get_lane_index()) != get_owner_lane(column)) return;
    StoredOperand& operand = operands[column / kMmaK];
    const auto store_bits = [&](AccessType& registers, uint16_t bits) {
      memcpy(reinterpret_cast<uint16_t*>(&registers[get_register_index(row_index, column)]) + column % 2,
             &bits, sizeof bits);
    };
    store_bits(operand.hi[m][get_lane_index()], uint16_t(__float_as_uint(derivative) >> 16));
    store_bits(operand.lo[m][get_lane_index()], uint16_t(__float_as_uint(derivative)));
  }

  CW_DEVICE float load_fallback_derivative(int m, int row_index, int column) const {
    const StoredOperand& operand = operands[column / kMmaK];
    const int lane = get_owner_lane(column), index = get_register_index(row_index, column);
    const int shift = column % 2 * 16;
    return __uint_as_float(operand.hi[m][lane][index] >> shift << 16 |
                           uint16_t(operand.lo[m][lane][index] >> shift));
  }

 private:
  static CW_DEVICE int get_owner_lane(int column) {
    return get_lane_index() / kQuadSize * kQuadSize + column % 8 / 2;
  }
  static CW_DEVICE int get_register_index(int row_index, int column) {
    return column % kMmaK / 8 * 2 + row_index;
  }
};

// Returns the index of a pair of tiles in the arrays of the TileChunk.
CW_DEVICE int64_t get_index_in_chunk(const TileChunk& chunk, int batch_index, int tile, int column_tile) {
  const int64_t row = int64_t(batch_index) * chunk.rows.size() + tile - chunk.rows.begin;
  return row * chunk.columns.size() + column_tile - chunk.columns.begin;
}

CW_DEVICE DerivativeSubtile* get_subtiles(const TileChunk& chunk, int batch_index, int tile,
                                          int column_tile) {
  return static_cast<DerivativeSubtile*>(chunk.derivatives) +
         get_index_in_chunk(chunk, batch_index, tile, column_tile) * kWarpTileCountN;
}

// A multistage mainloop. For each index below `count`, produce(stage, index) starts the copies to a stage,
// and consume(stage, index) runs once they have arrived, with those of the next stages in flight.
template <class Mma, class Stage, class Produce, class Consume>
CW_DEVICE void run_pipeline(Stage (&stages)[kStageCount], unsigned count, Produce produce, Consume consume) {
  static_assert(sizeof(stages) <= Mma::kMaxSharedBytes);
  const auto prefetch_stage = [&](unsigned index) {
    if (index < count) produce(stages[index % kStageCount], index);
    ptx::commit_copies();
  };
  for (unsigned index = 0; index < kStageCount - 1; ++index) prefetch_stage(index);
  for (unsigned index = 0; index < count; ++index) {
    ptx::wait_for_copies<kStageCount - 2>();
    Mma::fence_copies();
    __syncthreads();  // This stage has arrived, and the previous one has been read.
    prefetch_stage(index + kStageCount - 1);
    consume(stages[index % kStageCount], index);
  }
}

}  // namespace cw::cuda::unfused
