// The thresholds by which make_plan chooses kernels and grids. They affect speed and memory, never accuracy.
#pragma once

#include <string>

#include "../kernels.h"

namespace cw::cuda {

struct PlanOptions {
  // A problem takes simt_tiled instead of the tensor cores if batch_size * row_count^2 * dim is at most
  // max_simt_work, because it then needs two launches instead of three. That kernel reads coordinates
  // sequentially, so dim must also be at most max_simt_dim.
  int64_t max_simt_work = 30'000'000;
  int64_t max_simt_dim = 256;

  // Longer rows take the unfused path.
  int64_t max_fused_dim = kMaxFusedDim;

  // The most splits of a row tile's columns, outside and within the unfused path.
  int64_t max_split_count = 128;
  int64_t max_unfused_split_count = 4;

  // The cost of a block's prologue and epilogue, in column tiles, for the choice of split_count.
  int64_t simt_block_overhead = 1;
  int64_t fused_block_overhead = 2;

  // The shape of a TileChunk, in tiles. A chunk of few rows rereads the columns often, and one of few columns
  // rereads the gradient. A batch is divided rather than given chunks narrower than min_batched_chunk_width.
  int64_t min_chunk_height = 8;
  int64_t max_chunk_width = kMaxChunkWidth;
  int64_t min_batched_chunk_width = 4;
  int64_t max_chunk_tile_count = 400;  // 26 MiB of derivatives, to stay in the L2 cache

  // Split-K for occupancy costs a launch, so it needs dim >= min_split_k_dim. Adding more than
  // max_split_k_count splits would take longer than it saves.
  int64_t min_split_k_dim = 512;
  int64_t min_dim_per_split_k = 128;
  int64_t max_split_k_count = 48;

  // The pack kernel takes a whole block per row if dim >= min_block_per_row_dim and the padded rows number at
  // most max_block_per_row_count.
  int64_t min_block_per_row_dim = 1024;
  int64_t max_block_per_row_count = 2048;

  // With row weights, every block of the pack kernel scans all weights to find the center. Above this row
  // count a separate kernel does that once.
  int64_t max_pack_scan_row_count = 4096;

  // The workspace is at most 4 times the input in the result type, plus this.
  int64_t extra_workspace_bytes = 29 << 20;
};

// Sets the member called `name`. Throws std::invalid_argument for an unknown name or a value out of range.
void set_plan_option(PlanOptions& options, const std::string& name, int64_t value);

}  // namespace cw::cuda
