#include "reference.h"

#include <cmath>
#include <numeric>

namespace cw {
namespace {

// phi, -2 phi' and 4 phi''.
struct Derivatives {
  double value, first, second;
};

double evaluate_polynomial(const double* coefficients, int count, double z) {
  return std::accumulate(coefficients, coefficients + count, 0.0,
                         [z](double sum, double coefficient) { return sum * z + coefficient; });
}

// `second` is defined only for the functions that Task::hessian_product accepts.
Derivatives evaluate_function(cpu::Task task, const Problem& problem, double scaled_squared_distance) {
  using Kind = RadialFunctionKind;
  const Kind kind = problem.radial_function;
  const RadialParameters<double>& parameters = problem.parameters;
  if (kind == Kind::inverse_sqrt || kind == Kind::polynomial) {
    const double t = 1 + scaled_squared_distance, u = 1 / std::sqrt(t);
    if (kind == Kind::inverse_sqrt) return {u, u / t, 3 * u / t / t};
    const double p = evaluate_polynomial(parameters.first, parameters.count, 2 / t - 1);
    const double q = evaluate_polynomial(parameters.second, parameters.count, 2 / t - 1);
    return {u * p, u / t * (task == cpu::Task::value_and_grad ? q : p), u / t / t * q};
  }
  const double t = scaled_squared_distance, distance = std::sqrt(t), inverse = t > 0 ? 1 / distance : 0;
  if (kind == Kind::negative_distance) return {-distance, inverse, 0};
  Derivatives sum{};
  for (int index = 0; index < parameters.count; ++index) {
    const double rate = parameters.first[index];
    const double term = kind == Kind::inverse_quadratic
                            ? 1 / (1 + rate * t)
                            : std::exp(-rate * (kind == Kind::gaussian ? t : distance));
    sum.value += term;
    sum.first += rate * term * (kind == Kind::gaussian ? 2 : kind == Kind::laplacian ? inverse : 2 * term);
    sum.second += 4 * rate * rate * term;
  }
  return sum;
}

ReferenceResult compute_pair_sum(cpu::Task task, const Problem& problem, const ReferenceInput& input) {
  const int64_t row_count = input.weights.size(), dim = problem.dim;
  const Coefficients& coefficients = input.coefficients;
  // The origin is one more row of zeros.
  std::vector<double> rows = input.rows, tangent = input.tangent;
  for (auto* array : {&rows, &tangent}) array->resize((row_count + 1) * dim);
  ReferenceResult result{coefficients.constant, std::abs(coefficients.constant),
                         std::vector<double>(rows.size())};

  const auto add_pair = [&](int64_t i, int64_t j, double scale, double coefficient) {
    const double *a = &rows[i * dim], *b = &rows[j * dim], *u = &tangent[i * dim], *v = &tangent[j * dim];
    const bool is_hessian = task == cpu::Task::hessian_product;
    double squared_distance = 0, projection = 0;
    for (int64_t k = 0; k < dim; ++k) squared_distance += (a[k] - b[k]) * (a[k] - b[k]);
    for (int64_t k = 0; is_hessian && k < dim; ++k) projection += (a[k] - b[k]) * (u[k] - v[k]);
    const Derivatives phi = evaluate_function(task, problem, scale * squared_distance);
    result.value += coefficient * phi.value;
    result.value_magnitude += std::abs(coefficient * phi.value);
    const double row_factor =
        coefficient * scale * (is_hessian ? -phi.second * scale * projection : phi.first);
    const double tangent_factor = coefficient * scale * phi.first;
    for (int64_t k = 0; k < dim; ++k) {
      const double term = row_factor * (a[k] - b[k]) + (is_hessian ? tangent_factor * (u[k] - v[k]) : 0);
      result.gradient[i * dim + k] -= term;
      result.gradient[j * dim + k] += term;
    }
  };
  const double pair_coefficients[] = {2 * coefficients.xx, coefficients.xy, 2 * coefficients.yy};
  for (int64_t i = 0; i < row_count; ++i) {
    if (input.weights[i] == 0) continue;
    if (problem.pairing == Pairing::one_sample)
      add_pair(i, row_count, coefficients.origin_scale, coefficients.origin * input.weights[i]);
    for (int64_t j = 0; j < i; ++j) {
      const int y_count = (i >= problem.x_row_count) + (j >= problem.x_row_count);
      if (input.weights[j] == 0 || (y_count != 1 && problem.pairing == Pairing::cross_only)) continue;
      add_pair(i, j, coefficients.pair_scale,
               pair_coefficients[y_count] * input.weights[i] * input.weights[j]);
    }
  }
  return result;
}

ReferenceResult compute_skewness(const Problem& problem, const ReferenceInput& input) {
  const int64_t dim = problem.dim;
  const Coefficients& coefficients = input.coefficients;
  ReferenceResult result{coefficients.constant, std::abs(coefficients.constant),
                         std::vector<double>(input.rows.size())};
  const double* rows = input.rows.data();
  for (int64_t i = 0; i < problem.x_row_count * dim; i += dim) {
    for (int64_t j = 0; j < problem.x_row_count * dim; j += dim) {
      const double dot = std::inner_product(rows + i, rows + i + dim, rows + j, 0.0);
      result.value += coefficients.xx * dot * dot * dot;
      result.value_magnitude += std::abs(coefficients.xx * dot * dot * dot);
      for (int64_t k = 0; k < dim; ++k)
        result.gradient[i + k] += 6 * coefficients.xx * dot * dot * rows[j + k];
    }
  }
  return result;
}

}  // namespace

ReferenceResult compute_reference(cpu::Task task, const Problem& problem, const ReferenceInput& input) {
  return task == cpu::Task::skewness ? compute_skewness(problem, input)
                                     : compute_pair_sum(task, problem, input);
}

}  // namespace cw
