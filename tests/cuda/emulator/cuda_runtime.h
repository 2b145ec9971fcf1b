// Replaces the toolkit's header: the keywords, intrinsics and runtime calls that csrc/cuda uses.
#pragma once

#include <cmath>
#include <cstring>

#include "collectives.h"
#include "gpu.h"
#include "simt.h"

#define CUDART_VERSION 13000

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx simt::get_current_thread().index
#define blockIdx simt::get_current_thread().block
#define gridDim simt::get_current_thread().grid

inline void __syncthreads(int line = __builtin_LINE()) { simt::wait_for_block(line); }

inline void run_masked_collective(unsigned mask, simt::Collective operation, void* argument) {
  simt::require(mask == ~0u, "only whole warps are modeled");
  simt::run_collective(operation, argument);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T x, int lane_mask) {
  simt::Shuffle shuffle{0, 0, lane_mask};
  std::memcpy(&shuffle.input, &x, sizeof x);
  run_masked_collective(mask, simt::shuffle_xor, &shuffle);
  std::memcpy(&x, &shuffle.output, sizeof x);
  return x;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  uint32_t bits = uint32_t(vote) << threadIdx.x % 32;
  run_masked_collective(mask, simt::vote, &bits);
  return bits;
}

inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == mask; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(uint64_t bits) { return __builtin_ffsll(bits); }
inline int __popcll(uint64_t bits) { return __builtin_popcountll(bits); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }

using cudaStream_t = struct Stream*;

enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
};

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaFuncAttributes {
  int maxThreadsPerBlock, ptxVersion;
};

// Kernels are untyped addresses, as in CUDA 12.0.
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* function);
cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute name, int value);
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, const void* function,
                                                          int thread_count, size_t shared_bytes);
cudaError_t cudaLaunchKernel(const void* function, unsigned block_count, unsigned thread_count,
                             void** arguments, size_t shared_bytes, cudaStream_t stream);
