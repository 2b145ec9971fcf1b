// Attributes for the code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define CW_INLINE __host__ __device__ __forceinline__
#define CW_DEVICE __device__ __forceinline__
#define CW_UNROLL _Pragma("unroll")
#define CW_NO_UNROLL _Pragma("unroll 1")
#else
#define CW_INLINE inline __attribute__((always_inline))
#define CW_DEVICE CW_INLINE
#ifndef CW_UNROLL  // sanitizer builds define it as empty
#define CW_UNROLL _Pragma("GCC unroll 16")
#endif
#define CW_NO_UNROLL
#endif
