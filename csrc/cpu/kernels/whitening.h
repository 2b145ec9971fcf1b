// Cholesky whitening and its gradient, in two passes over the rows each.
//
// The forward pass works in double, because the covariance squares the condition number. The backward pass
// works in the input's type: it multiplies only by whitened rows and by the inverse factor. Both skip the
// zero or redundant half of their triangular and symmetric matrices.
#pragma once

#include "parallel_for.h"
#include "register_blocks.h"

namespace cw::cpu::CW_ISA {

enum class ProductKind {
  add_lower,  // c += a b on and below the diagonal of c
  subtract,   // c -= a b
  upper_b,    // c = a b for an upper triangular b
  lower_b,    // c = a b for a lower triangular b
};

// a[row][k] is at a + row * row_stride + k * k_stride. The rows of b and c have `stride` elements.
template <class T>
struct Product {
  const T* a;
  int64_t row_stride, k_stride;
  const T* b;
  T* c;
  int64_t row_count, k_count, column_count, stride;
};

template <ProductKind Kind, class T>
void multiply_matrices(const Product<T> product) {
  constexpr int L = kLanes<T>;
  const auto body = [&](auto rows, auto vectors, int64_t row, int vector) CW_INLINE_LAMBDA {
    constexpr int R = decltype(rows)::value, V = decltype(vectors)::value;
    const int64_t column = vector * L;
    if (Kind == ProductKind::add_lower && column >= row + R) return;
    const int64_t begin = Kind == ProductKind::lower_b ? column : 0;
    const int64_t end = Kind == ProductKind::upper_b ? min(product.k_count, column + V * L) : product.k_count;
    const T* a = product.a + row * product.row_stride + begin * product.k_stride;
    const T* b = product.b + begin * product.stride + column;
    Vec<T> sums[R][V] = {};
    for (int64_t k = begin; k < end; ++k, a += product.k_stride, b += product.stride) {
      CW_UNROLL
      for (int r = 0; r < R; ++r) {
        CW_UNROLL
        for (int v = 0; v < V; ++v) sums[r][v] += a[r * product.row_stride] * load(b + v * L);
      }
    }
    CW_UNROLL
    for (int r = 0; r < R; ++r) {
      CW_UNROLL
      for (int v = 0; v < V; ++v) {
        T* const c = product.c + (row + r) * product.stride + column + v * L;
        if constexpr (Kind == ProductKind::add_lower) sums[r][v] += load(c);
        if constexpr (Kind == ProductKind::subtract) sums[r][v] = load(c) - sums[r][v];
        store(c, sums[r][v]);
      }
    }
  };
  for_each_block<kBlockAccumulators, 2>(product.row_count, count_vectors<T>(int(product.column_count)), body);
}

// One area of the workspace. Its members are each used as double or as T, never as both in one call.
template <class T>
struct WhiteningArea {
  double *matrix, *vector;
  T *second_matrix, *chunk, *second_chunk;

  WhiteningArea(const WhiteningWorkspace& workspace, int64_t index) {
    const int64_t stride = workspace.stride;
    vector = workspace.memory + index * workspace.area_size;
    matrix = vector + stride;
    second_matrix = reinterpret_cast<T*>(matrix + stride * stride);
    chunk = reinterpret_cast<T*>(matrix + 2 * stride * stride);
    second_chunk = reinterpret_cast<T*>(matrix + (2 * stride + kWhiteningChunkRows) * stride);
  }
};

template <class T>
CW_INLINE void fill_zeros(T* values, int64_t count) {
  for (int64_t index = 0; index < count; ++index) values[index] = 0;
}

// Runs the two passes of one batch element, with arithmetic in Compute.
template <class T, class Compute>
struct WhiteningPasses {
  const WhiteningParams<T>& params;
  const WhiteningWorkspace& workspace;
  const ParallelFor& parallel_for;
  const int64_t dim = params.dim, stride = workspace.stride;
  const WhiteningArea<Compute> shared{workspace, parallel_for.thread_count};

  // Sets shared.vector to the mean of the input's rows, and zeroes the chunks' padding.
  void compute_mean() const {
    double* __restrict const mean = shared.vector;
    fill_zeros(mean, stride);
    for (int64_t row = 0; row < params.row_count; ++row) {
      for (int64_t column = 0; column < dim; ++column) mean[column] += params.input[row * dim + column];
    }
    for (int64_t column = 0; column < dim; ++column) mean[column] /= double(params.row_count);
    for (int split = 0; split < parallel_for.thread_count; ++split) {
      fill_zeros(WhiteningArea<Compute>(workspace, split).chunk, kWhiteningChunkRows * stride);
    }
  }

  // Calls body(area, offset, row_count) for each chunk of a split, with its centered rows in area.chunk.
  template <class Body>
  void for_each_chunk(int64_t split, const Body& body) const {
    const WhiteningArea<Compute> area(workspace, split);
    const int64_t end = params.row_count * (split + 1) / parallel_for.thread_count;
    for (int64_t first = params.row_count * split / parallel_for.thread_count; first < end;) {
      const int64_t row_count = min<int64_t>(kWhiteningChunkRows, end - first);
      const T* __restrict source = params.input + first * dim;
      const double* __restrict const mean = shared.vector;
      Compute* __restrict target = area.chunk;
      for (int64_t row = 0; row < row_count; ++row, source += dim, target += stride) {
        for (int64_t column = 0; column < dim; ++column)
          target[column] = source[column] - Compute(mean[column]);
      }
      body(area, first * dim, row_count);
      first += row_count;
    }
  }

  // Sets the lower triangle of shared.matrix to centered^T right / N, with the centered rows for a null
  // `right`. Otherwise it holds the upper triangle of right^T centered / N, transposed.
  void compute_moments(const T* right) const {
    constexpr int64_t kChunksPerFlush = 32;
    run_in_parallel(parallel_for, parallel_for.thread_count, [&](int64_t split) {
      const WhiteningArea<Compute> totals(workspace, split);
      fill_zeros(totals.matrix, dim * stride);
      fill_zeros(totals.second_matrix, dim * stride);
      const auto flush = [&] {
        for (int64_t index = 0; index < dim * stride; ++index)
          totals.matrix[index] += totals.second_matrix[index];
        fill_zeros(totals.second_matrix, dim * stride);
      };
      if (right) fill_zeros(totals.second_chunk, kWhiteningChunkRows * stride);
      int64_t chunk_count = 0;
      for_each_chunk(split, [&](const auto& area, int64_t offset, int64_t row_count) {
        if (right) copy_rows(right + offset, dim, area.second_chunk, stride, row_count);
        multiply_matrices<ProductKind::add_lower, Compute>({area.chunk, 1, stride,
                                                            right ? area.second_chunk : area.chunk,
                                                            area.second_matrix, dim, row_count, dim, stride});
        if (++chunk_count % kChunksPerFlush == 0) flush();
      });
      flush();
    });
    fill_zeros(shared.matrix, dim * stride);
    for (int split = 0; split < parallel_for.thread_count; ++split) {
      const double* const totals = WhiteningArea<Compute>(workspace, split).matrix;
      const double scale = 1 / double(params.row_count);
      for (int64_t index = 0; index < dim * stride; ++index) shared.matrix[index] += scale * totals[index];
    }
  }

  template <class Source, class Target>
  void copy_rows(const Source* __restrict source, int64_t source_stride, Target* __restrict target,
                 int64_t target_stride, int64_t row_count) const {
    for (int64_t row = 0; row < row_count; ++row, source += source_stride, target += target_stride) {
      for (int64_t column = 0; column < dim; ++column) target[column] = Target(source[column]);
    }
  }

  // Writes L^-1 for the covariance in shared.matrix, and its transpose to shared.second_matrix.
  //
  // Row i of L is L^-1 times the covariance's row i, over the rows so far, and it extends L^-1 by one row.
  bool invert_factor() const {
    const WhiteningArea<double> scratch(workspace, 0);
    double *const inverse = scratch.matrix, *const transposed = shared.second_matrix;
    double *const factor_row = scratch.vector, *const product = scratch.second_chunk;
    fill_zeros(inverse, dim * stride);
    fill_zeros(transposed, dim * stride);
    for (int64_t i = 0; i < dim; ++i) {
      const double* const covariance = shared.matrix + i * stride;
      multiply_matrices<ProductKind::upper_b, double>(
          {covariance, 0, 1, transposed, factor_row, 1, i, i, stride});
      double pivot = covariance[i];
      for (int64_t k = 0; k < i; ++k) pivot -= factor_row[k] * factor_row[k];
      const double mean = shared.vector[i];
      if (!(pivot > params.variance_tolerance * covariance[i] + params.mean_tolerance * mean * mean))
        return false;
      multiply_matrices<ProductKind::lower_b, double>({factor_row, 0, 1, inverse, product, 1, i, i, stride});
      const double diagonal = 1 / __builtin_sqrt(pivot);
      for (int64_t k = 0; k <= i; ++k) {
        inverse[i * stride + k] = transposed[k * stride + i] = k == i ? diagonal : -diagonal * product[k];
      }
    }
    copy_rows(inverse, stride, params.inverse_factor, dim, dim);
    return true;
  }

  bool run_forward() const {
    compute_mean();
    compute_moments(nullptr);
    if (!invert_factor()) return false;
    run_in_parallel(parallel_for, parallel_for.thread_count, [&](int64_t split) {
      for_each_chunk(split, [&](const auto& area, int64_t offset, int64_t row_count) {
        multiply_matrices<ProductKind::upper_b, double>(
            {area.chunk, stride, 1, shared.second_matrix, area.second_chunk, row_count, dim, dim, stride});
        copy_rows(area.second_chunk, stride, params.whitened + offset, dim, row_count);
      });
    });
    return true;
  }

  // Whitening undoes any shift or linear map of the rows, so those parts of the gradient are removed:
  // grad_x = (centered - whitened * linear) L^-1, where `linear` mirrors the moments' triangle.
  void run_backward() const {
    compute_mean();
    compute_moments(params.whitened);
    T *const linear = shared.second_matrix, *const inverse = WhiteningArea<T>(workspace, 0).second_matrix;
    fill_zeros(linear, dim * stride);
    for (int64_t i = 0; i < dim; ++i) {
      for (int64_t k = 0; k <= i; ++k) {
        linear[i * stride + k] = linear[k * stride + i] = T(shared.matrix[i * stride + k]);
      }
    }
    copy_rows(params.inverse_factor, dim, inverse, stride, dim);
    run_in_parallel(parallel_for, parallel_for.thread_count, [&](int64_t split) {
      for_each_chunk(split, [&](const auto& area, int64_t offset, int64_t row_count) {
        multiply_matrices<ProductKind::subtract, T>(
            {params.whitened + offset, dim, 1, linear, area.chunk, row_count, dim, dim, stride});
        multiply_matrices<ProductKind::lower_b, T>(
            {area.chunk, stride, 1, inverse, area.second_chunk, row_count, dim, dim, stride});
        copy_rows(area.second_chunk, stride, params.grad_x + offset, dim, row_count);
      });
    });
  }
};

template <class T>
bool run_whitening(const WhiteningParams<T>& params, const WhiteningWorkspace& workspace,
                   const ParallelFor& parallel_for) {
  if (!params.grad_x) return WhiteningPasses<T, double>{params, workspace, parallel_for}.run_forward();
  WhiteningPasses<T, T>{params, workspace, parallel_for}.run_backward();
  return true;
}

}  // namespace cw::cpu::CW_ISA
