// The two GEMMs with mma.sync, for sm_80 and later. A warp multiplies kCount operands A by one operand B.
#pragma once

#include "operands.cuh"

namespace cw::cuda {

struct WarpMma {
  static constexpr bool kIsWarpgroup = false;

  // The limit per block on sm_86, sm_89 and sm_120.
  static constexpr size_t kMaxSharedBytes = 99 << 10;

  // Called between the wait for a stage's copies and the barrier. ldmatrix needs no fence.
  static CW_DEVICE void fence_copies() {}

  // Adds to products[i] the dot products of row block i with the 64 rows of `columns` from `column_offset`.
  // load_rows(i, step) returns 16 coordinates of row block i. Coordinates from `k_count` on are zero.
  //
  // Tensor-core accumulators truncate. That error has one sign and |a|^2 + |b|^2 - 2 a b magnifies it, so
  // each step starts from zero and is added to a float32 sum.
  template <bool kHasLo, int kCount, int kRows, int kWidth, class LoadRows>
  static CW_DEVICE void add_dot_products(LoadRows load_rows, const SplitHalfTile<kRows, kWidth>& columns,
                                         int column_offset, int k_count, WarpTile (&products)[kCount]) {
    CW_UNROLL
    for (int step = 0; step < kWidth / kMmaK; ++step) {
      // Besides skipping the padding, the branch keeps ptxas from issuing all MMAs first, which spills.
      if (step > 0 && kMmaK * step >= k_count) break;
      Operand a[kCount];
      CW_UNROLL
      for (int i = 0; i < kCount; ++i) a[i] = load_rows(i, step);
      CW_UNROLL
      for (int fragment = 0; fragment < kFragmentCount; fragment += 2) {
        const Operand b =
            columns.template load_operands_b<kHasLo>(column_offset + kMmaN * fragment, kMmaK * step);
        CW_UNROLL
        for (int index = 0; index < 2 * kCount; ++index) {
          const int i = index / 2, b_index = index % 2;
          AccumulatorFragment partial = {};
          if constexpr (kHasLo) {
            multiply_add(partial, a[i].lo, b.hi, b_index);
            multiply_add(partial, a[i].hi, b.lo, b_index);
          }
          multiply_add(partial, a[i].hi, b.hi, b_index);
          CW_UNROLL
          for (int e = 0; e < 4; ++e) products[i][fragment + b_index][e] += partial[e];
        }
      }
    }
  }

  // Adds scale_factors[i] * a[i] * (the rows of `tile`) to sums[i], for `k_count` coordinates from
  // `k_offset`. The gradient's tolerance lets kSteps steps share a truncating accumulator, provided that the
  // small terms are added before the large ones.
  template <bool kHasLo, int kCount, int kSteps, int kFragments, class Tile>
  static CW_DEVICE void add_gradient_products(const Operand (&a)[kCount][kSteps],
                                              const float (&scale_factors)[kCount][2], const Tile& tile,
                                              int k_offset, int k_count,
                                              AccumulatorFragment (&sums)[kCount][kFragments]) {
    CW_UNROLL
    for (int fragment = 0; fragment < kFragments; fragment += 2) {
      if (fragment > 0 && kMmaN * fragment >= k_count) break;  // as in add_dot_products
      Operand b[kSteps];
      AccumulatorFragment partials[2 * kCount] = {};
      CW_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        b[step] = tile.template load_transposed_operands_b<kHasLo>(kMmaK * step, k_offset + kMmaN * fragment);
        CW_UNROLL
        for (int index = 0; index < 2 * kCount; ++index) {
          multiply_add(partials[index], a[index / 2][step].lo, b[step].hi, index % 2);
          if constexpr (kHasLo) multiply_add(partials[index], a[index / 2][step].hi, b[step].lo, index % 2);
        }
      }
      CW_UNROLL
      for (int index = 0; index < 2 * kCount; ++index) {
        const int i = index / 2, b_index = index % 2;
        CW_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          multiply_add(partials[index], a[i][step].hi, b[step].hi, b_index);
        }
        CW_UNROLL
        for (int e = 0; e < 4; ++e) {
          sums[i][fragment + b_index][e] += scale_factors[i][e / 2] * partials[index][e];
        }
      }
    }
  }

 private:
  // c += a * (operand `b_index` of the two in b).
  static CW_DEVICE void multiply_add(AccumulatorFragment& c, const uint32_t (&a)[4], const uint32_t (&b)[4],
                                     int b_index) {
    ptx::mma(c, a, b[2 * b_index], b[2 * b_index + 1]);
  }
};

}  // namespace cw::cuda
