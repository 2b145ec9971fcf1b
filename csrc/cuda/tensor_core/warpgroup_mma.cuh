// The two GEMMs with wgmma, for sm_90a, behind the interface of WarpMma. Each of four warps holds 16 rows of
// operand A in registers. The tensor cores read kCount adjacent operands B from shared memory.
#pragma once

#include "operands.cuh"

namespace cw::cuda {

struct WarpgroupMma {
  static constexpr bool kIsWarpgroup = true;
  static constexpr size_t kMaxSharedBytes = 227 << 10;

  static CW_DEVICE void fence_copies() { ptx::fence_async_proxy(); }

  // Adds to products[i] the dot products of the warp's rows with the 64 rows of `columns` from
  // column_offset + 64 i. load_rows(0, step) returns 16 coordinates of those rows.
  template <bool kHasLo, int kCount, int kRows, int kWidth, class LoadRows>
  static CW_DEVICE void add_dot_products(LoadRows load_rows, const SplitHalfTile<kRows, kWidth>& columns,
                                         int column_offset, int k_count, WarpTile (&products)[kCount]) {
    constexpr int kSteps = get_min(kStepsPerFlush, kWidth / kMmaK), kChunks = kWidth / kMmaK / kSteps;
    Operand rows[kChunks][kSteps];
    CW_UNROLL
    for (int step = 0; step < kWidth / kMmaK; ++step) rows[step / kSteps][step % kSteps] = load_rows(0, step);
    pin_operands<kHasLo>(rows);
    run_products<kChunks * kCount, kFragmentCount, kWidth <= 64 ? 2 : 1>(
        [&](int index) { return index / kCount * kSteps * kMmaK >= k_count; },
        [&](int index, auto& partials) {
          start_product<kHasLo, kHasLo, false>(partials, rows[index / kCount], columns,
                                               column_offset + index % kCount * kWarpTileN,
                                               index / kCount * kSteps * kMmaK);
        },
        [&](int index, int fragment, int e, float partial) {
          products[index % kCount][fragment][e] += partial;
        });
  }

  // Adds scale_factors * a * (the rows of `tile`) to `sums`, which cover the coordinates from
  // `k_offset` in order.
  template <bool kHasLo, int kCount, int kSteps, int kFragments, class Tile>
  static CW_DEVICE void add_gradient_products(Operand (&a)[1][kSteps], const float (&scale_factors)[1][2],
                                              const Tile& tile, int k_offset, int k_count,
                                              AccumulatorFragment (&sums)[kCount][kFragments]) {
    constexpr int kChunkFragments = get_min(kFragments, kFragmentCount);
    pin_operands<true>(a);
    run_products<kCount * kFragments / kChunkFragments, kChunkFragments, kCount>(
        [&](int index) { return index * kChunkFragments * kMmaN >= k_count; },
        [&](int index, auto& partials) {
          start_product<true, kHasLo, true>(partials, a[0], tile, 0,
                                            k_offset + index * kChunkFragments * kMmaN);
        },
        [&](int index, int fragment, int e, float partial) {
          fragment += index * kChunkFragments;
          sums[fragment / kFragments][fragment % kFragments][e] += scale_factors[0][e / 2] * partial;
        });
  }

 private:
  // Steps of a dot product that share a truncating accumulator before it is added to a float32 sum. Four use
  // up to 0.4 of the value's tolerance on clusters at the cancellation threshold, and each step adds error.
  static constexpr int kStepsPerFlush = 4;

  // Returns the shared-memory descriptor of a grid of 8 x 8 matrices with no swizzle. The strides are in
  // bytes, along the summed dimension (k) and the result's columns (n).
  static CW_DEVICE uint64_t make_descriptor(uint32_t address, int offset, int k_stride, int n_stride) {
    const uint32_t low = address % (1 << 18) / 16 + offset / 16 + (k_stride / 16 << 16);
    return uint64_t(n_stride / 16) << 32 | low;
  }

  // Forces every operand into registers before the first product starts. Otherwise ptxas serializes the
  // products.
  template <bool kHasLo, int kChunks, int kSteps>
  static CW_DEVICE void pin_operands(Operand (&operands)[kChunks][kSteps]) {
    CW_UNROLL
    for (int index = 0; index < kChunks * kSteps; ++index) {
      Operand& operand = operands[index / kSteps][index % kSteps];
      CW_UNROLL
      for (int e = 0; e < 4; ++e) {
        ptx::pin_register(operand.hi[e]);
        if constexpr (kHasLo) ptx::pin_register(operand.lo[e]);
      }
    }
  }

  // Starts partials = a * b as one wgmma group, where b begins at (row, coordinate) of `tile`. The sum runs
  // over the tile's rows if kTransposed, and else over its coordinates. The small terms are added first.
  template <bool kHasLoA, bool kHasLoB, bool kTransposed, int kFragments, int kSteps, int kRows, int kWidth>
  static CW_DEVICE void start_product(AccumulatorFragment (&partials)[kFragments], const Operand (&a)[kSteps],
                                      const SplitHalfTile<kRows, kWidth>& tile, int row, int coordinate) {
    constexpr int kCoordinateStride = sizeof(tile.hi[0][0]), kRowStride = sizeof(tile.hi[0]);
    constexpr int kStrideK = kTransposed ? kRowStride : kCoordinateStride;
    constexpr int kStrideN = kTransposed ? kCoordinateStride : kRowStride;
    const uint32_t address = ptx::get_shared_address(&tile);
    const auto multiply = [&](const uint32_t (&operand_a)[4], int component, int step, bool accumulate) {
      const int offset = component * sizeof(tile.hi) + row / 8 * kRowStride +
                         coordinate / 8 * kCoordinateStride + 2 * step * kStrideK;
      ptx::warpgroup_mma<kTransposed>(partials, operand_a,
                                      make_descriptor(address, offset, kStrideK, kStrideN), accumulate);
    };
    CW_UNROLL
    for (int index = 0; index < 4 * kFragments; ++index)
      ptx::discard_register(partials[index / 4][index % 4]);
    ptx::fence_warpgroup();
    CW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if constexpr (kHasLoA) multiply(a[step].lo, 0, step, step > 0);
      if constexpr (kHasLoB) multiply(a[step].hi, 1, step, true);
    }
    CW_UNROLL
    for (int step = 0; step < kSteps; ++step) multiply(a[step].hi, 0, step, kHasLoA || step > 0);
    ptx::commit_warpgroup();
  }

  // Calls start(index, partials) for kProducts products, and consume(index, fragment, e, partial) for each
  // element of their results. With kBuffers = 2, the next product runs while one is consumed.
  template <int kProducts, int kFragments, int kBuffers, class IsPadding, class Start, class Consume>
  static CW_DEVICE void run_products(IsPadding is_padding, Start start, Consume consume) {
    AccumulatorFragment partials[kBuffers][kFragments];
    if constexpr (kBuffers == 2) start(0, partials[0]);
    CW_UNROLL
    for (int index = 0; index < kProducts; ++index) {
      // Besides skipping work, the branch keeps ptxas from using a second buffer, which would spill.
      if (kBuffers == 1 && index > 0 && is_padding(index)) break;
      const int next = index + kBuffers - 1;
      if (next < kProducts) start(next, partials[next % kBuffers]);
      next < kProducts ? ptx::wait_for_warpgroup<kBuffers - 1>() : ptx::wait_for_warpgroup<0>();
      CW_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        CW_UNROLL
        for (int e = 0; e < 4; ++e) {
          ptx::pin_register(partials[index % kBuffers][fragment][e]);
          consume(index, fragment, e, partials[index % kBuffers][fragment][e]);
        }
      }
    }
  }
};

}  // namespace cw::cuda
