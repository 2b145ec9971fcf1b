// The last step of a tile: the derivatives times one panel, added to the other panel's gradient.
#pragma once

#include "products.h"

namespace cw::cpu::CW_ISA {

// For R coordinates and V vectors of columns j: gradient_j += factor * sum_i derivative_ij (column_j -
// row_i). Method::gram expands the difference, which halves the arithmetic; the cancellation check has
// bounded the error. Method::dot has row_i in place of the difference.
// Method::quantized computes only sum_i derivative_ij row_i, on pairs of rows, and multiplies it by `steps`.
template <Method M, int R, int V, class U, class T>
CW_INLINE void add_gradient_block(const U* rows, int64_t row_stride, int row_count, const T* steps,
                                  const T* columns, int64_t column_stride, const U* derivatives,
                                  const T* column_sums, const T& factor, T* gradient) {
  Vec<U> sums[R][V] = {};
  Vec<T> column[R][V];
  CW_UNROLL
  for (int r = 0; M == Method::direct && r < R; ++r) {
    CW_UNROLL
    for (int v = 0; v < V; ++v) column[r][v] = load(columns + r * column_stride + v * kLanes<T>);
  }
  do {
    Vec<U> derivative[V];
    CW_UNROLL
    for (int v = 0; v < V; ++v) derivative[v] = load(derivatives + v * kLanes<T>);
    CW_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<U> row = splat(rows[r * row_stride]);
      if constexpr (M == Method::direct) {
        CW_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] += derivative[v] * (column[r][v] - row);
      } else {
        multiply_add(sums[r], row, derivative);
      }
    }
    ++rows;
    derivatives += kMaxPanelRows<T>;
  } while (--row_count);
  // Loaded after the loop, because AVX2 has no free register for it during the loop.
  const T common_scale = factor;
  CW_UNROLL
  for (int r = 0; r < R; ++r) {
    const Vec<T> scale = M == Method::quantized ? common_scale * splat(steps[r]) : splat(common_scale);
    CW_UNROLL
    for (int v = 0; v < V; ++v) {
      const int64_t offset = r * column_stride + v * kLanes<T>;
      Vec<T> sum = convert_to<T>(sums[r][v]);
      if (M == Method::gram) sum = load(column_sums + v * kLanes<T>) * load(columns + offset) - sum;
      store(gradient + offset, load(gradient + offset) + scale * sum);
    }
  }
}

// `entries` is a tile with the stride kMaxPanelRows.
template <Method M, class T>
__attribute__((noinline)) void add_column_gradients(int64_t dim, const PackedPanel<T>& rows,
                                                    const PackedPanel<T>& columns, const T& factor,
                                                    const Operand<M, T>* entries, const T* column_sums) {
  constexpr bool kIsQuantized = M == Method::quantized;
  const Operand<M, T>* row_data = get_operand<M>(rows);
  const T* column_data = get_operand<kIsQuantized ? Method::gram : M>(columns);
  if constexpr (kIsQuantized) row_data = rows.quantized->row_pairs;
  const int64_t row_stride = kIsQuantized ? rows.quantized->row_pair_stride : rows.stride;
  const int row_count = kIsQuantized ? divide_up(rows.row_count, 2 * kLanes<T>) * kLanes<T> : rows.row_count;
  // Direct differences also keep the columns in registers.
  constexpr int kAccumulators =
      M == Method::direct ? (kRegisterCount - 2 * kBlockVectors) / 2 : kBlockAccumulators;
  for_each_block<kAccumulators, kBlockVectors>(
      dim, count_vectors<T>(columns.row_count), [&](auto R, auto V, int64_t k, int vector) CW_INLINE_LAMBDA {
        const int column = vector * kLanes<T>;
        const int64_t offset = k * columns.stride + column;
        if (dim >= 32) {
          prefetch_block<R.value, V.value>(columns.gradient, offset + 8 * columns.stride, columns.stride);
        }
        const T* steps = kIsQuantized ? rows.quantized->coordinate_steps + k : nullptr;
        add_gradient_block<M, R.value, V.value>(row_data + k * row_stride, row_stride, row_count, steps,
                                                column_data + offset, columns.stride, entries + column,
                                                column_sums + column, factor, columns.gradient + offset);
      });
}

template <Method M, class T>
void transpose_tile(const Tile<T>& tile, int row_count, int column_count, Tile<T>& transposed) {
  constexpr int L = kLanes<T>;
  for (int row_offset = 0; row_offset < row_count; row_offset += L) {
    Vec<T> row_sums{};
    for (int column_offset = 0; column_offset < column_count; column_offset += L) {
      Vec<T> square[L];
      copy_transposed(&tile.entries[row_offset][column_offset],
                      &transposed.entries[column_offset][row_offset], kMaxPanelRows<T>, square);
      Vec<T> partial{};
      CW_UNROLL
      for (int r = 0; r < L; ++r) partial += square[r];
      row_sums += partial;
    }
    if constexpr (M == Method::gram) store(transposed.column_sums + row_offset, row_sums);
  }
}

// Above this dim, the transposition is cheap and the register blocks of add_column_gradients are faster.
constexpr int kMaxGradientPairDim = 16;

// Adds to the gradients of both panels by direct differences, for a full panel of columns. It forms each
// difference once and needs no transposed tile, which at a small dim costs as much as the products.
template <class T>
__attribute__((noinline)) void add_direct_gradient_pair(int64_t dim, const PackedPanel<T>& rows,
                                                        const PackedPanel<T>& columns, T factor,
                                                        const Tile<T>& tile) {
  constexpr int L = kLanes<T>, V = kMaxPanelRows<T> / L, R = L < kRegisterCount / 4 ? L : kRegisterCount / 4;
  const int row_count = rows.row_count;
  for (int64_t k = 0; k < dim; ++k) {
    const T* row_data = rows.uncentered + k * rows.stride;
    const T* column_data = columns.uncentered + k * kMaxPanelRows<T>;
    T* row_gradient = rows.gradient + k * rows.stride;
    Vec<T> column_sums[V] = {};
    for (int row_offset = 0; row_offset < row_count; row_offset += L) {
      Vec<T> row_sums[L] = {};
      CW_UNROLL
      for (int first = 0; first < L; first += R) {
        CW_UNROLL
        for (int v = 0; v < V; ++v) {
          const Vec<T> column = load(column_data + v * L);
          CW_UNROLL
          for (int r = first; r < first + R; ++r) {
            const Vec<T> derivative = load(&tile.entries[row_offset + r][v * L]);
            const Vec<T> difference = row_data[row_offset + r] - column;
            column_sums[v] -= derivative * difference;
            row_sums[r] += derivative * difference;
          }
        }
      }
      store(row_gradient + row_offset, load(row_gradient + row_offset) + factor * reduce_each<T>(row_sums));
    }
    T* column_gradient = columns.gradient + k * kMaxPanelRows<T>;
    CW_UNROLL
    for (int v = 0; v < V; ++v)
      store(column_gradient + v * L, load(column_gradient + v * L) + factor * column_sums[v]);
  }
}

template <Method M, class T>
void add_tile_gradients(int64_t dim, const PackedPanel<T>& rows, const PackedPanel<T>& columns, T factor,
                        const Tile<T>& tile) {
  if (M == Method::direct && dim <= kMaxGradientPairDim && columns.row_count == kMaxPanelRows<T> &&
      rows.gradient && columns.gradient && &rows != &columns)
    return add_direct_gradient_pair(dim, rows, columns, factor, tile);
  if (columns.gradient)
    add_column_gradients<M>(dim, rows, columns, factor, tile.entries[0], tile.column_sums);
  if (rows.gradient && &rows != &columns) {
    Tile<T> transposed;
    transpose_tile<M>(tile, rows.row_count, columns.row_count, transposed);
    add_column_gradients<M>(dim, columns, rows, factor, transposed.entries[0], transposed.column_sums);
  }
}

template <class T>
CW_INLINE auto select_gradient_kernel(Method method) {
  return method == Method::gram ? add_tile_gradients<Method::gram, T> : add_tile_gradients<Method::direct, T>;
}

template <class T>
void add_gradients(const KernelParams<T>& params, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                   Method method, T factor, const Tiles<T>& tiles) {
  select_gradient_kernel<T>(method)(params.problem->dim, rows, columns, factor, tiles.derivatives);
}

}  // namespace cw::cpu::CW_ISA
