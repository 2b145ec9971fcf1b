// The only inline PTX. The emulator in tests/cuda has its own version of this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace cw::cuda::ptx {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif

// Code for older GPUs omits the tensor-core kernels, which need the instructions of sm_80.
constexpr bool kHasTensorCores = kArchitecture >= 80;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWarpgroupMma = true;
#else
constexpr bool kHasWarpgroupMma = false;
#endif

// Each architecture compiles the tensor-core kernels for one MMA instruction. The other kernels are empty.
template <class Mma>
constexpr bool kIsCompiled = kHasTensorCores && Mma::kIsWarpgroup == kHasWarpgroupMma;

__device__ __forceinline__ void* get_dynamic_shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ float rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float convert_from_half(uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

// ---- sm_80 and later ----

// Rounds to two float16, with `first` in the low bits.
__device__ __forceinline__ uint32_t convert_to_half2(float first, float second) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// Returns the bitwise or over all lanes of the warp.
__device__ __forceinline__ uint32_t reduce_or(uint32_t bits) {
  asm volatile("redux.sync.or.b32 %0, %0, 0xffffffff;" : "+r"(bits));
  return bits;
}

// c (16 x 8, float32) += a (16 x 16, float16) * b (16 x 8, float16)
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ uint32_t get_shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// Loads four 8 x 8 matrices of float16. Lane 8 m + r passes the address of row r of matrix m.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(get_shared_address(row))
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(get_shared_address(row))
               : "memory");
}

// Starts a copy of 16 bytes.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(get_shared_address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

// Closes a group of copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- sm_90a only ----

// Makes this thread's completed copies visible to wgmma, which reads through the asynchronous proxy.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders earlier register accesses before the next wgmma.
__device__ __forceinline__ void fence_warpgroup() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Closes a group of wgmma operations.
__device__ __forceinline__ void commit_warpgroup() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most kPending of this warp's wgmma groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_warpgroup() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// These emit no instruction. They keep the compiler from moving a register's accesses across a fence or wait.
__device__ __forceinline__ void pin_register(float& x) { asm volatile("" : "+f"(x)); }
__device__ __forceinline__ void pin_register(uint32_t& x) { asm volatile("" : "+r"(x)); }
__device__ __forceinline__ void discard_register(float& x) { asm volatile("" : "=f"(x)); }

#define CW_FRAGMENT(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3])
#define CW_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)), "n"(int(kTransposed))

// Starts d (64 x 8 kFragments, float32) = a (64 x 16, float16) * b + (accumulate ? d : 0). Each of four warps
// holds 16 rows of d and a, in the register layouts of `mma`. b is the descriptor of a shared-memory matrix.
template <bool kTransposed, int kFragments>
__device__ __forceinline__ void warpgroup_mma(float (&d)[kFragments][4], const uint32_t (&a)[4], uint64_t b,
                                              bool accumulate) {
  if constexpr (kFragments == 2) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %13, 0; wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, p, 1, 1, %14;}"
        : CW_FRAGMENT(0), CW_FRAGMENT(1)
        : CW_INPUTS);
  } else if constexpr (kFragments == 4) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "{%16, %17, %18, %19}, %20, p, 1, 1, %22;}"
        : CW_FRAGMENT(0), CW_FRAGMENT(1), CW_FRAGMENT(2), CW_FRAGMENT(3)
        : CW_INPUTS);
  } else {
    static_assert(kFragments == 8);
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, p, 1, 1, %38;}"
        : CW_FRAGMENT(0), CW_FRAGMENT(1), CW_FRAGMENT(2), CW_FRAGMENT(3), CW_FRAGMENT(4), CW_FRAGMENT(5),
          CW_FRAGMENT(6), CW_FRAGMENT(7)
        : CW_INPUTS);
  }
}

#undef CW_FRAGMENT
#undef CW_INPUTS

}  // namespace cw::cuda::ptx
