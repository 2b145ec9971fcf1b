// The layout of a plan's temporary device memory.
#pragma once

#include "plan.h"

namespace cw::cuda {

// Returns the workspace bytes per tile of a TileChunk: its derivatives and its partial dot products.
int64_t get_chunk_bytes_per_tile(const KernelParams& params);

// Sets workspace_arrays, workspace_bytes and params.partial_sum_count of `plan`. Returns workspace_bytes.
int64_t assign_workspace_offsets(Plan& plan);

// Returns plan.params with its workspace pointers set to addresses in `workspace`.
KernelParams bind_workspace(const Plan& plan, void* workspace);

}  // namespace cw::cuda
