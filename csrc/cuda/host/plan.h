// Chooses kernels, grids and workspace memory from shapes alone, so that a CUDA graph can replay the choice.
#pragma once

#include <vector>

#include "device.h"
#include "plan_options.h"

namespace cw::cuda {

enum class Path { direct, fused, unfused };

struct WorkspaceArray {
  size_t member_offset;  // of the array's pointer in KernelParams
  int64_t offset;        // of the array in the workspace
};

// A plan is made once for a shape, a device and the required gradients. It holds no address, so any number of
// threads and streams can use it at once.
struct Plan {
  Path path;
  int device;
  int64_t batch_size;
  Kernel pair_kernel;      // evaluates the radial function
  Kernel gradient_kernel;  // only on the unfused path
  Kernel combine_kernel;
  int max_combine_block_count;
  bool needs_center_kernel, weights_need_center_kernel;  // in every call, and in a call with row weights
  int chunk_height;                                      // of a TileChunk, in tiles
  KernelParams params;  // of the first batch chunk; a batch is divided if its workspace would be too large
  std::vector<WorkspaceArray> workspace_arrays;
  int64_t workspace_bytes;
};

inline int get_result_bytes(Dtype dtype) { return dtype == Dtype::float64 ? 8 : 4; }

// Also raises the kernels' shared-memory limits and makes `device` current. It ignores problem.buffers.
Plan make_plan(const Problem& problem, bool needs_grad_x, bool needs_grad_y, int device,
               const PlanOptions& options);

}  // namespace cw::cuda
