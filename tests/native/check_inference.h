// Checks the kernels of inference_interface.h against plain loops, on arrays of their exact size.
#pragma once

#include "../../csrc/cpu/run_inference.h"
#include "test_case.h"

namespace cw {

// Returns whether the quadratic forms of the energy kernel are right.
inline bool check_quadratic_forms(const cpu::InferenceKernels& kernels, int seed) {
  constexpr int kBits = cpu::kAssignmentBits;
  constexpr float kMeanBit = 0.3f;
  std::mt19937 random(seed);
  const int64_t row_count = 1 + random() % 100, dim = 1 + random() % 5, count = 1 + random() % 40;
  const int64_t block_count = divide_up(row_count, kBits);
  std::vector<float> rows(block_count * dim * kBits);
  std::vector<uint32_t> words(block_count * count);
  std::vector<double> sums(block_count * count);
  for (float& value : rows) value = std::normal_distribution<float>()(random);
  for (uint32_t& word : words) word = uint32_t(random());
  cpu::sum_quadratic_forms({RadialFunctionKind::negative_distance,
                            {},
                            row_count,
                            dim,
                            count,
                            0,
                            block_count,
                            kMeanBit,
                            rows.data(),
                            words.data(),
                            sums.data()},
                           kernels, {1 + seed % 3, run_on_new_threads});

  const auto get_value = [&](int64_t row, int64_t k) {
    return rows[(row / kBits * dim + k) * kBits + row % kBits];
  };
  for (int64_t index = 0; index < count; ++index) {
    const auto get_weight = [&](int64_t row) {
      return float(words[row / kBits * count + index] >> row % kBits & 1) - kMeanBit;
    };
    double error = 0;
    for (int64_t block = 0; block < block_count; ++block) error += sums[block * count + index];
    for (int64_t i = 0; i < row_count; ++i) {
      for (int64_t j = 0; j < i; ++j) {
        double squared_distance = 0;
        for (int64_t k = 0; k < dim; ++k) squared_distance += std::pow(get_value(i, k) - get_value(j, k), 2);
        error += 2 * get_weight(i) * get_weight(j) * std::sqrt(squared_distance);
      }
    }
    if (!(std::abs(error) < 1e-5 * row_count)) return false;
  }
  return true;
}

// Returns whether whitened rows have unit covariance, and whether their gradient is orthogonal to them, as
// it must be when no linear map of the input changes the result's span.
template <class T>
bool check_whitening(const cpu::InferenceKernels& kernels, int seed) {
  std::mt19937 random(seed);
  const int64_t batch_size = 1 + random() % 3, dim = seed % 4 ? 1 + random() % 20 : 40;
  const int64_t row_count = 4 * dim + random() % 200, size = batch_size * row_count * dim;
  std::vector<T> x(size), grad_output(size), whitened(size), grad_x(size), inverse(batch_size * dim * dim);
  for (T& value : x) value = std::normal_distribution<T>(3)(random);
  for (T& value : grad_output) value = std::normal_distribution<T>()(random);
  const cpu::ThreadPool pool{1 + seed % 3, run_on_new_threads};
  cpu::WhiteningParams<T> params{row_count,      dim,    1e-12, 0, x.data(), whitened.data(),
                                 inverse.data(), nullptr};
  if (!cpu::run_whitening(params, batch_size, kernels, pool)) return false;
  params.input = grad_output.data();
  params.grad_x = grad_x.data();
  cpu::run_whitening(params, batch_size, kernels, pool);
  for (int64_t first = 0; first < size; first += row_count * dim) {
    for (int64_t k = 0; k < dim; ++k) {
      double variance = 0, covariance = 0, gradient_product = 0;
      for (int64_t offset = first; offset < first + row_count * dim; offset += dim) {
        variance += whitened[offset + k] * whitened[offset + k] / row_count;
        covariance += k ? whitened[offset + k] * whitened[offset + k / 2] / row_count : 0;
        gradient_product += grad_x[offset + k] * x[offset + k] / row_count;
      }
      if (!(std::abs(variance - 1) + std::abs(covariance) + std::abs(gradient_product) < 1e-4)) return false;
    }
  }
  return true;
}

}  // namespace cw
