// The scale of two inputs, from which the default bandwidths follow.
#pragma once

#include <cstdint>
#include <vector>

namespace cw::cpu {

// Returns the sum of squared deviations from the column means, over the rows of x and y pooled. One pass in
// double is accurate for float32 rows, and subtracting the first row makes equal rows give exactly 0.
inline double sum_squared_deviations(const float* x, int64_t x_row_count, const float* y, int64_t y_row_count,
                                     int64_t dim) {
  const int64_t row_count = x_row_count + y_row_count;
  const std::vector<double> first_row(x, x + dim);
  std::vector<double> sums(dim), squares(dim);
  for (int64_t index = 0; index < row_count; ++index) {
    const float* row = index < x_row_count ? x + index * dim : y + (index - x_row_count) * dim;
    for (int64_t k = 0; k < dim; ++k) {
      const double difference = row[k] - first_row[k];
      sums[k] += difference;
      squares[k] += difference * difference;
    }
  }
  double total = 0;
  for (int64_t k = 0; k < dim; ++k) total += squares[k] - sums[k] * sums[k] / row_count;
  return total;
}

}  // namespace cw::cpu
