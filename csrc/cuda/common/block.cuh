// Primitives of every kernel: thread indices, shared memory, vector accesses, reductions and input types.
#pragma once

#include <cmath>

#include "../kernels.h"
#include "ptx.cuh"

namespace cw::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffff;

CW_DEVICE unsigned get_lane_index() { return threadIdx.x % kWarpSize; }
CW_DEVICE unsigned get_warp_index() { return threadIdx.x / kWarpSize; }

template <class Storage>
CW_DEVICE Storage& get_shared_storage() {
  return *static_cast<Storage*>(ptx::get_dynamic_shared_memory());
}

// An array that is loaded and stored with accesses of up to 16 bytes.
template <class T, int kCount>
struct alignas(get_min<size_t>(16, kCount * sizeof(T))) Vector {
  T elements[kCount];

  CW_DEVICE T& operator[](int index) { return elements[index]; }
  CW_DEVICE T operator[](int index) const { return elements[index]; }
};

template <int kCount, class T>
CW_DEVICE Vector<T, kCount> load_vector(const T* pointer) {
  return *reinterpret_cast<const Vector<T, kCount>*>(pointer);
}

template <class T, int kCount>
CW_DEVICE void store_vector(T* pointer, const Vector<T, kCount>& vector) {
  *reinterpret_cast<Vector<T, kCount>*>(pointer) = vector;
}

// These reduce over each group of `lane_count` adjacent lanes, a power of two. The whole warp must call them.
template <class T>
CW_DEVICE T reduce_lanes_sum(int lane_count, T x) {
  for (int step = 1; step < lane_count; step *= 2) x += __shfl_xor_sync(kFullMask, x, step);
  return x;
}

CW_DEVICE float reduce_lanes_max(int lane_count, float x) {
  for (int step = 1; step < lane_count; step *= 2) x = fmaxf(x, __shfl_xor_sync(kFullMask, x, step));
  return x;
}

// Pairwise summation, which has a smaller error and shorter dependency chains than a sequential sum.
template <int kCount, class T>
CW_DEVICE T sum_pairwise(const T* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    return sum_pairwise<kCount / 2>(terms) + sum_pairwise<kCount - kCount / 2>(terms + kCount / 2);
  }
}

// Compensated summation of nonnegative terms. Many equal terms would otherwise all round in one direction.
template <class T>
struct KahanSum {
  T sum = 0, compensation = 0;

  CW_DEVICE void add(T term) {
    const T corrected = term - compensation, next = sum + corrected;
    compensation = (next - sum) - corrected;
    sum = next;
  }

  // Returns infinity after an overflow, which makes the compensation and then the sum NaN.
  CW_DEVICE T get_total() const { return sum == sum ? sum : T(INFINITY); }
};

// Reductions over a block in a fixed order. The object is in shared memory, and every thread gets the result.
template <int kThreads>
struct BlockReduce {
  double warp_results[kThreads / kWarpSize];

  CW_DEVICE double compute_sum(double x) {
    return reduce_warps(reduce_lanes_sum(kWarpSize, x), [](double a, double b) { return a + b; });
  }

  // x must not be negative.
  CW_DEVICE float compute_max(float x) {
    return float(reduce_warps(reduce_lanes_max(kWarpSize, x), [](double a, double b) { return fmax(a, b); }));
  }

  // Returns the sum of x over the lower thread indices, and sets `total` to the sum over the block.
  CW_DEVICE int compute_prefix_sum(int x, int& total) {
    int prefix_sum = 0;
    for (int step = 1; step < kWarpSize; step *= 2) {
      const int other = __shfl_xor_sync(kFullMask, x, step);
      if (get_lane_index() & step) prefix_sum += other;
      x += other;
    }
    unsigned warp = 0;
    total = int(reduce_warps(x, [&](double sum, double warp_sum) {
      if (warp++ == get_warp_index()) prefix_sum += int(sum);
      return sum + warp_sum;
    }));
    return prefix_sum;
  }

 private:
  // Folds the warps' results in order, starting from 0.
  template <class Combine>
  CW_DEVICE double reduce_warps(double warp_result, Combine combine) {
    if (get_lane_index() == 0) warp_results[get_warp_index()] = warp_result;
    __syncthreads();
    double total = 0;
    for (const double result : warp_results) total = combine(total, result);
    __syncthreads();
    return total;
  }
};

struct Float16 {
  uint16_t bits;
  CW_DEVICE operator float() const { return ptx::convert_from_half(bits); }
};

struct BFloat16 {
  uint16_t bits;
  CW_DEVICE operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

// Calls body(rows) with `rows` cast to its element type, for a kernel that computes in T. The dtype is a
// branch around the loads, because a template argument of the kernels would triple the build time.
template <class T, class Body>
CW_DEVICE void dispatch_dtype(Dtype dtype, const void* rows, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::float16) return body(static_cast<const Float16*>(rows));
    if (dtype == Dtype::bfloat16) return body(static_cast<const BFloat16*>(rows));
  }
  body(static_cast<const T*>(rows));
}

// Calls body(flag) with `flag` as a compile-time constant.
template <class Body>
CW_DEVICE void dispatch_bool(bool flag, Body body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace cw::cuda
