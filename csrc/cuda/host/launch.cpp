#include <algorithm>

#include "launch.h"
#include "workspace.h"

namespace cw::cuda {
namespace {

// Adds `bytes` to a pointer, unless it is null.
template <class T>
void advance_pointer(T*& pointer, int64_t bytes) {
  if (pointer) pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
}

// Moves the caller's buffers in `params` to the next batch chunk.
void advance_batch_chunk(KernelParams& params) {
  const int64_t batch_size = params.batch_size, result_bytes = get_result_bytes(params.dtype);
  const bool is_16_bit = params.dtype == Dtype::float16 || params.dtype == Dtype::bfloat16;
  for (InputParams* input : {&params.x, &params.y}) {
    advance_pointer(input->rows, params.count_elements(*input) * (is_16_bit ? 2 : result_bytes));
    advance_pointer(input->weights, batch_size * input->row_count * result_bytes);
    advance_pointer(input->grad, params.count_elements(*input) * result_bytes);
  }
  advance_pointer(params.value, batch_size * (params.has_float64_value ? 8 : result_bytes));
  advance_pointer(params.device_coefficients, batch_size * sizeof(Coefficients));
}

// Launches the kernels of one batch chunk.
class Launcher {
 public:
  Launcher(const Plan& plan, KernelParams& params, uintptr_t stream)
      : plan_(plan), params_(params), stream_(stream), batch_size_(params.batch_size) {}

  void launch_batch_chunk() {
    if (plan_.path != Path::direct) {
      if (params_.packed.centers) launch(get_center_kernel(), batch_size_ * count_center_blocks(params_));
      launch(get_pack_kernel(), batch_size_ * count_pack_blocks(params_));
    }
    if (plan_.path == Path::unfused) {
      launch_tile_chunks();
    } else {
      launch(plan_.pair_kernel, batch_size_ * params_.count_work_items());
    }
    // A direct kernel with one block per batch element stores the final results itself.
    if (plan_.path != Path::direct || params_.count_work_items() > 1) launch_combine_splits();
  }

 private:
  void launch(const Kernel& kernel, int64_t block_count) {
    launch_kernel(kernel, block_count, params_, stream_);
  }

  void launch_tile_chunks() {
    TileChunk& chunk = params_.chunk;
    for (int row = 0; row < params_.tile_count; row = chunk.rows.end) {
      chunk.rows = {row, std::min(row + plan_.chunk_height, params_.tile_count)};
      for (int column = 0; column < params_.tile_count; column = chunk.columns.end) {
        chunk.columns = {column, std::min(column + chunk.max_width, params_.get_input(column).tiles.end)};
        launch_tile_chunk();
      }
    }
  }

  void launch_tile_chunk() {
    const TileChunk& chunk = params_.chunk;
    bool has_pairs = false, needs_grad = false;
    for (int tile = chunk.rows.begin; tile < chunk.rows.end; ++tile) {
      const Range columns = params_.get_column_tiles(tile);
      const bool overlaps = columns.begin < chunk.columns.end && chunk.columns.begin < columns.end;
      has_pairs |= overlaps;
      needs_grad |= overlaps && params_.needs_grad(tile);
    }
    const int64_t row_tile_count = batch_size_ * chunk.rows.size();
    if (has_pairs || chunk.is_first()) {
      const int64_t tile_pair_count = row_tile_count * chunk.get_launch_width();
      launch(plan_.pair_kernel, tile_pair_count * chunk.split_k_count);
      if (chunk.split_k_count > 1) launch(get_split_k_reduce_kernel(), tile_pair_count * kWarpTilesPerTile);
    }
    if (needs_grad) {
      launch(plan_.gradient_kernel,
             row_tile_count * params_.split_count * divide_up(params_.dim, kUnfusedTileRows));
    }
  }

  void launch_combine_splits() {
    int64_t element_count = 0;
    for (const InputParams* input : {&params_.x, &params_.y}) {
      if (input->needs_grad) element_count = std::max(element_count, params_.count_elements(*input));
    }
    const int64_t block_count = batch_size_ + divide_up(element_count, plan_.combine_kernel.thread_count);
    launch(plan_.combine_kernel, std::min<int64_t>(block_count, plan_.max_combine_block_count));
  }

  const Plan& plan_;
  KernelParams& params_;
  const uintptr_t stream_;
  const int64_t batch_size_;
};

}  // namespace

void launch_reduction(const Plan& plan, const Buffers& buffers, void* workspace, uintptr_t stream) {
  select_device(plan.device);
  KernelParams params = bind_workspace(plan, workspace);
  params.x.rows = buffers.x;
  params.y.rows = buffers.y;
  params.x.weights = buffers.x_weights;
  params.y.weights = buffers.y_weights;
  params.has_weights = buffers.x_weights || buffers.y_weights;
  if (!params.has_weights && !plan.needs_center_kernel) params.packed.centers = nullptr;
  params.x.grad = buffers.grad_x;
  params.y.grad = buffers.grad_y;
  params.value = buffers.value;
  params.device_coefficients = buffers.coefficients;
  for (int64_t remaining = plan.batch_size; remaining > 0; remaining -= params.batch_size) {
    params.batch_size = int(std::min<int64_t>(params.batch_size, remaining));
    Launcher(plan, params, stream).launch_batch_chunk();
    advance_batch_chunk(params);
  }
}

}  // namespace cw::cuda
