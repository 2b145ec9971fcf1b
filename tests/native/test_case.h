// A seeded random problem with its buffers. Arrays are allocated at their exact size, so that a sanitizer
// detects any access out of bounds.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <thread>
#include <vector>

#include "reference.h"

namespace cw {

inline void run_on_new_threads(int count, const std::function<void()>& work) {
  std::vector<std::thread> threads;
  for (int thread = 1; thread < count; ++thread) threads.emplace_back(work);
  work();
  for (auto& thread : threads) thread.join();
}

struct Shape {
  int64_t batch_size, x_row_count, y_row_count, dim;
};

enum class Data {
  normal,
  rare_outliers,      // a few tiles fail the cancellation check
  frequent_outliers,  // every tile fails it
  duplicates,
};

enum class Weights { absent, positive, masks, positive_with_masks, leading_rows_only };

struct Options {
  cpu::Task task = cpu::Task::value_and_grad;
  RadialFunctionKind radial_function = RadialFunctionKind::inverse_sqrt;
  Data data = Data::normal;
  Weights weights[2] = {};
  bool needs_grad[2] = {true, true};
  bool is_cross_only = false, has_element_coefficients = false;
  int thread_count = 1;
  double constant = 0.5;
};

template <class T>
class TestCase {
 public:
  TestCase(Shape shape, const Options& options, int seed)
      : options_(options), random_(seed), values_(shape.batch_size) {
    problem.pairing = shape.y_row_count == 0  ? Pairing::one_sample
                      : options.is_cross_only ? Pairing::cross_only
                                              : Pairing::two_sample;
    problem.dtype = sizeof(T) == 4 ? Dtype::float32 : Dtype::float64;
    problem.batch_size = shape.batch_size;
    problem.x_row_count = shape.x_row_count;
    problem.y_row_count = shape.y_row_count;
    problem.dim = shape.dim;
    set_radial_function();
    for (const int input : {0, 1}) generate_input(input);
    for (int64_t index = 0; index < shape.batch_size; ++index)
      coefficients_.push_back(make_coefficients(options.has_element_coefficients ? 1 + index % 3 : 0));
    problem.coefficients = make_coefficients(0);
    const auto get_data = [](auto& array) { return array.empty() ? nullptr : array.data(); };
    problem.buffers = {
        rows[0].data(),          rows[1].data(),
        values_.data(),          get_data(gradients_[0]),
        get_data(gradients_[1]), get_data(weights_[0]),
        get_data(weights_[1]),   options.has_element_coefficients ? coefficients_.data() : nullptr,
        tangents_[0].data(),     tangents_[1].data()};
  }

  bool run(const cpu::KernelSet& kernels, const cpu::InterruptCheck& interrupt_check = {}) {
    return cpu::run(options_.task, problem, kernels, {options_.thread_count, run_on_new_threads},
                    interrupt_check);
  }

  T get_value(int64_t batch_index) const { return values_[batch_index]; }

  // Returns whether the results of run() are within the documented tolerances.
  bool matches_reference() const {
    for (int64_t batch_index = 0; batch_index < problem.batch_size; ++batch_index) {
      ReferenceInput input{concatenate(rows, batch_index, problem.dim),
                           concatenate(tangents_, batch_index, problem.dim),
                           concatenate(weights_, batch_index, 1), coefficients_[batch_index]};
      const ReferenceResult expected = compute_reference(options_.task, problem, input);
      const std::vector<double> gradient = concatenate(gradients_, batch_index, problem.dim);
      double squared_error = 0, squared_norm = 1e-50;
      for (size_t index = 0; index < gradient.size(); ++index) {
        const int64_t row = index / problem.dim;
        if (!options_.needs_grad[row >= problem.x_row_count]) continue;
        if (input.weights[row] == 0 && gradient[index] != 0) return false;
        const double error = gradient[index] - expected.gradient[index];
        squared_error += error * error;
        squared_norm += expected.gradient[index] * expected.gradient[index];
      }
      const double value_error =
          options_.task == cpu::Task::hessian_product ? 0 : std::abs(values_[batch_index] - expected.value);
      if (!(value_error <= (sizeof(T) == 4 ? 1e-6 : 1e-12) * expected.value_magnitude &&
            std::sqrt(squared_error / squared_norm) <= (sizeof(T) == 4 ? 2e-5 : 1e-11)))
        return false;
    }
    return true;
  }

  Problem problem{};
  std::vector<T> rows[2];

 private:
  int64_t get_row_count(int input) const { return input ? problem.y_row_count : problem.x_row_count; }

  void set_radial_function() {
    using Kind = RadialFunctionKind;
    const Kind kind = problem.radial_function = options_.radial_function;
    const bool is_exponential = kind == Kind::gaussian || kind == Kind::laplacian;
    problem.cancellation_tolerance = is_exponential || kind == Kind::negative_distance ? -1e-6 : 1;
    if (kind == Kind::polynomial) {
      problem.parameters = {3, {0.25, -0.5, 1}, {0.5, 0.125, 2}};
    } else if (options_.task == cpu::Task::hessian_product) {
      problem.parameters = {1, {1}, {0}};
    } else if (is_exponential || kind == Kind::inverse_quadratic) {
      problem.parameters = {4, {0.15, 0.3, 0.5, 1}, {0, 1, 0, 1}};
    }
  }

  // All coefficients are positive, so that the norm of the gradient is the scale of its error.
  Coefficients make_coefficients(int variant) const {
    const double factor = 1 + 0.25 * variant;
    if (options_.task == cpu::Task::skewness)
      return {options_.constant * factor, 1, 0.1 * factor, 0, 0, 0, 0};
    return {options_.constant * factor,
            0.4 * factor / problem.dim,
            0.1 * factor,
            0.2 / factor,
            0.3 * factor,
            0.2 / factor / problem.dim,
            0.7 / factor};
  }

  void generate_input(int input) {
    const int64_t dim = problem.dim, row_count = problem.batch_size * get_row_count(input);
    std::normal_distribution<float> normal;
    rows[input].resize(row_count * dim);
    tangents_[input].resize(options_.task == cpu::Task::hessian_product ? row_count * dim : 0);
    gradients_[input].resize(options_.needs_grad[input] ? row_count * dim : 0, NAN);
    weights_[input].resize(options_.weights[input] == Weights::absent ? 0 : row_count);
    for (T& element : tangents_[input]) element = normal(random_);
    const int64_t outlier_period = options_.data == Data::rare_outliers       ? 197
                                   : options_.data == Data::frequent_outliers ? 3
                                                                              : 0;
    for (int64_t row = 0; row < row_count; ++row) {
      // Two rows of each period are close to each other and far from the center.
      const T shift = outlier_period && (row + 2) % outlier_period < 2 ? 50 : 0;
      const bool is_duplicate = options_.data == Data::duplicates && row % 37 == 1;
      for (int64_t index = row * dim; index < (row + 1) * dim; ++index)
        rows[input][index] = is_duplicate ? rows[input][index - dim] : normal(random_) + shift;
    }
    for (size_t row = 0; row < weights_[input].size(); ++row) {
      weights_[input][row] =
          generate_weight(options_.weights[input], row % get_row_count(input), row / get_row_count(input));
      if (weights_[input][row] == 0) std::fill_n(&rows[input][row * dim], dim, row % 2 ? NAN : INFINITY);
    }
  }

  T generate_weight(Weights kind, int64_t row, int64_t batch_index) {
    // Batch element 2 has no row left.
    if (kind == Weights::leading_rows_only) return row < (batch_index + 2) % 4 * 35;
    const bool is_masked = kind != Weights::positive && random_() % 3 == 0;
    return is_masked ? 0 : kind == Weights::masks ? 1 : std::uniform_real_distribution<T>(0.3, 1)(random_);
  }

  // Returns one batch element of the arrays of x and of y. An empty array stands for ones.
  std::vector<double> concatenate(const std::vector<T> (&arrays)[2], int64_t batch_index,
                                  int64_t row_length) const {
    std::vector<double> result;
    for (const int input : {0, 1}) {
      const int64_t length = get_row_count(input) * row_length;
      if (arrays[input].empty()) {
        result.insert(result.end(), length, 1);
      } else {
        const T* first = &arrays[input][batch_index * length];
        result.insert(result.end(), first, first + length);
      }
    }
    return result;
  }

  const Options options_;
  std::mt19937 random_;
  std::vector<T> tangents_[2], weights_[2], gradients_[2], values_;
  std::vector<Coefficients> coefficients_;
};

}  // namespace cw
