#include <cstring>

#include "workspace.h"

namespace cw::cuda {
namespace {

constexpr int64_t kAlignment = 256;

int64_t get_derivative_bytes(const KernelParams& params) {
  return params.x.needs_grad || params.y.needs_grad ? get_derivative_tile_bytes() : 0;
}

int64_t get_product_bytes(const KernelParams& params) {
  return params.chunk.split_k_count > 1 ? params.chunk.split_k_count * get_product_tile_bytes() : 0;
}

// Per batch element. The partial sums of the pair kernel come first, and those of the pack kernel last.
int count_partial_sums(Path path, const KernelParams& params) {
  if (path == Path::direct) return params.count_work_items();
  if (path == Path::fused) return params.count_work_items() + count_pack_blocks(params);
  return params.tile_count * params.chunk.max_width * params.chunk.count_partial_sums_per_tile() +
         count_pack_blocks(params);
}

}  // namespace

int64_t get_chunk_bytes_per_tile(const KernelParams& params) {
  return get_derivative_bytes(params) + get_product_bytes(params);
}

int64_t assign_workspace_offsets(Plan& plan) {
  KernelParams& params = plan.params;
  plan.workspace_arrays.clear();
  plan.workspace_bytes = 0;
  const auto allocate = [&](auto*& member, int64_t bytes) {
    const size_t member_offset = reinterpret_cast<char*>(&member) - reinterpret_cast<char*>(&params);
    plan.workspace_arrays.push_back({member_offset, plan.workspace_bytes});
    plan.workspace_bytes += divide_up(bytes, kAlignment) * kAlignment;
  };
  const int64_t batch_size = params.batch_size;

  params.partial_sum_count = count_partial_sums(plan.path, params);
  allocate(params.partial_sums, batch_size * params.partial_sum_count * sizeof(double));
  if (params.pairing == Pairing::one_sample && params.x.needs_grad) {
    allocate(params.origin_factors, batch_size * params.x.row_count * sizeof(double));
  }
  const bool needs_accumulators =
      plan.path == Path::direct && params.dim > kMaxSmallDim && params.split_count < params.tile_count;
  for (InputParams* input : {&params.x, &params.y}) {
    if (!input->needs_grad) continue;
    const int64_t grad_bytes = params.count_elements(*input) * get_result_bytes(params.dtype);
    allocate(input->split_grads, (params.split_count - 1) * grad_bytes);
    if (needs_accumulators) allocate(input->accumulators, params.split_count * grad_bytes);
  }
  if (plan.path != Path::direct) {
    PackedInput& packed = params.packed;
    const int64_t row_count = batch_size * params.tile_count * params.rows_per_tile;
    if (plan.weights_need_center_kernel) {
      allocate(packed.centers, batch_size * packed.dim * sizeof(float));
      allocate(packed.center_offsets, batch_size * count_center_blocks(params) * sizeof(double));
    }
    allocate(packed.has_lo, batch_size * sizeof(int));
    allocate(packed.hi, row_count * packed.dim * sizeof(uint16_t));
    allocate(packed.lo, row_count * packed.dim * sizeof(uint16_t));
    allocate(packed.uncentered_rows, row_count * packed.dim * sizeof(float));
    allocate(packed.metadata, row_count / RowArray::kSize * sizeof(RowMetadata));
    allocate(packed.thresholds, row_count * sizeof(float));
  }
  if (plan.path == Path::unfused) {
    const int64_t tile_count = batch_size * plan.chunk_height * params.chunk.max_width;
    allocate(params.chunk.derivatives, tile_count * get_derivative_bytes(params));
    allocate(params.chunk.products, tile_count * get_product_bytes(params));
  }
  return plan.workspace_bytes;
}

KernelParams bind_workspace(const Plan& plan, void* workspace) {
  KernelParams params = plan.params;
  for (const WorkspaceArray& array : plan.workspace_arrays) {
    char* const address = static_cast<char*>(workspace) + array.offset;
    std::memcpy(reinterpret_cast<char*>(&params) + array.member_offset, &address, sizeof address);
  }
  return params;
}

}  // namespace cw::cuda
