// Each wrapper of ptx.cuh beside NVIDIA's own, from CuTe or the toolkit. The two must compile to the same
// code.
#include <cuda_fp16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "cuda/common/ptx.cuh"

namespace ptx = cw::cuda::ptx;

#define KERNEL(name, statement)                                                          \
  extern "C" __global__ void name(uint32_t* words, float* floats, const uint4* source) { \
    __shared__ cute::uint128_t shared[32];                                               \
    [[maybe_unused]] cute::uint128_t* row = shared + threadIdx.x;                        \
    words += 8 * threadIdx.x;                                                            \
    floats += 4 * threadIdx.x;                                                           \
    uint32_t a[] = {words[0], words[1], words[2], words[3]};                             \
    [[maybe_unused]] const uint32_t b[] = {words[4], words[5]};                          \
    float c[] = {floats[0], floats[1], floats[2], floats[3]};                            \
    __syncthreads();                                                                     \
    statement;                                                                           \
    __syncthreads();                                                                     \
    for (int e = 0; e < 4; ++e) words[e] = a[e], floats[e] = c[e];                       \
  }
#define COMPARE(name, wrapper, baseline) KERNEL(name##_cwkernels, wrapper) KERNEL(name##_nvidia, baseline)

COMPARE(mma, ptx::mma(c, a, b[0], b[1]),
        cute::SM80_16x8x16_F32F16F16F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1],
                                                c[0], c[1], c[2], c[3]))
COMPARE(load_matrices, ptx::load_matrices(a, row),
        cute::SM75_U32x4_LDSM_N::copy(*row, a[0], a[1], a[2], a[3]))
COMPARE(load_matrices_transposed, ptx::load_matrices_transposed(a, row),
        cute::SM75_U16x8_LDSM_T::copy(*row, a[0], a[1], a[2], a[3]))
COMPARE(copy_async, ptx::copy_async(row, source),
        cute::SM80_CP_ASYNC_CACHEGLOBAL<uint4>::copy(*source, *reinterpret_cast<uint4*>(row)))
COMPARE(commit_copies, ptx::commit_copies(), cute::cp_async_fence())
COMPARE(wait_for_copies, ptx::wait_for_copies<1>(), cute::cp_async_wait<1>())
COMPARE(reduce_or, a[0] = ptx::reduce_or(a[1]), a[0] = __reduce_or_sync(~0u, a[1]))
COMPARE(convert_to_half2, a[0] = ptx::convert_to_half2(c[0], c[1]),
        reinterpret_cast<half2&>(a[0]) = __floats2half2_rn(c[0], c[1]))
COMPARE(convert_from_half, c[0] = ptx::convert_from_half(a[0]), c[0] = __half2float(__ushort_as_half(a[0])))
COMPARE(rsqrt, c[0] = ptx::rsqrt(c[1]), c[0] = rsqrtf(c[1]))
COMPARE(reciprocal, c[0] = ptx::reciprocal(c[1]), c[0] = 1.0f / c[1])
COMPARE(exp2, c[0] = ptx::exp2(c[1]), c[0] = exp2f(c[1]))
COMPARE(fence_async_proxy, ptx::fence_async_proxy(), cute::tma_store_fence())

// Two groups of one wgmma each, with the fence, commit and waits around them.
template <bool kUsesWrapper, bool kTransposed, class Atom, size_t... kIndices>
__device__ __forceinline__ void multiply(float* results, const uint32_t (&a)[4], uint64_t b,
                                         std::index_sequence<kIndices...>) {
  float d[2][sizeof...(kIndices) / 4][4];
  for (int group = 0; group < 2; ++group) ((d[group][kIndices / 4][kIndices % 4] = results[kIndices]), ...);
  for (int group = 0; group < 2; ++group) {
    kUsesWrapper ? ptx::fence_warpgroup() : cute::warpgroup_arrive();
    if constexpr (kUsesWrapper) {
      ptx::warpgroup_mma<kTransposed>(d[group], a, b, group == 1);
    } else {
      Atom::fma(a[0], a[1], a[2], a[3], b, d[group][kIndices / 4][kIndices % 4]...,
                cute::SM90::GMMA::ScaleOut(group));
    }
    kUsesWrapper ? ptx::commit_warpgroup() : cute::warpgroup_commit_batch();
  }
  kUsesWrapper ? ptx::wait_for_warpgroup<1>() : cute::warpgroup_wait<1>();
  ((results[kIndices] = d[0][kIndices / 4][kIndices % 4]), ...);
  kUsesWrapper ? ptx::wait_for_warpgroup<0>() : cute::warpgroup_wait<0>();
  ((results[kIndices] += d[1][kIndices / 4][kIndices % 4]), ...);
}

#define MULTIPLY(uses_wrapper, n, major)                                             \
  (multiply<uses_wrapper, Major::major == Major::MN,                                 \
            cute::SM90::GMMA::MMA_64x##n##x16_F32F16F16_RS<Major::K, Major::major>>( \
      floats + 4, a, uint64_t(source), std::make_index_sequence<n / 2>{}))
#define COMPARE_WGMMA(n, major) \
  COMPARE(warpgroup_mma_##n##_##major, MULTIPLY(true, n, major), MULTIPLY(false, n, major))

using cute::SM90::GMMA::Major;
COMPARE_WGMMA(16, MN)
COMPARE_WGMMA(32, MN)
COMPARE_WGMMA(64, MN)
COMPARE_WGMMA(64, K)
