// Replaces csrc/cuda/common/ptx.cuh.
#pragma once

#include "collectives.h"
#include "cuda_runtime.h"

namespace cw::cuda::ptx {

// One build holds the kernels of every architecture. The emulated GPU decides which ones run.
constexpr int kArchitecture = 80;
constexpr bool kHasTensorCores = true, kHasWarpgroupMma = true;
template <class Mma>
constexpr bool kIsCompiled = true;

inline void* get_dynamic_shared_memory() { return simt::get_current_thread().shared; }

// The hardware's approximate instructions are accurate to about 2 ulp. This truncates a nonnegative result by
// up to that, so that the error does not average out, and flushes subnormal results to 0.
inline float truncate_result(double exact) {
  return exact < 0x1p-126
             ? 0
             : float(__builtin_bit_cast(double, __builtin_bit_cast(uint64_t, exact) & ~0ull << 30));
}

inline float rsqrt(float x) { return truncate_result(1 / std::sqrt(double(x))); }
inline float reciprocal(float x) { return truncate_result(1 / double(x)); }
inline float exp2(float x) { return truncate_result(std::exp2(double(x))); }

using simt::convert_from_half;

inline uint32_t convert_to_half2(float first, float second) {
  return simt::convert_to_half(first) | uint32_t(simt::convert_to_half(second)) << 16;
}

inline uint32_t reduce_or(uint32_t bits) {
  simt::run_collective(simt::reduce_or, &bits);
  return bits;
}

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  simt::Mma argument{{a[0], a[1], a[2], a[3]}, {b0, b1}, {c[0], c[1], c[2], c[3]}};
  simt::run_collective(simt::mma, &argument);
  std::memcpy(c, argument.c, sizeof c);
}

inline void require_aligned(const void* address) {
  simt::require(uintptr_t(address) % 16 == 0, "an address is not aligned to 16 bytes");
}

inline void run_matrix_load(simt::Collective load, uint32_t (&matrices)[4], const void* row) {
  require_aligned(row);
  simt::MatrixLoad argument{row, {}, {}};
  std::memcpy(argument.row, row, sizeof argument.row);
  simt::run_collective(load, &argument);
  std::memcpy(matrices, argument.matrices, sizeof matrices);
}

inline void load_matrices(uint32_t (&matrices)[4], const void* row) {
  run_matrix_load(simt::load_matrices, matrices, row);
}

inline void load_matrices_transposed(uint32_t (&matrices)[4], const void* row) {
  run_matrix_load(simt::load_matrices_transposed, matrices, row);
}

// The target is poisoned at once and written only by the wait, which covers both extremes of a copy's timing.
inline void copy_async(void* shared, const void* global) {
  require_aligned(shared);
  require_aligned(global);
  simt::get_current_thread().copies.issue({shared, global});
  static_cast<uint64_t*>(shared)[0] = static_cast<uint64_t*>(shared)[1] = ~0ull;
}

inline void commit_copies() { simt::get_current_thread().copies.commit_group(); }

template <int kPending>
void wait_for_copies() {
  simt::Thread& thread = simt::get_current_thread();
  thread.copies.wait_for_groups(kPending, [&](const simt::Copy& copy) {
    std::memcpy(copy.target, copy.source, 16);
    thread.proxy_state = simt::ProxyState::written;
  });
}

inline uint32_t get_shared_address(const void* pointer) {
  return uint32_t(static_cast<const char*>(pointer) - static_cast<const char*>(get_dynamic_shared_memory()));
}

inline void fence_async_proxy() { simt::get_current_thread().proxy_state = simt::ProxyState::fenced; }
inline void fence_warpgroup() { simt::get_current_thread().has_register_fence = true; }

inline void pin_register(float&) {}
inline void pin_register(uint32_t&) {}
inline void discard_register(float& x) { x = NAN; }

// The operation is recorded here and executed by the wait, so an early read of d sees no result.
template <bool kTransposed, int kFragments>
void warpgroup_mma(float (&d)[kFragments][4], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  simt::Thread& thread = simt::get_current_thread();
  simt::require(thread.has_register_fence, "a wgmma group starts without wgmma.fence");
  simt::require(thread.proxy_state == simt::ProxyState::visible,
                "wgmma reads copies without a proxy fence followed by a barrier");
  thread.products.issue({d, a, {a[0], a[1], a[2], a[3]}, b, kFragments, kTransposed, accumulate});
}

inline void commit_warpgroup() {
  simt::Thread& thread = simt::get_current_thread();
  thread.products.commit_group();
  thread.has_register_fence = false;
}

inline void execute_product(const simt::Product& product) {
  simt::require(std::memcmp(product.a, product.a_at_issue, sizeof product.a_at_issue) == 0,
                "an operand of wgmma changed in flight");
  const char* const shared = static_cast<const char*>(get_dynamic_shared_memory());
  for (int fragment = 0; fragment < product.fragment_count; ++fragment) {
    uint16_t b[4];
    for (int e = 0; e < 4; ++e) {
      const int lane = threadIdx.x % 32, k = lane % 4 * 2 + e % 2 + e / 2 * 8, n = 8 * fragment + lane / 4;
      b[e] = *reinterpret_cast<const uint16_t*>(
          shared + simt::get_operand_offset(product.b, product.transposed, k, n));
    }
    if (!product.accumulate) std::memset(product.d[fragment], 0, sizeof product.d[fragment]);
    mma(product.d[fragment], product.a_at_issue, b[0] | uint32_t(b[1]) << 16, b[2] | uint32_t(b[3]) << 16);
  }
}

template <int kPending>
void wait_for_warpgroup() {
  simt::get_current_thread().products.wait_for_groups(kPending, execute_product);
}

}  // namespace cw::cuda::ptx
