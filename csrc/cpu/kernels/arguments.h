// From the products of a tile to the arguments t of the radial function, with the checks of their accuracy.
#pragma once

#include "products.h"

namespace cw::cpu::CW_ISA {

// Computes the products, and gives the diagonal and the padding an infinite distance, so that they contribute
// nothing and pass the cancellation check.
template <Method M, class T>
CW_INLINE void fill_distances(int64_t dim, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                              Tile<T>& tile) {
  constexpr T kInfinity = M != Method::direct ? -__builtin_inff() : __builtin_inff();
  fill_products<M>(dim, rows, columns, tile);
  fill_padding(rows, columns, kInfinity, tile);
  if (&rows == &columns) {
    for (int row = 0; row < rows.row_count; ++row) tile.entries[row][row] = kInfinity;
  }
}

// Converts products to the radial function's arguments t. For Method::gram, it applies the cancellation check
// to each.
template <Method M, class T>
class ArgumentBuilder {
 public:
  CW_INLINE ArgumentBuilder(const KernelParams<T>& params, const PackedPanel<T>& rows)
      : scale_(T(M != Method::direct ? -2 : 1) * T(params.coefficients.pair_scale)),
        offset_(T(get_offset(params.problem->radial_function))),
        threshold_(T(get_cancellation_threshold(params.problem->radial_function,
                                                params.problem->cancellation_tolerance))),
        row_norms_(rows.scaled_squared_norms),
        row_steps_(M == Method::quantized ? rows.quantized->row_steps : nullptr) {}

  CW_INLINE void start_column(const PackedPanel<T>& columns, int column) {
    if constexpr (M != Method::direct) column_norms_ = load(columns.scaled_squared_norms + column);
    if constexpr (M == Method::quantized)
      column_scales_ = scale_ * load(columns.quantized->row_steps + column);
  }

  CW_INLINE Vec<T> operator()(int row, Vec<T> product) {
    const Vec<T> norm_sum = M != Method::direct ? column_norms_ + row_norms_[row] : splat(offset_);
    if constexpr (M == Method::quantized) product *= row_steps_[row];
    const Vec<T> t = min(column_scales_ * product + norm_sum, splat(kMaskedArgument<T>));
    if constexpr (M == Method::gram) margin_ = min(margin_, t - norm_sum * T(1.0 / kMaxCancellationRatio));
    return t;
  }

  CW_INLINE bool passes_cancellation_check() const {
    if constexpr (M != Method::gram) return true;
    bool passes = true;
    for (int lane = 0; lane < kLanes<T>; ++lane) passes &= margin_[lane] >= threshold_;
    return passes;
  }

 private:
  const T scale_, offset_, threshold_;
  const T *const row_norms_, *const row_steps_;
  Vec<T> column_norms_{}, column_scales_ = splat(scale_), margin_ = splat(kMaskedArgument<T>);
};

// Computes the Sensitivity of a tile. It does nothing unless the method is Method::quantized.
template <Method M, class T>
class SensitivityAccumulator {
 public:
  CW_INLINE explicit SensitivityAccumulator(const PackedPanel<T>& rows) {
    if constexpr (M != Method::quantized) return;
    row_norms_ = rows.quantized->scaled_squared_norms;
    threshold_ = T(1e-6 + rows.quantized->max_scaled_squared_norm / kMaxRatio);
  }

  CW_INLINE void add_row(int row, Vec<T> t, Vec<T> derivative) {
    if constexpr (M != Method::quantized) return;
    column_sum_ += derivative * row_norms_[row] * derivative;
    column_min_t_ = min(column_min_t_, t);
  }

  // To save instructions per pair, each column uses its least t and the largest norm of the rows.
  CW_INLINE void finish_column(const PackedPanel<T>& columns, int column) {
    if constexpr (M != Method::quantized) return;
    const Vec<T> norms = load(columns.quantized->scaled_squared_norms + column);
    const Vec<T> sum = column_sum_ + kMaxUnderflow;
    const Bits<T> passes = column_min_t_ - norms * (1 / kMaxRatio) >= threshold_;
    value_.add_product(sum, norms);
    gradient_.add_product(sum, passes ? norms / column_min_t_ : splat(T(__builtin_inff())));
    column_sum_ = Vec<T>{};
    column_min_t_ = splat(kMaskedArgument<T>);
  }

  CW_INLINE Sensitivity get_mean(int pair_count) const {
    return {value_.reduce_sum() / pair_count, gradient_.reduce_sum() / pair_count};
  }

 private:
  // The largest ratio of a pair's squared norms to t at which its error is still small against t. The
  // sensitivity already accounts for cancellation below it.
  static constexpr T kMaxRatio = 256;
  // Bounds the sum of a column's terms that underflow.
  static constexpr T kMaxUnderflow = T(1e-36);
  const T* row_norms_ = nullptr;
  T threshold_ = 0;
  Vec<T> column_sum_{}, column_min_t_ = splat(kMaskedArgument<T>);
  DoubleAccumulator<T> value_{}, gradient_{};
};

}  // namespace cw::cpu::CW_ISA
