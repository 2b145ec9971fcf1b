// Mardia's skewness: the sum of cubed dot products, which needs no centering and no cancellation check.
#pragma once

#include "pair_gradients.h"
#include "products.h"

namespace cw::cpu::CW_ISA {

// Sums the cubes, and leaves the squared products in the tile. The cubes are computed in double, because they
// can overflow float32 although their mean does not.
template <class T>
bool sum_cubed_products(const KernelParams<T>& params, const PackedPanel<T>& rows,
                        const PackedPanel<T>& columns, Method, bool, Tiles<T>& tiles, double& sum) {
  Tile<T>& tile = tiles.derivatives;
  fill_products<Method::dot>(params.problem->dim, rows, columns, tile);
  fill_padding(rows, columns, T(0), tile);
  DoubleAccumulator<T> total{};
  for (int column = 0; column < columns.row_count; column += kLanes<T>) {
    DoubleAccumulator<T> sums[2] = {};
    const auto evaluate_rows = [&](auto count, auto, int row_offset, int) CW_INLINE_LAMBDA {
      CW_UNROLL
      for (int r = 0; r < count.value; ++r) {
        const Vec<T> product = load(&tile.entries[row_offset + r][column]), square = product * product;
        sums[r].add_product(square, product);
        store(&tile.entries[row_offset + r][column], square);
      }
    };
    for_each_row_block<2, 1>(0, rows.row_count, 0, evaluate_rows);
    for (const DoubleAccumulator<T>& partial : sums) total.add(partial);
  }
  sum = total.reduce_sum();
  return true;
}

// The scheduler passes factor = -coefficient * pair_scale, and pair_scale is 1.
template <class T>
void add_skewness_gradients(const KernelParams<T>& params, const PackedPanel<T>& rows,
                            const PackedPanel<T>& columns, Method, T factor, const Tiles<T>& tiles) {
  add_tile_gradients<Method::dot>(params.problem->dim, rows, columns, -3 * factor, tiles.derivatives);
}

}  // namespace cw::cpu::CW_ISA
