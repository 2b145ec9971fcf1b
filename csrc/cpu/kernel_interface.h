// The interface between schedules/, which is compiled once, and kernels/, which is compiled per instruction
// set: the data structures that they share, and tables of function pointers.
#pragma once

#include <cstdint>

#include "../problem.h"
#include "inference_interface.h"

namespace cw::cpu {

// A tile of pairs and its transpose fill 32 KB of the L1 cache in float32.
template <class T>
constexpr int kMaxPanelRows = 256 / sizeof(T);

// Coordinates per pass over a tile, or pairs of them in int16. The limit keeps the operands in L1 and the
// sums short.
constexpr int kDepth = 64;

// A sum over coordinates is flushed to a double after this many terms. In a longer sum, the rounding errors
// of equal terms would add up.
constexpr int64_t kFlushInterval = 2048;

// Origin factors are stored multiplied by this constant, because the factor of a row with a large norm
// underflows in float32 although its gradient does not.
template <class T>
constexpr T kOriginPrescale = sizeof(T) == 4 ? 0x1p48 : 1;

enum class Task {
  value_and_grad,  // as in problem.h
  // Writes the product of the Hessian of that sum and the tangent to the gradient buffers; the value is
  // undefined. The parameters describe the first and second derivatives (see kernels/hessian.h). Only for
  // float64.
  hessian_product,
  skewness,  // xx * sum_{i, j} (x_i . x_j)^3 and its gradient
};

// The rows of x or of y in one batch element, without those of weight 0.
template <class T>
struct Input {
  bool is_y;
  int64_t row_count;
  const int64_t* row_indices;  // [row_count], into the arrays below; null if no row has weight 0
  const T *rows, *tangent, *weights;
  T* gradient;

  CW_INLINE int64_t get_row_index(int64_t row) const { return row_indices ? row_indices[row] : row; }
  CW_INLINE T get_weight(int64_t row) const { return weights ? weights[get_row_index(row)] : 1; }
};

// The constants of one batch element.
template <class T>
struct KernelParams {
  const Problem* problem;
  RadialParameters<T> parameters;
  Coefficients coefficients;  // those of this batch element
  bool has_weights;           // otherwise every weight is 1
  T* center;  // [dim]; null if the rows are not centered, and all distances use Method::direct
  T* tangent_center;
};

template <class T>
struct QuantizedPanel;
template <class T>
struct QuantizedKernels;

// Up to kMaxPanelRows rows, stored transposed as [dim][stride] so that a vector spans several rows. Lanes
// past row_count are padding with arbitrary finite values. If stride is not a multiple of the vector width,
// they overlap the next coordinate.
template <class T>
struct PackedPanel {
  const Input<T>* input;
  int64_t row_offset;  // in `input`
  int row_count, stride;
  T* uncentered;
  T* centered;
  T* gradient;  // not yet added to input->gradient; null if that is
  // These three arrays have one element per row, padded to whole vectors.
  T* weights;
  T* scaled_squared_norms;       // offset / 2 + pair_scale |centered row|^2
  T* origin_factors;             // the origin term's gradient divided by the row, times kOriginPrescale
  bool is_gram_in_range;         // Gram products of these rows cannot overflow
  QuantizedPanel<T>* quantized;  // null if the problem has no int16 kernels
  bool is_tangent;               // the rows are those of input->tangent
  PackedPanel* tangent;          // the same rows of the tangent; it shares `gradient`
};

// How strongly the results of a tile depend on rounding errors of its rows a and b. `value` is the mean over
// its pairs of derivative^2 pair_scale^2 |a|^2 |b|^2. `gradient` bounds the mean of the same divided by t,
// and is infinite if the rows of a pair nearly coincide.
struct Sensitivity {
  double value, gradient;
};

// One entry for each pair of rows of two panels, and the column sums that the Gram form of the gradient
// needs.
template <class T>
struct alignas(64) Tile {
  T entries[kMaxPanelRows<T>][kMaxPanelRows<T>];
  T column_sums[kMaxPanelRows<T>];
  Sensitivity sensitivity;  // only for Method::quantized
};

template <class T>
struct Tiles {
  Tile<T> derivatives;
  Tile<T> derivative_tangents;  // only for Task::hessian_product
};

// What a tile computes from a pair of rows: their squared distance from a Gram product, from a Gram product
// in int16 or from direct differences, or their dot product.
enum class Method { gram, quantized, direct, dot };

template <class T>
struct PanelKernels {
  int lane_count;

  // Writes the coordinate-wise median of `count` <= kCenterRowCount rows to `center`.
  void (*compute_center)(int64_t dim, const T* const* rows, int count, T* center);

  // Returns whether two non-adjacent entries of `rows` fail the cancellation check, in which case nearly
  // every tile would. Adjacent entries also fail in data sorted by cluster, where most tiles pass.
  bool (*should_skip_gram)(const KernelParams<T>& params, const T* const* rows, int count);

  // Fills the panel from its input, except for `gradient` and, if there is a center, `uncentered`. Returns
  // the origin term of its rows, or NaN if one of them is not finite.
  double (*pack_panel)(const KernelParams<T>& params, PackedPanel<T>& panel);

  // Fills `uncentered`, which only Method::direct reads.
  void (*pack_uncentered)(const KernelParams<T>& params, const PackedPanel<T>& panel);

  // Sums the weighted radial function over the pairs of two panels, excluding the diagonal, and stores its
  // weighted derivatives in `tiles` if needs_derivatives. Returns false if Method::gram is not accurate
  // enough for this tile.
  bool (*sum_pairs)(const KernelParams<T>& params, const PackedPanel<T>& rows, const PackedPanel<T>& columns,
                    Method method, bool needs_derivatives, Tiles<T>& tiles, double& sum);

  // Adds factor * sum_i derivative_ij (column_j - row_i) to the gradient of each column j, and the opposite
  // to that of each row i.
  void (*add_gradients)(const KernelParams<T>& params, const PackedPanel<T>& rows,
                        const PackedPanel<T>& columns, Method method, T factor, const Tiles<T>& tiles);

  // Adds the panel's gradient to that of its input. The first flush initializes the latter with the origin
  // term's gradient.
  void (*flush_gradient)(const KernelParams<T>& params, const PackedPanel<T>& panel, bool is_first);

  const QuantizedKernels<T>* quantized = nullptr;  // see quantized_interface.h
};

constexpr int kMaxSplitKRows = 112;

// One batch element with few rows and many coordinates, which is not packed. The rows of x precede those of
// y.
template <class T>
struct SplitKParams {
  const Problem* problem;
  Coefficients coefficients;
  int x_row_count, row_count;
  const T* source[kMaxSplitKRows];
  T* result[kMaxSplitKRows];  // null if the gradient is not required
  T weights[kMaxSplitKRows];
  T origin_factors[kMaxSplitKRows];
  T derivatives[kMaxSplitKRows][kMaxSplitKRows];  // weighted, and divided by gradient_scale
  T gradient_scale;
  // Whether gradients may use the Gram form, centered on the first row. The diagonal of `derivatives` then
  // holds minus the sum of its row.
  bool is_centered;
};

// Squared norms and distances of those rows over one split of the coordinates. Only the upper triangle of
// `pairs` is defined.
struct alignas(64) SquaredDistances {
  double norms[kMaxSplitKRows];
  double pairs[kMaxSplitKRows][kMaxSplitKRows];
};

// The three steps of the split-K schedule. `begin` and `end` are coordinates.
template <class T>
struct SplitKKernels {
  void (*accumulate_distances)(const SplitKParams<T>& params, int64_t begin, int64_t end,
                               SquaredDistances& squares);

  // Adds up the splits, and fills the derivatives and origin factors. Returns the value without its constant.
  double (*evaluate_pairs)(SplitKParams<T>& params, const SquaredDistances* splits, int split_count);

  void (*write_gradients)(const SplitKParams<T>& params, int64_t begin, int64_t end);
};

struct KernelSet {
  PanelKernels<float> pair_sum32, skewness32;
  PanelKernels<double> pair_sum64, skewness64, hessian_product64;
  SplitKKernels<float> split_k32;
  SplitKKernels<double> split_k64;
  const InferenceKernels* inference;
};

}  // namespace cw::cpu
