// The first step of a tile: a dot product or a squared distance for each pair of rows of two panels.
#pragma once

#include "../quantized_interface.h"
#include "register_blocks.h"

namespace cw::cpu::CW_ISA {

// Rows whose radial functions are evaluated together, so that their dependency chains overlap.
template <class T>
constexpr int kUnrollRows = kLanes<T> < 4 ? kLanes<T> : 4;

// Below this dim, computing a product is cheaper than copying its transpose.
constexpr int kMinMirroredDim = 24;

// The element type of a method's matrix products.
template <Method M, class T>
using Operand = std::conditional_t<M == Method::quantized, int32_t, T>;

template <Method M, class T>
CW_INLINE const Operand<M, T>* get_operand(const PackedPanel<T>& panel) {
  if constexpr (M == Method::quantized) {
    return panel.quantized->coordinate_pairs;
  } else {
    return M == Method::gram ? panel.centered : panel.uncentered;
  }
}

// Points to one coordinate of some rows of a panel and of its tangent.
template <class T>
struct Cursor {
  const T* data;
  const T* tangent;
  int64_t stride;
};

// Computes one register block, for R rows a and V vectors of columns b with the tangents u and v:
//
//             not IsMixed   IsMixed
//   direct    |a - b|^2     (a - b) . (u - v)
//   others    a . b         a . v + u . b
template <Method M, bool IsMixed, int R, int V, class U, class T>
CW_INLINE void compute_product_block(Cursor<U> rows, Cursor<U> columns, int depth, bool accumulate,
                                     T* target) {
  Vec<U> sums[R][V] = {};
  do {
    Vec<U> column[V], column_tangent[V];
    CW_UNROLL
    for (int v = 0; v < V; ++v) {
      column[v] = load(columns.data + v * kLanes<T>);
      column_tangent[v] = IsMixed ? load(columns.tangent + v * kLanes<T>) : column[v];
    }
    CW_UNROLL
    for (int r = 0; r < R; ++r) {
      const Vec<U> row = splat(rows.data[r]), row_tangent = IsMixed ? splat(rows.tangent[r]) : row;
      if constexpr (M == Method::direct) {
        CW_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] += (column[v] - row) * (column_tangent[v] - row_tangent);
      } else {
        multiply_add(sums[r], row, column_tangent);
        if constexpr (IsMixed) multiply_add(sums[r], row_tangent, column);
      }
    }
    rows.data += rows.stride;
    rows.tangent += rows.stride;
    columns.data += columns.stride;
    columns.tangent += columns.stride;
  } while (--depth);
  CW_UNROLL
  for (int r = 0; r < R; ++r) {
    CW_UNROLL
    for (int v = 0; v < V; ++v) {
      T* pointer = target + r * kMaxPanelRows<T> + v * kLanes<T>;
      const Vec<T> sum = convert_to<T>(sums[r][v]);
      store(pointer, accumulate ? sum + load(pointer) : sum);
    }
  }
}

// Fills the part of a symmetric tile below its diagonal blocks of `band` rows from the part above them.
template <class T>
void mirror_upper_triangle(int row_count, int band, Tile<T>& tile) {
  for (int row_offset = band; row_offset < row_count; row_offset += kLanes<T>) {
    for (int column_offset = 0; column_offset < row_offset / band * band; column_offset += kLanes<T>) {
      Vec<T> square[kLanes<T>];
      copy_transposed(&tile.entries[column_offset][row_offset], &tile.entries[row_offset][column_offset],
                      kMaxPanelRows<T>, square);
    }
  }
}

// Computes the products over kFlushInterval coordinates, starting at `first`.
template <Method M, bool IsMixed, class T>
__attribute__((noinline)) void fill_chunk_products(int64_t dim, int64_t first, const PackedPanel<T>& rows,
                                                   const PackedPanel<T>& columns, Tile<T>& tile) {
  // A panel's tile with itself is symmetric, so each band of rows starts at the diagonal.
  const int band = &rows == &columns && dim * (M == Method::quantized ? 2 : 1) >= kMinMirroredDim
                       ? kMaxPanelRows<T> / 4
                       : kMaxPanelRows<T>;
  for (int64_t k = first; k < min(first + kFlushInterval, dim); k += kDepth) {
    const auto make_cursor = [&](const PackedPanel<T>& panel, int row) CW_INLINE_LAMBDA {
      const int64_t offset = k * panel.stride + row;
      return Cursor<Operand<M, T>>{get_operand<M>(panel) + offset,
                                   get_operand<M>(IsMixed ? *panel.tangent : panel) + offset, panel.stride};
    };
    const auto row_start = make_cursor(rows, 0), column_start = make_cursor(columns, 0);
    const int depth = min<int64_t>(kDepth, dim - k);
    for (int row_offset = 0; row_offset < rows.row_count; row_offset += band) {
      const auto block = [&](auto R, auto V, int row_in_band, int vector) CW_INLINE_LAMBDA {
        const int row = row_offset + row_in_band, column = vector * kLanes<T>;
        // Each block prefetches a part of the next pass, or after the last pass, of the next panel.
        if (dim > kDepth) {
          prefetch_block<R.value, V.value>(column_start.data, (depth + row) * columns.stride + column,
                                           columns.stride);
          if (k + depth < dim)
            prefetch_block<R.value, V.value>(row_start.data, (depth + row) * rows.stride + column,
                                             rows.stride);
        }
        compute_product_block<M, IsMixed, R.value, V.value>(make_cursor(rows, row),
                                                            make_cursor(columns, column), depth, k > first,
                                                            &tile.entries[row][column]);
      };
      for_each_block<kBlockAccumulators, kBlockVectors>(min(band, rows.row_count - row_offset),
                                                        count_vectors<T>(columns.row_count), block,
                                                        row_offset / kLanes<T>);
    }
  }
  if (band < rows.row_count) mirror_upper_triangle(rows.row_count, band, tile);
}

template <Method M, bool IsMixed, class T>
__attribute__((noinline)) void fill_multi_chunk_products(int64_t dim, const PackedPanel<T>& rows,
                                                         const PackedPanel<T>& columns, Tile<T>& tile) {
  DoubleAccumulator<T> totals[kMaxPanelRows<T>][kMaxPanelRows<T> / kLanes<T>] = {};
  for (int64_t first = 0; first < dim; first += kFlushInterval) {
    fill_chunk_products<M, IsMixed>(dim, first, rows, columns, tile);
    for (int row = 0; row < rows.row_count; ++row) {
      for (int vector = 0; vector < count_vectors<T>(columns.row_count); ++vector) {
        T* pointer = &tile.entries[row][vector * kLanes<T>];
        totals[row][vector].add(load(pointer));
        if (first + kFlushInterval >= dim) store(pointer, totals[row][vector].round_to_vector());
      }
    }
  }
}

template <Method M, bool IsMixed = false, class T>
CW_INLINE void fill_products(int64_t dim, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                             Tile<T>& tile) {
  if (M == Method::quantized) dim = divide_up(dim, 2);
  if (dim > kFlushInterval) return fill_multi_chunk_products<M, IsMixed>(dim, rows, columns, tile);
  fill_chunk_products<M, IsMixed>(dim, 0, rows, columns, tile);
}

// Sets the padding columns, and the padding rows up to a multiple of kUnrollRows, to `value`. The other
// padding rows become zero, because the gradient steps read whole squares.
template <class T>
CW_INLINE void fill_padding(const PackedPanel<T>& rows, const PackedPanel<T>& columns, T value,
                            Tile<T>& tile) {
  if (const int remainder = columns.row_count % kLanes<T>) {
    const Bits<T> is_valid = make_prefix_mask<T>(remainder);
    for (int row = 0; row < rows.row_count; ++row) {
      T* pointer = &tile.entries[row][columns.row_count - remainder];
      store(pointer, is_valid ? load(pointer) : splat(value));
    }
  }
  int row = rows.row_count;
  for (; row % kUnrollRows<T>; ++row) {
    for (int column = 0; column < columns.row_count; column += kLanes<T>)
      store(&tile.entries[row][column], splat(value));
  }
  if (&rows == &columns && !rows.quantized) return;  // only read row by row
  for (; row % kLanes<T>; ++row) __builtin_memset(tile.entries[row], 0, sizeof tile.entries[row]);
}

}  // namespace cw::cpu::CW_ISA
