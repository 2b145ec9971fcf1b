// The kernels that whitening and the permutation test need from an instruction set.
#pragma once

#include <cstdint>

#include "../radial_functions.h"

namespace cw::cpu {

// A parallel loop behind a plain function pointer, as the kernels may not instantiate shared templates.
struct ParallelFor {
  int thread_count;
  const void* pool;
  void (*run)(const ParallelFor& self, int64_t count, void (*body)(const void* context, int64_t index),
              const void* context);
};

// Rows of the permutation test come in blocks of this many, one for each bit of an assignment.
constexpr int kAssignmentBits = 32;

// For each assignment, the sum over i != j of a_i a_j phi(offset + |row_i - row_j|^2), where a_i is the
// row's bit minus mean_bit. One call covers some row blocks, each with itself and the blocks before it.
struct QuadraticFormParams {
  RadialFunctionKind radial_function;
  RadialParameters<float> parameters;
  int64_t row_count, dim, assignment_count, first_block, block_count;
  float mean_bit;
  const float* rows;            // [blocks][dim][kAssignmentBits], padded with finite values
  const uint32_t* assignments;  // [blocks][assignment_count]
  double* sums;                 // [block_count][assignment_count]
};

// One batch element of whitening. With covariance = L L^T, whitened = (x - mean) L^-T.
template <class T>
struct WhiteningParams {
  int64_t row_count, dim;
  // A squared pivot of at most variance_tolerance * variance + mean_tolerance * mean^2 is singular.
  double variance_tolerance, mean_tolerance;
  const T* input;     // [row_count][dim]: x, or in the backward pass the gradient of `whitened`
  T* whitened;        // [row_count][dim]
  T* inverse_factor;  // [dim][dim], L^-1
  T* grad_x;          // [row_count][dim]; null selects the forward pass, which writes the two above
};

// Rows of the workspace's matrices are padded to a multiple of this many elements.
constexpr int kWhiteningAlignment = 16;
constexpr int kWhiteningChunkRows = 48;

// One area for each thread and one that they share, each with two square matrices, two chunks and a vector.
struct WhiteningWorkspace {
  double* memory;
  int64_t stride, area_size;
};

template <class T>
using WhiteningKernel = bool(const WhiteningParams<T>& params, const WhiteningWorkspace& workspace,
                             const ParallelFor& parallel_for);

struct InferenceKernels {
  void (*sum_quadratic_forms)(const QuadraticFormParams& params, const ParallelFor& parallel_for);
  // These return false if the covariance is singular or not finite.
  WhiteningKernel<float>* whiten32;
  WhiteningKernel<double>* whiten64;
};

}  // namespace cw::cpu
