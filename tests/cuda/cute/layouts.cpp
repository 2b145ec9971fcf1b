// Arranges fragments by CuTe's layouts, runs the emulator's collectives, and prints how many results match.
#include <cstdio>
#include <cstdlib>
#include <cute/tensor.hpp>
// These need cute/tensor.hpp first.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

#include "collectives.h"

namespace {

constexpr int kWarpSize = 32;

template <class T>
void run_collective(void (*collective)(void* const*), T (&lanes)[kWarpSize]) {
  void* arguments[kWarpSize];
  for (int lane = 0; lane < kWarpSize; ++lane) arguments[lane] = lanes + lane;
  collective(arguments);
}

// Each element holds its index in the source layout, which must match the destination layout's. CuTe counts
// in bits.
template <class Atom>
int count_matching_loaded_elements(void (*collective)(void* const*)) {
  using Traits = cute::Copy_Traits<Atom>;
  simt::MatrixLoad lanes[kWarpSize] = {};
  for (int index = 0; index < 8 * kWarpSize; ++index) {
    lanes[index / 8].row[index % 8] = typename Traits::SrcLayout{}(index / 8, index % 8 * 16) / 16;
  }
  run_collective(collective, lanes);
  int count = 0;
  for (int index = 0; index < 8 * kWarpSize; ++index) {
    const uint16_t received = lanes[index / 8].matrices[index % 8 / 2] >> index % 2 * 16;
    count += received == typename Traits::DstLayout{}(index / 8, index % 8 * 16) / 16;
  }
  return count;
}

// Small integers, which every adder sums exactly. CuTe's matrices are column-major, and its B is N x K.
int count_matching_mma_results(simt::Adder adder) {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  float a[16 * 16], b[8 * 16], c[16 * 8];
  for (float& element : a) element = std::rand() % 41 - 20;
  for (float& element : b) element = std::rand() % 41 - 20;
  for (float& element : c) element = std::rand() % 41 - 20;
  simt::Mma lanes[kWarpSize] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int e = 0; e < 8; ++e)
      lanes[lane].a[e / 2] |= uint32_t(simt::convert_to_half(a[Traits::ALayout{}(lane, e)])) << e % 2 * 16;
    for (int e = 0; e < 4; ++e)
      lanes[lane].b[e / 2] |= uint32_t(simt::convert_to_half(b[Traits::BLayout{}(lane, e)])) << e % 2 * 16;
    for (int e = 0; e < 4; ++e) lanes[lane].c[e] = c[Traits::CLayout{}(lane, e)];
  }
  simt::adder = adder;
  run_collective(simt::mma, lanes);
  int count = 0;
  for (int index = 0; index < 4 * kWarpSize; ++index) {
    const int offset = Traits::CLayout{}(index / 4, index % 4);
    for (int k = 0; k < 16; ++k) c[offset] += a[offset % 16 + 16 * k] * b[offset / 16 + 8 * k];
    count += lanes[index / 4].c[index % 4] == c[offset];
  }
  return count;
}

// Counts the elements of a 64 x 16 operand B whose offset, decoded from CuTe's descriptor, is CuTe's own.
template <cute::GMMA::Major kMajor, class Atom>
int count_matching_operand_offsets() {
  using namespace cute;
  alignas(128) static half_t memory[64 * 64];
  const auto tile = make_tensor(make_smem_ptr(memory), tile_to_shape(Atom{}, Shape<_64, _64>{}));
  const auto operand = local_tile(tile, Shape<_64, _16>{}, make_coord(_0{}, _0{}));
  const uint64_t descriptor = GMMA::make_gmma_desc<kMajor>(operand);  // On the host its address is 0.
  int count = 0;
  for (int index = 0; index < 64 * 16; ++index) {
    const int n = index % 64, k = index / 64;
    count += simt::get_operand_offset(descriptor, kMajor == GMMA::Major::MN, k, n) ==
             2 * (&operand(n, k) - memory);
  }
  return count;
}

// Counts the registers of wgmma's A and D that hold what mma.sync's do, with 16 rows for each warp.
int count_matching_warpgroup_registers() {
  using Warp = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  const auto to_warpgroup = [](int index, int thread) {
    return index / 16 * 64 + thread / kWarpSize * 16 + index % 16;
  };
  int count = 0;
  for (int thread = 0; thread < 4 * kWarpSize; ++thread) {
    const int lane = thread % kWarpSize;
    for (int e = 0; e < 8; ++e) {
      count += cute::GMMA::ALayout_64x16{}(thread, e) == to_warpgroup(Warp::ALayout{}(lane, e), thread);
    }
    for (int e = 0; e < 32; ++e) {
      count += cute::GMMA::CLayout_64x64{}(thread, e) ==
               to_warpgroup(Warp::CLayout{}(lane, e % 4) + e / 4 * 128, thread);
    }
  }
  return count;
}

}  // namespace

int main() {
  namespace gmma = cute::GMMA;
  std::printf("%d %d %d %d %d %d %d\n",
              count_matching_loaded_elements<cute::SM75_U32x4_LDSM_N>(simt::load_matrices),
              count_matching_loaded_elements<cute::SM75_U16x8_LDSM_T>(simt::load_matrices_transposed),
              count_matching_mma_results({8, 24}), count_matching_mma_results({16, 25}),
              count_matching_operand_offsets<gmma::Major::K, gmma::Layout_K_INTER_Atom<cute::half_t>>(),
              count_matching_operand_offsets<gmma::Major::MN, gmma::Layout_MN_INTER_Atom<cute::half_t>>(),
              count_matching_warpgroup_registers());
}
