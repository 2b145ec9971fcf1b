// The guard of the int16 kernels: how much rounding error each tile may add. docs/cpu.md derives the
// formulas.
//
// The tolerances are relative to the magnitudes S and G of the sum's terms. For each term (xx, xy and yy), a
// random sample of pairs gives lower estimates of those, and every pair gets an equal part of the variance
// that they allow. A tile whose own bound exceeds the parts of its pairs is computed in float32.
#pragma once

#include <cmath>
#include <limits>
#include <random>

#include "../quantized_interface.h"
#include "batch_element.h"

namespace cw::cpu {

// The standard deviations that the guard allows, relative to S and G. The value's is a fifth of its
// tolerance. The two of the gradient are independent, and together 85% of its tolerance. They need no larger
// margin, because the norm of an error with many independent elements hardly varies.
constexpr double kValueBudget = 2e-7, kDistanceGradientBudget = 1.5e-5, kProductGradientBudget = 0.8e-5;

// Returns a bound on |t d log(derivative) / dt|, by which the derivative amplifies a relative error of t. For
// exponentials it is relative to 1 plus the exponent, as their tolerances are.
inline double get_derivative_condition(RadialFunctionKind kind) {
  switch (kind) {
    case RadialFunctionKind::inverse_sqrt:
    case RadialFunctionKind::polynomial:
    case RadialFunctionKind::gaussian:
      return 1.5;
    case RadialFunctionKind::inverse_quadratic:
      return 2;
    case RadialFunctionKind::laplacian:
      return 1;
    case RadialFunctionKind::negative_distance:
      return 0.5;
    default:
      return std::numeric_limits<double>::infinity();  // distances stay in float32
  }
}

// The limits for each pair of one term. The default allows nothing.
struct PairLimits {
  Sensitivity distances{-1, -1};  // for a Sensitivity times the `variance` below
  double gradient_variance = -1;  // see get_gradient_variance

  // `variance` is the sum, over both orders of two panels, of one's relative_variance times the other's
  // coherence.
  bool allows_distances(const Sensitivity& sensitivity, double variance) const {
    return sensitivity.value * variance <= distances.value &&
           sensitivity.gradient * variance <= distances.gradient;
  }
};

class SampleMoments {
 public:
  void add(double value) {
    mean_ += value / kSampleCount;
    mean_square_ += value * value / kSampleCount;
    max_ = std::max(max_, value);
  }
  double get_mean() const { return mean_; }
  double get_max() const { return max_; }
  double get_variance() const { return std::max(mean_square_ - mean_ * mean_, 0.0); }
  // Three standard errors from the mean. The lower estimate is 0 if a few samples dominate.
  double get_lower_estimate() const { return std::max(mean_ - get_margin(), 0.0); }
  double get_upper_estimate() const { return mean_ + get_margin(); }

 private:
  double get_margin() const { return 3 * std::sqrt(get_variance() / kSampleCount); }

  double mean_ = 0, mean_square_ = 0, max_ = 0;
};

// Returns the limits of the term that pairs the rows of `a` with those of `b`. If the sample itself exceeds a
// limit, that one allows nothing, which saves the quantization and the failed attempts.
template <class T>
PairLimits compute_pair_limits(const QuantizedKernels<T>& kernels, const KernelParams<T>& params,
                               const Input<T>& a, const Input<T>& b, int64_t panel_rows) {
  const Problem& problem = *params.problem;
  const Coefficients& coefficients = params.coefficients;
  const bool is_cross = &a != &b;
  if (std::min(a.row_count, b.row_count) < 2) return {};

  const T* pairs[kSampleCount][2];
  double weights[kSampleCount][2];
  std::minstd_rand random;
  for (int index = 0; index < kSampleCount; ++index) {
    const int64_t i = random() % a.row_count;
    const int64_t j =
        is_cross ? random() % b.row_count : (i + 1 + random() % (a.row_count - 1)) % a.row_count;
    pairs[index][0] = a.rows + a.get_row_index(i) * problem.dim;
    pairs[index][1] = b.rows + b.get_row_index(j) * problem.dim;
    weights[index][0] = a.get_weight(i);
    weights[index][1] = b.get_weight(j);
  }
  PairSample samples[kSampleCount];
  kernels.evaluate_samples(params, pairs, samples);

  SampleMoments value, derivative, radial_gradient, norms[2], squared_cosine, value_sensitivity,
      gradient_sensitivity, origin_value, origin_squared_gradient;
  for (int index = 0; index < kSampleCount; ++index) {
    const auto& [distance, norm, phi, unweighted_derivative, origin_phi, origin_gradient] = samples[index];
    const double row_weight = weights[index][0], weight = row_weight * weights[index][1];
    const double weighted_derivative = weight * unweighted_derivative,
                 twice_dot = norm[0] + norm[1] - distance;
    const double sensitivity = weighted_derivative * weighted_derivative * norm[0] * norm[1];
    value.add(std::abs(weight * phi));
    derivative.add(weighted_derivative);
    radial_gradient.add(weighted_derivative * distance);
    for (const int side : {0, 1}) norms[side].add(norm[side]);
    squared_cosine.add(twice_dot * twice_dot / (4 * norm[0] * norm[1] + 1e-300));
    value_sensitivity.add(sensitivity);
    gradient_sensitivity.add(sensitivity / (get_offset(problem.radial_function) + distance + 1e-300));
    origin_value.add(std::abs(row_weight * origin_phi));
    origin_squared_gradient.add(row_weight * origin_gradient * row_weight * origin_gradient);
  }

  // S and G, in units of the coefficient, and G also of sqrt(pair_scale). By the Cauchy-Schwarz inequality,
  // the norm of the gradient is at least its dot product with the centered rows, divided by their norm.
  const double pair_count =
      is_cross ? 1.0 * a.row_count * b.row_count : 0.5 * a.row_count * (a.row_count - 1);
  const double norm_sum = is_cross ? a.row_count * norms[0].get_mean() + b.row_count * norms[1].get_mean()
                                   : a.row_count * (norms[0].get_mean() + norms[1].get_mean()) / 2;
  double value_magnitude = pair_count * value.get_lower_estimate();
  double gradient_magnitude = pair_count * radial_gradient.get_lower_estimate() / std::sqrt(norm_sum);
  if (problem.pairing == Pairing::one_sample) {
    const double coefficient = std::abs(2 * coefficients.xx), origin = std::abs(coefficients.origin);
    value_magnitude +=
        (std::abs(coefficients.constant) + origin * a.row_count * origin_value.get_lower_estimate()) /
        coefficient;
    gradient_magnitude +=
        origin / coefficient *
        std::sqrt(a.row_count * origin_squared_gradient.get_lower_estimate() / coefficients.pair_scale);
  }
  if (!std::isfinite(value_magnitude + gradient_magnitude)) return {};

  // A row's rounding error is the same in all its tiles, so their errors may add up linearly.
  const double panel_count = divide_up(std::max(a.row_count, b.row_count), panel_rows);
  const auto get_pair_variance = [&](double deviation) { return deviation * deviation / pair_count; };
  PairLimits limits;
  limits.distances = {get_pair_variance(kValueBudget * value_magnitude) / panel_count,
                      get_pair_variance(kDistanceGradientBudget * gradient_magnitude /
                                        (2 * get_derivative_condition(problem.radial_function))) /
                          (panel_count + 1)};
  limits.gradient_variance = get_pair_variance(kProductGradientBudget * gradient_magnitude);

  const double coherence = 1 + panel_rows * std::sqrt(squared_cosine.get_upper_estimate());
  const double relative_variance = kRoundingVariance / (kMaxQuantizedRowNorm * kMaxQuantizedRowNorm) *
                                   std::min(2.0 * kDepth / problem.dim, 1.0);
  if (!limits.allows_distances({value_sensitivity.get_mean(), gradient_sensitivity.get_mean()},
                               2 * relative_variance * coherence))
    limits.distances = PairLimits{}.distances;
  const double panel_norm_sum = panel_rows * (norms[0].get_upper_estimate() + norms[1].get_upper_estimate());
  if (get_gradient_variance(derivative.get_max() / kMaxQuantizedDerivative, derivative.get_variance(),
                            panel_norm_sum, panel_rows) > limits.gradient_variance)
    limits.gradient_variance = PairLimits{}.gradient_variance;
  // The scale of an integer product, which may be 2^31 times smaller than its result, must not underflow.
  const double coefficient = is_cross ? coefficients.xy : 2 * (a.is_y ? coefficients.yy : coefficients.xx);
  if (std::abs(coefficient) * std::sqrt(coefficients.pair_scale) * gradient_magnitude < 1e-15)
    limits.gradient_variance = PairLimits{}.gradient_variance;
  return limits;
}

}  // namespace cw::cpu
