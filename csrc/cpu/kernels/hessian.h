// The Hessian-vector product, computed as the directional derivative of the gradient along a tangent.
//
// A pair (a, b) adds derivative * (a - b) to a gradient. With the tangents (u, v) it therefore adds
//
//   derivative * (u - v) + derivative_tangent * (a - b), where
//   derivative_tangent = -second_derivative * scale * (a - b) . (u - v) and second_derivative = 4 phi''(t).
//
// Each of the two terms is an ordinary gradient step with its own tile.
#pragma once

#include "pair_gradients.h"
#include "pair_sums.h"

namespace cw::cpu::CW_ISA {

// Like dispatch_radial_function, for the only functions that run() accepts for this task.
template <class Body>
CW_INLINE auto dispatch_hessian_function(RadialFunctionKind kind, Body body) {
  using Kind = RadialFunctionKind;
  if (kind == Kind::inverse_sqrt) return body(std::integral_constant<Kind, Kind::inverse_sqrt>{});
  if (kind == Kind::polynomial) return body(std::integral_constant<Kind, Kind::polynomial>{});
  return body(std::integral_constant<Kind, Kind::gaussian>{});
}

// Computes the derivatives, and multiplies each projection by the second derivative. With the polynomials Q
// and R, those are u^3 Q(z) and u^5 R(z): u^2 times the results of evaluate_radial_function. The projection
// is multiplied by u^2 first, because u^5 underflows for distant pairs.
template <RadialFunctionKind Kind, int K, class V, class T>
CW_INLINE void evaluate_second_derivative(const RadialParameters<T>& parameters, const V (&t)[K],
                                          V (&derivatives)[K], V (&projections)[K]) {
  V lower[K], higher[K];
  evaluate_radial_function<Kind, Math>(parameters, t, lower, higher);
  CW_UNROLL
  for (int k = 0; k < K; ++k) {
    if constexpr (Kind == RadialFunctionKind::gaussian) {
      derivatives[k] = higher[k];
      projections[k] *= T(2) * higher[k];
    } else {
      const V root = Math::rsqrt(t[k]), square = root * root;
      derivatives[k] = lower[k] * square;
      projections[k] = (projections[k] * square) *
                       (Kind == RadialFunctionKind::inverse_sqrt ? T(3) * higher[k] : higher[k]);
    }
  }
}

// Fills the centered and uncentered copies of the panel and of its tangent. The tangent's
// scaled_squared_norms hold the dot products of the centered rows and tangents, and its origin_factors
// multiply the tangents.
template <class T>
double pack_with_tangent(const KernelParams<T>& params, PackedPanel<T>& panel) {
  const Problem& problem = *params.problem;
  const Coefficients& coefficients = params.coefficients;
  const PackedPanel<T>& tangent = *panel.tangent;
  pack_panel(params, panel);
  if (params.center) pack_uncentered(params, panel);
  pack_uncentered(params, tangent);
  for (int first = get_last_vector_offset(panel); first >= 0; first -= kLanes<T>) {
    DoubleAccumulator<T> norms{}, dots{}, centered_dots{};
    for (int64_t k = 0, offset = first; k < problem.dim; ++k, offset += panel.stride) {
      const Vec<T> row = load(panel.uncentered + offset), tangent_row = load(tangent.uncentered + offset);
      norms.add_product(row, row);
      dots.add_product(row, tangent_row);
      if (!params.center) continue;
      const Vec<T> centered = tangent_row - params.tangent_center[k];
      centered_dots.add_product(load(panel.centered + offset), centered);
      store(tangent.centered + offset, centered);
    }
    store(tangent.scaled_squared_norms + first, centered_dots.round_to_vector());

    Vec<double> t[DoubleAccumulator<T>::kParts];
    DoubleAccumulator<T> derivatives{}, derivative_tangents{};
    if (problem.pairing == Pairing::one_sample) {
      compute_arguments_in_double(problem, coefficients.origin_scale, norms, t);
      derivative_tangents = dots;
      dispatch_hessian_function(problem.radial_function, [&](auto kind) CW_INLINE_LAMBDA {
        evaluate_second_derivative<kind.value>(problem.parameters, t, derivatives.part,
                                               derivative_tangents.part);
      });
    }
    const double factor = -coefficients.origin * coefficients.origin_scale;
    for (auto& part : derivatives.part) part *= factor;
    for (auto& part : derivative_tangents.part) part *= -factor * coefficients.origin_scale;
    store(tangent.origin_factors + first, derivatives.round_to_vector());
    store(panel.origin_factors + first, derivative_tangents.round_to_vector());
  }
  return 0;
}

// Replaces distances by derivatives, and mixed products by derivative tangents. Returns false if a pair fails
// the cancellation check.
template <Method M, RadialFunctionKind Kind, class T>
bool apply_second_derivative(const KernelParams<T>& params, const PackedPanel<T>& rows,
                             const PackedPanel<T>& columns, Tiles<T>& tiles) {
  const int row_count = rows.row_count, column_count = columns.row_count;
  const T scale = T(params.coefficients.pair_scale);
  const T* row_dots = rows.tangent->scaled_squared_norms;
  ArgumentBuilder<M, T> arguments(params, rows);

  for (int column = 0; column < column_count; column += kLanes<T>) {
    arguments.start_column(columns, column);
    const Vec<T> column_dots = load(columns.tangent->scaled_squared_norms + column);
    Vec<T> derivative_sum{}, derivative_tangent_sum{};
    for (int row_offset = 0; row_offset < row_count; row_offset += kUnrollRows<T>) {
      Vec<T> t[kUnrollRows<T>], derivatives[kUnrollRows<T>], derivative_tangents[kUnrollRows<T>];
      CW_UNROLL
      for (int r = 0; r < kUnrollRows<T>; ++r) {
        t[r] = arguments(row_offset + r, load(&tiles.derivatives.entries[row_offset + r][column]));
        const Vec<T> mixed = load(&tiles.derivative_tangents.entries[row_offset + r][column]);
        derivative_tangents[r] =
            -scale * (M == Method::gram ? column_dots + row_dots[row_offset + r] - mixed : mixed);
      }
      evaluate_second_derivative<Kind>(params.parameters, t, derivatives, derivative_tangents);
      CW_UNROLL
      for (int r = 0; r < kUnrollRows<T>; ++r) {
        store(&tiles.derivatives.entries[row_offset + r][column], derivatives[r]);
        store(&tiles.derivative_tangents.entries[row_offset + r][column], derivative_tangents[r]);
        derivative_sum += derivatives[r];
        derivative_tangent_sum += derivative_tangents[r];
      }
    }
    store(tiles.derivatives.column_sums + column, derivative_sum);
    store(tiles.derivative_tangents.column_sums + column, derivative_tangent_sum);
  }
  return arguments.passes_cancellation_check();
}

template <class T>
bool compute_derivative_tangents(const KernelParams<T>& params, const PackedPanel<T>& rows,
                                 const PackedPanel<T>& columns, Method method, bool, Tiles<T>& tiles,
                                 double& sum) {
  sum = 0;
  return dispatch_method(method, rows, columns, [&](auto constant) {
    constexpr Method M = constant.value;
    fill_distances<M>(params.problem->dim, rows, columns, tiles.derivatives);
    fill_products<M, true>(params.problem->dim, rows, columns, tiles.derivative_tangents);
    fill_padding(rows, columns, T(0), tiles.derivative_tangents);
    return dispatch_hessian_function(params.problem->radial_function, [&](auto kind) {
      return apply_second_derivative<M, kind.value>(params, rows, columns, tiles);
    });
  });
}

template <class T>
void add_gradient_tangents(const KernelParams<T>& params, const PackedPanel<T>& rows,
                           const PackedPanel<T>& columns, Method method, T factor, const Tiles<T>& tiles) {
  const auto add = select_gradient_kernel<T>(method);
  add(params.problem->dim, *rows.tangent, *columns.tangent, factor, tiles.derivatives);
  add(params.problem->dim, rows, columns, factor, tiles.derivative_tangents);
}

template <class T>
void flush_with_tangent(const KernelParams<T>& params, const PackedPanel<T>& panel, bool is_first) {
  flush_gradient(params, panel, is_first);
  if (!is_first) return;
  const int64_t dim = params.problem->dim;
  T* result = panel.input->gradient + panel.row_offset * dim;
  const T* tangent = panel.input->tangent + panel.row_offset * dim;
  for (int row = 0; row < panel.row_count; ++row) {
    const T factor = panel.tangent->origin_factors[row];
    for (int64_t k = row * dim; k < (row + 1) * dim; ++k) result[k] += factor * tangent[k];
  }
}

}  // namespace cw::cpu::CW_ISA
