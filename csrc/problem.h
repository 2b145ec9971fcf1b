// The boundary between Python and the kernels: plain structs that describe a pairwise reduction.
//
// For each batch element, with k(a, b) = phi(offset + pair_scale |a - b|^2) and row weights w and v:
//
//   value = constant + xx * sum_{i != j} w_i w_j k(x_i, x_j) + origin * sum_i w_i phi(offset + origin_scale
//   |x_i|^2)
//                    + yy * sum_{i != j} v_i v_j k(y_i, y_j) + xy * sum_{i, j} w_i v_j k(x_i, y_j)
//
// The diagonals are exact, so they are part of `constant`. A NaN or an infinity in a row gives its batch
// element a NaN value, whatever the coefficients, unless the row's weight is 0. Such a row may hold anything:
// it has no effect on the other rows' results, and its gradient is 0.
#pragma once

#include <cstdint>

#include "radial_functions.h"

namespace cw {

CW_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class Dtype { float16, bfloat16, float32, float64 };

// Which terms of the sum exist.
enum class Pairing {
  one_sample,  // xx and origin; there is no y
  two_sample,  // xx, yy and xy
  cross_only,  // xy
};

struct Coefficients {
  double constant, pair_scale, xx, yy, xy, origin_scale, origin;
};

// The contiguous arrays of one call, aligned only to their element size. The result type is float64 for
// float64 input and float32 otherwise.
struct Buffers {
  const void *x, *y;      // [batch_size, row_count, dim] of Problem::dtype
  void* value;            // [batch_size] of the result type
  void *grad_x, *grad_y;  // like x and y, of the result type; a null gradient is not computed
  // [batch_size, row_count] of the result type, from 0 to 1. Null stands for all ones.
  const void *x_weights = nullptr, *y_weights = nullptr;
  const Coefficients* coefficients =
      nullptr;  // [batch_size]; unless null, they replace Problem::coefficients
  const void *x_tangent = nullptr, *y_tangent = nullptr;  // like x and y, for a Hessian-vector product
};

struct Problem {
  Pairing pairing;
  Dtype dtype;
  int64_t batch_size, x_row_count, y_row_count, dim;

  RadialFunctionKind radial_function;
  RadialParameters<double> parameters;
  double cancellation_tolerance;  // see get_cancellation_threshold
  Coefficients coefficients;

  bool has_float64_value;  // buffers.value is float64 whatever the input
  bool is_nonnegative;     // the value is a squared distance, so a negative result is rounding error

  Buffers buffers;  // a CUDA plan ignores them
};

// Returns the value to store. NaN stays NaN.
CW_INLINE double clamp_value(double value, bool is_nonnegative) {
  return is_nonnegative && value < 0 ? 0 : value;
}

// Past this squared norm a difference of two rows could overflow, and give a finite value with a NaN
// gradient.
template <class T>
constexpr double kMaxSquaredNorm = sizeof(T) == 4 ? 1e76 : 1e307;

// Rows are centered on the coordinate-wise median of this many rows. A mean would follow a single outlier.
constexpr int kCenterRowCount = 15;

// A Gram product gives t with an error proportional to norm_sum = offset + scale * (|a|^2 + |b|^2), for
// centered rows a and b. A pair passes the cancellation check if
//
//   t - norm_sum / kMaxCancellationRatio >= get_cancellation_threshold(...),
//
// and otherwise needs direct differences. Scaled squared distances below `tolerance` barely change phi.
constexpr int kMaxCancellationRatio = 16;

CW_INLINE double get_cancellation_threshold(RadialFunctionKind kind, double tolerance) {
  return get_offset(kind) * (1 - 1.0 / kMaxCancellationRatio) - tolerance;
}

}  // namespace cw
