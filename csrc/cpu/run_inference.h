// The entry points of whitening and of the permutation test's kernel.
#pragma once

#include "inference_interface.h"
#include "run.h"

namespace cw::cpu {

// The result does not depend on the number of threads.
void sum_quadratic_forms(const QuadraticFormParams& params, const InferenceKernels& kernels,
                         const ThreadPool& pool);

// `params` describes the first of `batch_size` contiguous elements. Returns false if one is singular.
template <class T>
bool run_whitening(const WhiteningParams<T>& params, int64_t batch_size, const InferenceKernels& kernels,
                   const ThreadPool& pool);

}  // namespace cw::cpu
