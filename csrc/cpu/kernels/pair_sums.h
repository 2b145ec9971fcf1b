// The second step of a tile: the radial function's values and derivatives, and the cancellation check.
#pragma once

#include "bias_check.h"
#include "packing.h"

namespace cw::cpu::CW_ISA {

// Replaces the tile's products by derivatives and sums the values. Returns false if a pair fails the
// cancellation check.
template <Method M, RadialFunctionKind Kind, bool NeedsDerivatives, bool HasWeights, class T>
bool apply_radial_function(const KernelParams<T>& params, const PackedPanel<T>& rows,
                           const PackedPanel<T>& columns, Tile<T>& tile, double& sum) {
  const int row_count = rows.row_count, column_count = columns.row_count;
  const T* row_weights = rows.weights;
  ArgumentBuilder<M, T> arguments(params, rows);
  SensitivityAccumulator<M, T> sensitivity(rows);
  DoubleAccumulator<T> total{};

  for (int column = 0; column < column_count; column += kLanes<T>) {
    arguments.start_column(columns, column);
    const Vec<T> column_weights = HasWeights ? load(columns.weights + column) : splat(T(1));
    Vec<T> value_sums[kUnrollRows<T>] = {}, derivative_sum{};
    for (int row_offset = 0; row_offset < row_count; row_offset += kUnrollRows<T>) {
      Vec<T> t[kUnrollRows<T>], values[kUnrollRows<T>], derivatives[kUnrollRows<T>];
      CW_UNROLL
      for (int r = 0; r < kUnrollRows<T>; ++r)
        t[r] = arguments(row_offset + r, load(&tile.entries[row_offset + r][column]));
      evaluate_radial_function<Kind, Math>(params.parameters, t, values, derivatives);
      CW_UNROLL
      for (int r = 0; r < kUnrollRows<T>; ++r) {
        const T row_weight = HasWeights ? row_weights[row_offset + r] : 1;
        value_sums[r] += row_weight * values[r];
        derivatives[r] *= row_weight * column_weights;
        sensitivity.add_row(row_offset + r, t[r], derivatives[r]);
        if constexpr (NeedsDerivatives) {
          store(&tile.entries[row_offset + r][column], derivatives[r]);
          if (M != Method::direct) derivative_sum += derivatives[r];
        }
      }
    }
    sensitivity.finish_column(columns, column);
    for (const auto& value_sum : value_sums) total.add(value_sum * column_weights);
    if (NeedsDerivatives && M != Method::direct) store(tile.column_sums + column, derivative_sum);
  }

  if (M == Method::quantized) tile.sensitivity = sensitivity.get_mean(row_count * column_count);
  sum = total.reduce_sum();
  return arguments.passes_cancellation_check();
}

// Calls body(flag) with the flag as a compile-time constant.
template <class Body>
CW_INLINE auto dispatch_bool(bool flag, Body body) {
  return flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls the apply_radial_function for these arguments.
template <Method M, class T>
bool evaluate_tile(const KernelParams<T>& params, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                   bool needs_derivatives, Tile<T>& tile, double& sum) {
  return dispatch_radial_function(params.problem->radial_function, [&](auto kind) {
    if constexpr (M == Method::gram && sizeof(T) == 4) {
      if (!passes_bias_check<kind.value>(params, rows, columns, tile)) return false;
    }
    return dispatch_bool(needs_derivatives, [&](auto needs) {
      return dispatch_bool(params.has_weights, [&](auto has_weights) {
        return apply_radial_function<M, decltype(kind)::value, decltype(needs)::value, has_weights.value>(
            params, rows, columns, tile, sum);
      });
    });
  });
}

// Calls body(method) with the method as a compile-time constant. Returns false if Gram products could
// overflow.
template <class T, class Body>
CW_INLINE bool dispatch_method(Method method, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                               Body body) {
  if (method == Method::direct) return body(std::integral_constant<Method, Method::direct>{});
  return rows.is_gram_in_range && columns.is_gram_in_range &&
         body(std::integral_constant<Method, Method::gram>{});
}

template <class T>
bool sum_pairs(const KernelParams<T>& params, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
               Method method, bool needs_derivatives, Tiles<T>& tiles, double& sum) {
  return dispatch_method(method, rows, columns, [&](auto constant) {
    constexpr Method M = constant.value;
    fill_distances<M>(params.problem->dim, rows, columns, tiles.derivatives);
    return evaluate_tile<M>(params, rows, columns, needs_derivatives, tiles.derivatives, sum);
  });
}

}  // namespace cw::cpu::CW_ISA
