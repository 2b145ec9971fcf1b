#include "collectives.h"

#include <algorithm>
#include <cmath>

namespace simt {
namespace {

constexpr int kWarpSize = 32;

template <class T>
T& get_argument(void* const* lanes, int lane) {
  return *static_cast<T*>(lanes[lane]);
}

template <bool kTransposed>
void load_four_matrices(void* const* lanes) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto get_row = [&](int row) -> MatrixLoad& {
      return get_argument<MatrixLoad>(lanes, 8 * matrix + row);
    };
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) banks |= 1 << uintptr_t(get_row(row).address) / 16 % 8;
    counters.bank_conflict_count += banks != 0xff;

    const auto get_element = [&](int row, int column) -> uint32_t {
      return kTransposed ? get_row(column).row[row] : get_row(row).row[column];
    };
    for (int lane = 0; lane < kWarpSize; ++lane) {
      get_argument<MatrixLoad>(lanes, lane).matrices[matrix] =
          get_element(lane / 4, lane % 4 * 2) | get_element(lane / 4, lane % 4 * 2 + 1) << 16;
    }
  }
}

double mask_bits(double x, uint64_t mask) {
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) & mask);
}
double round_down_to_power_of_two(double x) { return mask_bits(x, 0x7ffull << 52); }
double truncate_to_float(double x) { return mask_bits(x, ~0ull << 29); }

// A subnormal float16 has the exponent of the smallest normal one.
double get_half_exponent(double x) { return x == 0 ? 0 : std::max(round_down_to_power_of_two(x), 0x1p-14); }

void add_with_truncation(const double* a, const double (*b)[8], const double (*b_exponents)[8],
                         double (&c)[8]) {
  double largest[8], scale[8], sum[8];
  for (int n = 0; n < 8; ++n) largest[n] = std::max(round_down_to_power_of_two(c[n]), 0x1p-200);
  for (int k = 0; k < adder.term_count; ++k) {
    const double exponent = get_half_exponent(a[k]);
#pragma omp simd
    for (int n = 0; n < 8; ++n) largest[n] = std::max(largest[n], exponent * b_exponents[k][n]);
  }
  for (int n = 0; n < 8; ++n) scale[n] = double(1 << adder.bit_count) / largest[n];
  for (int n = 0; n < 8; ++n) sum[n] = std::trunc(c[n] * scale[n]);
  for (int k = 0; k < adder.term_count; ++k) {
#pragma omp simd
    for (int n = 0; n < 8; ++n) sum[n] += std::trunc(a[k] * b[k][n] * scale[n]);
  }
  for (int n = 0; n < 8; ++n) c[n] = truncate_to_float(sum[n] / scale[n]);
}

}  // namespace

Counters counters;
Adder adder;

void shuffle_xor(void* const* lanes) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    Shuffle& argument = get_argument<Shuffle>(lanes, lane);
    argument.output = get_argument<Shuffle>(lanes, lane ^ argument.lane_mask).input;
  }
}

void vote(void* const* lanes) {
  uint32_t bits = 0;
  for (int lane = 0; lane < kWarpSize; ++lane) bits |= get_argument<uint32_t>(lanes, lane);
  for (int lane = 0; lane < kWarpSize; ++lane) get_argument<uint32_t>(lanes, lane) = bits;
}

void reduce_or(void* const* lanes) {
  ++counters.reduction_count;
  vote(lanes);
}

void load_matrices(void* const* lanes) { load_four_matrices<false>(lanes); }
void load_matrices_transposed(void* const* lanes) { load_four_matrices<true>(lanes); }

void mma(void* const* lanes) {
  ++counters.mma_count;
  double a[16][16], b[16][8], b_exponents[16][8], c[16][8];
  // The position of element e of a lane's A or C.
  const auto get_row = [](int lane, int e) { return lane / 4 + e / 2 % 2 * 8; };
  const auto get_column = [](int lane, int e) { return lane % 4 * 2 + e % 2 + e / 4 * 8; };
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Mma& argument = get_argument<Mma>(lanes, lane);
    for (int e = 0; e < 8; ++e)
      a[get_row(lane, e)][get_column(lane, e)] = convert_from_half(argument.a[e / 2] >> e % 2 * 16);
    for (int e = 0; e < 4; ++e) {
      const int k = get_column(lane, e) + e / 2 * 8, n = lane / 4;
      b[k][n] = convert_from_half(argument.b[e / 2] >> e % 2 * 16);
      b_exponents[k][n] = get_half_exponent(b[k][n]);
      c[get_row(lane, e)][get_column(lane, e)] = argument.c[e];
    }
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; k += adder.term_count)
      add_with_truncation(a[m] + k, b + k, b_exponents + k, c[m]);
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int e = 0; e < 4; ++e)
      get_argument<Mma>(lanes, lane).c[e] = float(c[get_row(lane, e)][get_column(lane, e)]);
  }
}

}  // namespace simt
