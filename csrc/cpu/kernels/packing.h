// The O(N D) steps: centering, packing rows into panels, the origin term, and unpacking gradients.
#pragma once

#include "../kernel_interface.h"
#include "simd.h"

namespace cw::cpu::CW_ISA {

template <class T>
void compute_center(int64_t dim, const T* const* rows, int count, T* center) {
  for (int64_t k = 0; k < dim; k += kLanes<T>) {
    const int width = min<int64_t>(kLanes<T>, dim - k);
    // An insertion network that keeps the smaller half of the values in ascending order.
    Vec<T> smallest[kCenterRowCount / 2 + 1];
    for (auto& vector : smallest) vector = splat(T(__builtin_inff()));
    for (int row = 0; row < count; ++row) {
      Vec<T> inserted = load_first(rows[row] + k, width);
      CW_UNROLL
      for (auto& vector : smallest) {
        const Vec<T> larger = max(vector, inserted);
        vector = min(vector, inserted);
        inserted = larger;
      }
    }
    store_first(center + k, smallest[count / 2], width);
  }
}

template <class T>
bool should_skip_gram(const KernelParams<T>& params, const T* const* rows, int count) {
  const Problem& problem = *params.problem;
  const auto compute_scaled_distance = [&](const T* a, const T* b) CW_INLINE_LAMBDA {
    Vec<T> squares{};
    for (int64_t k = 0; k < problem.dim; k += kLanes<T>) {
      const int width = min<int64_t>(kLanes<T>, problem.dim - k);
      const Vec<T> difference = load_first(a + k, width) - load_first(b + k, width);
      squares += difference * difference;
    }
    DoubleAccumulator<T> sum{};
    sum.add(squares);
    return params.coefficients.pair_scale * sum.reduce_sum();
  };
  const double offset = get_offset(problem.radial_function);
  double scaled_squared_norms[kCenterRowCount];
  for (int i = 0; i < count; ++i) {
    scaled_squared_norms[i] = offset / 2 + compute_scaled_distance(rows[i], params.center);
    for (int j = 0; j < i - 1; ++j) {
      const double min_distance =
          get_cancellation_threshold(problem.radial_function, problem.cancellation_tolerance) +
          (scaled_squared_norms[i] + scaled_squared_norms[j]) / kMaxCancellationRatio - offset;
      if (min_distance > 0 && compute_scaled_distance(rows[i], rows[j]) < min_distance) return true;
    }
  }
  return false;
}

template <class T>
CW_INLINE void compute_arguments_in_double(const Problem& problem, double scale,
                                           const DoubleAccumulator<T>& squares,
                                           Vec<double> (&t)[DoubleAccumulator<T>::kParts]) {
  for (int p = 0; p < DoubleAccumulator<T>::kParts; ++p)
    t[p] = min(double(get_offset(problem.radial_function)) + scale * squares.part[p],
               splat(kMaskedArgument<double>));
}

template <class T>
CW_INLINE void evaluate_in_double(const Problem& problem, double scale, const DoubleAccumulator<T>& squares,
                                  DoubleAccumulator<T>& values, DoubleAccumulator<T>& derivatives) {
  Vec<double> t[DoubleAccumulator<T>::kParts];
  compute_arguments_in_double(problem, scale, squares, t);
  dispatch_radial_function(problem.radial_function, [&](auto kind) CW_INLINE_LAMBDA {
    evaluate_radial_function<kind.value, Math>(problem.parameters, t, values.part, derivatives.part);
  });
}

// Returns the squared norm from which a row makes the value NaN. negative_distance does not decay, so it
// must not reach kMaskedArgument, where a pair would contribute nothing.
template <class T>
CW_INLINE double get_max_squared_norm(const Problem& problem, const Coefficients& coefficients) {
  if (problem.radial_function != RadialFunctionKind::negative_distance) return kMaxSquaredNorm<T>;
  return kMaskedArgument<T> / (5 * max(coefficients.pair_scale, 1.0));
}

// Returns the origin term of `count` rows from their squared norms, or NaN if one of them is not finite or
// too large, and writes one vector of origin factors. It uses double precision, because the statistic is a
// small difference of larger terms.
template <class T>
double compute_origin_term(const Problem& problem, const Coefficients& coefficients,
                           const DoubleAccumulator<T>& norms, const T* weights, int count, T* factors) {
  const double max_squared_norm = get_max_squared_norm<T>(problem, coefficients);
  bool is_in_range = true;
  for (int lane = 0; lane < count; ++lane) is_in_range &= norms.get_lane(lane) < max_squared_norm;
  DoubleAccumulator<T> values, derivatives{}, double_weights{};
  double sum = 0;
  if (problem.pairing == Pairing::one_sample) {
    evaluate_in_double(problem, coefficients.origin_scale, norms, values, derivatives);
    double_weights.add(load(weights));
    for (int p = 0; p < DoubleAccumulator<T>::kParts; ++p) {
      values.part[p] *= double_weights.part[p];
      derivatives.part[p] *=
          -coefficients.origin * coefficients.origin_scale * kOriginPrescale<T> * double_weights.part[p];
    }
    for (int lane = 0; lane < count; ++lane) sum += values.get_lane(lane);
  }
  store(factors, derivatives.round_to_vector());
  return is_in_range ? coefficients.origin * sum : __builtin_nan("");
}

// Sets offsets[lane] to the offset of row `first + lane` of the panel in its input's arrays. Padding lanes
// repeat the last row.
template <class T>
CW_INLINE void compute_row_offsets(const PackedPanel<T>& panel, int64_t dim, int first,
                                   int64_t (&offsets)[kLanes<T>]) {
  for (int lane = 0; lane < kLanes<T>; ++lane)
    offsets[lane] =
        panel.input->get_row_index(panel.row_offset + min(first + lane, panel.row_count - 1)) * dim;
}

// Calls visit(k, vector) for each coordinate k in [begin, end) of the rows from `first`, with one row in each
// lane.
template <class T, class Visit>
CW_INLINE void for_each_coordinate(const PackedPanel<T>& panel, int64_t dim, int first, int64_t begin,
                                   int64_t end, Visit visit) {
  constexpr int L = kLanes<T>;
  const T* source = panel.is_tangent ? panel.input->tangent : panel.input->rows;
  int64_t offsets[L];
  compute_row_offsets(panel, dim, first, offsets);
  for (int64_t k = begin; k < end; k += L) {
    const int width = min<int64_t>(L, end - k);
    Vec<T> square[L];
    CW_UNROLL
    for (int row = 0; row < L; ++row) square[row] = load_first(source + k + offsets[row], width);
    transpose<T>(square);
    CW_UNROLL
    for (int column = 0; column < L; ++column) {
      if (column < width) visit(k + column, square[column]);
    }
  }
}

// Returns the first row of the last vector. Packing starts there, because with an unpadded stride its padding
// lanes overlap the first vector of the next coordinate.
template <class T>
CW_INLINE int get_last_vector_offset(const PackedPanel<T>& panel) {
  return (panel.row_count - 1) / kLanes<T> * kLanes<T>;
}

template <class T>
void pack_uncentered(const KernelParams<T>& params, const PackedPanel<T>& panel) {
  const int64_t dim = params.problem->dim, stride = panel.stride;
  for (int first = get_last_vector_offset(panel); first >= 0; first -= kLanes<T>) {
    T* target = panel.uncentered + first;
    for_each_coordinate(panel, dim, first, 0, dim,
                        [&](int64_t k, Vec<T> rows) CW_INLINE_LAMBDA { store(target + k * stride, rows); });
  }
}

template <class T>
double pack_panel(const KernelParams<T>& params, PackedPanel<T>& panel) {
  const Problem& problem = *params.problem;
  const double scale = params.coefficients.pair_scale;
  const int64_t stride = panel.stride;
  const T* center = params.center;
  panel.is_gram_in_range = center != nullptr;
  double sum = 0;
  for (int first = get_last_vector_offset(panel); first >= 0; first -= kLanes<T>) {
    T* target = (center ? panel.centered : panel.uncentered) + first;
    DoubleAccumulator<T> norms{}, centered_norms{};
    for (int64_t begin = 0; begin < problem.dim; begin += kFlushInterval) {
      DoubleAccumulator<T> chunk_norms{}, centered_chunk_norms{};
      const auto visit = [&](int64_t k, Vec<T> rows) CW_INLINE_LAMBDA {
        chunk_norms.add_product(rows, rows);
        if (center) {
          rows -= center[k];
          centered_chunk_norms.add_product(rows, rows);
        }
        store(target + k * stride, rows);
      };
      for_each_coordinate(panel, problem.dim, first, begin, min(begin + kFlushInterval, problem.dim), visit);
      norms.add(chunk_norms);
      centered_norms.add(centered_chunk_norms);
    }

    panel.is_gram_in_range &= centered_norms.reduce_sum() * max(scale, 1.0) < 1e-6 * kMaskedArgument<T>;
    for (auto& part : centered_norms.part) part = 0.5 * get_offset(problem.radial_function) + scale * part;
    store(panel.scaled_squared_norms + first, centered_norms.round_to_vector());
    const int count = min(kLanes<T>, panel.row_count - first);
    store(panel.weights + first, splat(T(1)));
    for (int row = first; params.has_weights && row < first + count; ++row)
      panel.weights[row] = panel.input->get_weight(panel.row_offset + row);
    sum += compute_origin_term(problem, params.coefficients, norms, panel.weights + first, count,
                               panel.origin_factors + first);
  }
  return sum;
}

template <class T>
void flush_gradient(const KernelParams<T>& params, const PackedPanel<T>& panel, bool is_first) {
  constexpr int L = kLanes<T>;
  const int64_t dim = params.problem->dim, stride = panel.stride;
  T* result = panel.input->gradient;
  const T* previous_rows = is_first ? panel.input->rows : result;
  for (int row_offset = 0; row_offset < panel.row_count; row_offset += L) {
    const int count = min(L, panel.row_count - row_offset);
    const T* factors = panel.origin_factors + row_offset;
    int64_t offsets[L];
    compute_row_offsets(panel, dim, row_offset, offsets);
    for (int64_t k = 0; k < dim; k += L) {
      const int width = min<int64_t>(L, dim - k);
      const T* gradient = panel.gradient + k * stride + row_offset;
      Vec<T> square[L];
      CW_UNROLL
      for (int column = 0; column < L; ++column) {
        square[column] = load(gradient);
        if (column + 1 < width) gradient += stride;
      }
      transpose<T>(square);
      CW_UNROLL
      for (int row = 0; row < L; ++row) {
        if (row >= count) continue;
        const Vec<T> previous = load_first(previous_rows + k + offsets[row], width);
        const Vec<T> sum =
            square[row] + (is_first ? factors[row] * previous * (1 / kOriginPrescale<T>) : previous);
        store_first(result + k + offsets[row], sum, width);
      }
    }
  }
}

}  // namespace cw::cpu::CW_ISA
