// One element of the batch, as the schedules read it: its coefficients, and its rows of nonzero weight.
//
// Rows of weight 0 are removed here and never reach a kernel, so they may hold anything and cost no time.
#pragma once

#include <algorithm>
#include <vector>

#include "../kernel_interface.h"

namespace cw::cpu {

template <class T>
class BatchElement {
 public:
  explicit BatchElement(const Problem& problem)
      : problem_(problem),
        row_indices_{std::vector<int64_t>(problem.buffers.x_weights ? problem.x_row_count : 0),
                     std::vector<int64_t>(problem.buffers.y_weights ? problem.y_row_count : 0)} {}

  // Selects the element, and writes a zero gradient for each of its rows of weight 0.
  void select(int64_t batch_index) {
    const Buffers& buffers = problem_.buffers;
    coefficients_ = buffers.coefficients ? buffers.coefficients + batch_index : &problem_.coefficients;
    has_weights_ = false;
    for (const bool is_y : {false, true}) {
      const int64_t row_count = is_y ? problem_.y_row_count : problem_.x_row_count;
      const auto locate = [&](const void* x_buffer, const void* y_buffer, int64_t row_length) {
        const T* buffer = static_cast<const T*>(is_y ? y_buffer : x_buffer);
        return buffer ? buffer + batch_index * row_count * row_length : nullptr;
      };
      inputs_[is_y] = {is_y,
                       row_count,
                       nullptr,
                       locate(buffers.x, buffers.y, problem_.dim),
                       locate(buffers.x_tangent, buffers.y_tangent, problem_.dim),
                       locate(buffers.x_weights, buffers.y_weights, 1),
                       const_cast<T*>(locate(buffers.grad_x, buffers.grad_y, problem_.dim))};
      if (inputs_[is_y].weights) remove_masked_rows(inputs_[is_y], row_indices_[is_y].data());
    }
  }

  const Input<T>& get_input(bool is_y) const { return inputs_[is_y]; }
  const Coefficients& get_coefficients() const { return *coefficients_; }
  int64_t get_row_count() const { return inputs_[0].row_count + inputs_[1].row_count; }
  // Whether a remaining row has a weight other than 1.
  bool has_weights() const { return has_weights_; }

  // Returns a remaining row or its tangent. The rows of x precede those of y.
  const T* get_row(int64_t row, bool is_tangent = false) const {
    const bool is_y = row >= inputs_[0].row_count;
    const Input<T>& input = inputs_[is_y];
    return (is_tangent ? input.tangent : input.rows) +
           input.get_row_index(is_y ? row - inputs_[0].row_count : row) * problem_.dim;
  }

 private:
  void remove_masked_rows(Input<T>& input, int64_t* row_indices) {
    int64_t kept_count = 0;
    for (int64_t row = 0; row < input.row_count; ++row) {
      if (input.weights[row] != 0) {
        row_indices[kept_count++] = row;
        has_weights_ |= input.weights[row] != 1;
      } else if (input.gradient) {
        std::fill_n(input.gradient + row * problem_.dim, problem_.dim, T(0));
      }
    }
    if (kept_count < input.row_count) input.row_indices = row_indices;
    input.row_count = kept_count;
  }

  const Problem& problem_;
  std::vector<int64_t> row_indices_[2];
  Input<T> inputs_[2];
  const Coefficients* coefficients_;
  bool has_weights_;
};

}  // namespace cw::cpu
