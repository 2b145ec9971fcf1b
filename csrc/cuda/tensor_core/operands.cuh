// The operands of the two GEMMs, which reach float32 accuracy on float16 tensor cores as
// a b = a.hi b.hi + a.hi b.lo + a.lo b.hi. warp_mma.cuh and warpgroup_mma.cuh compute them behind one
// interface.
//
// A warp tile is 16 x 64 results, in fragments of 16 x 8. A lane holds four elements of each fragment:
// element e is in row get_lane_row(e / 2) and column get_lane_column(e % 2).
#pragma once

#include "split_half.cuh"

namespace cw::cuda {

constexpr int kWarpTileM = 16, kWarpTileN = 64;
constexpr int kMmaN = 8, kMmaK = 16;
constexpr int kFragmentCount = kWarpTileN / kMmaN;
constexpr int kQuadSize = 4;  // adjacent lanes that hold the same rows

using AccumulatorFragment = float[4];
using WarpTile = AccumulatorFragment[kFragmentCount];

CW_DEVICE int get_lane_row(int row_index) { return get_lane_index() / kQuadSize + 8 * row_index; }
CW_DEVICE int get_lane_column(int index) { return get_lane_index() % kQuadSize * 2 + index; }

// A 16 x 16 matrix in registers: one operand A of an MMA, or two operands B.
struct Operand {
  uint32_t hi[4], lo[4];
};

using AccessType = Vector<uint32_t, 4>;  // the 16 bytes of one cp.async, and of one row of ldmatrix

// Starts to copy sizeof(T) bytes from `source` to `target`, with all threads of the block.
template <int kThreads, class T>
CW_DEVICE void copy_object_async(T& target, const void* source) {
  constexpr unsigned kAccessCount = sizeof(T) / sizeof(AccessType);
  CW_UNROLL
  for (unsigned offset = 0; offset < kAccessCount; offset += kThreads) {
    const unsigned index = offset + threadIdx.x;
    if (kAccessCount % kThreads == 0 || index < kAccessCount) {
      ptx::copy_async(reinterpret_cast<AccessType*>(&target) + index,
                      static_cast<const AccessType*>(source) + index);
    }
  }
}

// Packed rows in shared memory, in the layout of get_component_index. The eight rows that ldmatrix reads
// together are then contiguous, so they cover all 32 banks with no swizzle and no padding.
template <int kRows, int kWidth>
struct SplitHalfTile {
  using Component = AccessType[kRows / 8][kWidth / 8][8];
  Component hi, lo;

  // Starts to copy the packed rows from `packed_row` and the coordinates from `k_offset`. Coordinates from
  // `dim` on keep their previous contents.
  template <int kThreads>
  CW_DEVICE void copy_async(const PackedInput& packed, int dim, unsigned packed_row, int k_offset,
                            bool has_lo) {
    constexpr int kRowsPerStep = kThreads / kWidth * 8;
    static_assert(kThreads % kWidth == 0 && kRows % kRowsPerStep == 0);
    // A group of eight rows takes kWidth accesses.
    const unsigned row_group = threadIdx.x / kWidth, access_index = threadIdx.x % kWidth;
    if (k_offset + int(access_index) >= dim) return;
    const int64_t offset = get_component_index(packed_row + 8 * row_group, k_offset, dim) + 4 * access_index;
    const auto copy_component = [&](Component& target, const uint32_t* source) {
      CW_UNROLL
      for (int row = 0; row < kRows; row += kRowsPerStep) {
        ptx::copy_async(reinterpret_cast<AccessType*>(target[row / 8]) + threadIdx.x,
                        source + offset + get_component_index(row, 0, dim));
      }
    };
    copy_component(hi, packed.hi);
    if (has_lo) copy_component(lo, packed.lo);
  }

  // These load the 16 x 16 matrix at `row_offset` and `k_offset`, both multiples of 16.
  template <bool kHasLo>
  CW_DEVICE Operand load_operand_a(int row_offset, int k_offset) const {
    return load_operand<kHasLo, false>(row_offset, k_offset, get_lane_index() / 8 % 2, get_lane_index() / 16);
  }

  // For a product that sums over coordinates.
  template <bool kHasLo>
  CW_DEVICE Operand load_operands_b(int row_offset, int k_offset) const {
    return load_operand<kHasLo, false>(row_offset, k_offset, get_lane_index() / 16, get_lane_index() / 8 % 2);
  }

  // For a product that sums over rows.
  template <bool kHasLo>
  CW_DEVICE Operand load_transposed_operands_b(int row_offset, int k_offset) const {
    return load_operand<kHasLo, true>(row_offset, k_offset, get_lane_index() / 8 % 2, get_lane_index() / 16);
  }

  // This lane passes ldmatrix the address of a row in the 8 x 8 submatrix (matrix_row, matrix_column).
  template <bool kHasLo, bool kTransposed>
  CW_DEVICE Operand load_operand(unsigned row_offset, unsigned k_offset, unsigned matrix_row,
                                 unsigned matrix_column) const {
    const auto load_component = [&](uint32_t (&matrices)[4], const Component& component) {
      const AccessType* source =
          &component[row_offset / 8 + matrix_row][k_offset / 8 + matrix_column][get_lane_index() % 8];
      kTransposed ? ptx::load_matrices_transposed(matrices, source) : ptx::load_matrices(matrices, source);
    };
    Operand operand{};
    load_component(operand.hi, hi);
    if constexpr (kHasLo) load_component(operand.lo, lo);
    return operand;
  }
};

}  // namespace cw::cuda
