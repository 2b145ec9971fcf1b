// Partitions a matrix into register blocks. Smaller blocks cover the remainders, so that no padding is
// computed.
#pragma once

#include "simd.h"

namespace cw::cpu::CW_ISA {

template <int N>
using Constant = std::integral_constant<int, N>;

template <int Rows, int Vectors, class Body>
CW_INLINE void for_each_row_block(int64_t row, int64_t row_count, int vector, Body& body) {
  for (; row + Rows <= row_count; row += Rows) body(Constant<Rows>{}, Constant<Vectors>{}, row, vector);
  if constexpr (Rows > 1)
    for_each_row_block<(Rows > 4 ? 4 : Rows / 2), Vectors>(row, row_count, vector, body);
}

// Calls body(R, V, row, vector) for blocks of R rows by V <= Vectors vector_count, where R and V are
// compile-time constants and R * V <= Accumulators.
template <int Accumulators, int Vectors, class Body>
CW_INLINE void for_each_block(int64_t row_count, int vector_count, Body body, int vector = 0) {
  constexpr int kRows = Accumulators / Vectors < 8 ? Accumulators / Vectors : 8;
  for (; vector + Vectors <= vector_count; vector += Vectors)
    for_each_row_block<kRows, Vectors>(0, row_count, vector, body);
  if constexpr (Vectors > 1) for_each_block<Accumulators, Vectors - 1>(row_count, vector_count, body, vector);
}

// Calls step(k, width) for each vector of a range. Only the last call has a width that is not a constant.
template <class T, class Step>
CW_INLINE void for_each_vector(int64_t begin, int64_t end, Step step) {
  for (; begin + kLanes<T> <= end; begin += kLanes<T>) step(begin, kLanes<T>);
  if (begin < end) step(begin, end - begin);
}

template <int R, int V, class T>
CW_INLINE void prefetch_block(const T* base, int64_t offset, int64_t stride) {
  CW_UNROLL
  for (int r = 0; r < R; ++r) {
    CW_UNROLL
    for (int lane = 0; lane < V * kLanes<T>; lane += 64 / sizeof(T))
      prefetch(base, offset + r * stride + lane);
  }
}

constexpr int kBlockVectors = kRegisterCount / 8;
// Two FMA units with a latency of 4 need 8 accumulators to stay busy, and more to hide load latency.
constexpr int kBlockAccumulators = kRegisterCount == 16 ? 12 : 16;

template <class T>
CW_INLINE int count_vectors(int element_count) {
  return (element_count + kLanes<T> - 1) / kLanes<T>;
}

}  // namespace cw::cpu::CW_ISA
