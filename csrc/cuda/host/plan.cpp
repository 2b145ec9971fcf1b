#include <algorithm>
#include <optional>
#include <stdexcept>

#include "plan.h"
#include "workspace.h"

namespace cw::cuda {
namespace {

// Tensor cores truncate where the CPU rounds, and tight clusters far from the center magnify that error in
// the gradient. So a positive cancellation_tolerance is multiplied by this.
constexpr double kCancellationToleranceFactor = 0.25;

constexpr int64_t kMaxRowCount = 1 << 30;  // of a batch chunk, whose rows are indexed with int

// A call may allocate 6 times its input and 32 MB. The gradient and a contiguous copy take 2 of the 6.
int64_t get_workspace_budget(const Problem& problem, const PlanOptions& options) {
  const int64_t element_count =
      problem.batch_size * (problem.x_row_count + problem.y_row_count) * problem.dim;
  return 4 * element_count * get_result_bytes(problem.dtype) + options.extra_workspace_bytes;
}

class Planner {
 public:
  Planner(const Problem& problem, bool needs_grad_x, bool needs_grad_y, Device& device,
          const PlanOptions& options)
      : problem_(problem),
        needs_grad_x_(needs_grad_x),
        needs_grad_y_(needs_grad_y),
        device_(device),
        options_(options),
        row_count_(problem.x_row_count + problem.y_row_count),
        workspace_budget_(get_workspace_budget(problem, options)) {}

  Path choose_path() const {
    const int64_t dim = problem_.dim;
    if (problem_.dtype == Dtype::float64 || device_.get_mma_kind() == MmaKind::none) return Path::direct;
    if (dim <= kMaxSmallDim || dim > kMaxUnfusedDim) return Path::direct;
    const double work = double(problem_.batch_size) * row_count_ * row_count_ * dim;
    const bool is_small = work <= options_.max_simt_work || row_count_ <= kSimtTileRows;
    if (is_small && dim <= options_.max_simt_dim) return Path::direct;
    return dim <= options_.max_fused_dim ? Path::fused : Path::unfused;
  }

  // Halves the batch chunk until its workspace is within the budget. Fails if one batch element exceeds it.
  std::optional<Plan> plan_within_budget(Path path) const {
    for (int64_t chunk_size = std::min(problem_.batch_size, kMaxRowCount);;
         chunk_size = divide_up(chunk_size, 2)) {
      Plan plan = create_tiled_plan(path, int(chunk_size));
      const int64_t padded_row_count = chunk_size * plan.params.tile_count * plan.params.rows_per_tile;
      if (chunk_size == 1 || padded_row_count <= kMaxRowCount) {
        if (path == Path::unfused ? choose_split_k(plan) : choose_split_count(plan)) return plan;
      }
      if (chunk_size == 1) return std::nullopt;
    }
  }

 private:
  bool is_within_budget(Plan& plan) const { return assign_workspace_offsets(plan) <= workspace_budget_; }

  // Sets the plan's kernels, and the tile height and packed dimension that they require.
  void select_kernels(Plan& plan) const {
    KernelParams& params = plan.params;
    if (plan.path == Path::unfused) {
      params.packed.dim = int(divide_up(params.dim, kUnfusedDimAlignment) * kUnfusedDimAlignment);
      params.rows_per_tile = kUnfusedTileRows;
      plan.pair_kernel = get_unfused_derivatives_kernel(device_.get_mma_kind());
      plan.gradient_kernel = get_unfused_gradient_kernel(device_.get_mma_kind());
    } else if (plan.path == Path::fused) {
      for (params.packed.dim = kMinFusedDim; params.packed.dim < params.dim;) params.packed.dim *= 2;
      plan.pair_kernel = get_fused_kernel(device_.get_mma_kind(), params.packed.dim);
      params.rows_per_tile = plan.pair_kernel.thread_count / kFusedThreadsPerRow;
    } else if (params.dim <= kMaxSmallDim) {
      params.rows_per_tile = kSmallDimTileRows;
      plan.pair_kernel = get_simt_small_dim_kernel(params.dtype, params.dim);
    } else {
      params.rows_per_tile = kSimtTileRows;
      plan.pair_kernel = get_simt_tiled_kernel(params.dtype);
    }
    plan.combine_kernel = get_combine_splits_kernel(params.dtype);
  }

  // Returns a plan with one split and no workspace.
  Plan create_tiled_plan(Path path, int chunk_size) const {
    Plan plan{path, device_.get_index(), problem_.batch_size};
    KernelParams& params = plan.params;
    params.pairing = problem_.pairing;
    params.dtype = problem_.dtype;
    params.radial_function = problem_.radial_function;
    params.offset = float(get_offset(problem_.radial_function));
    params.batch_size = chunk_size;
    params.dim = int(problem_.dim);
    params.split_count = 1;
    params.has_float64_value = problem_.has_float64_value;
    params.is_nonnegative = problem_.is_nonnegative;
    const double tolerance = problem_.cancellation_tolerance;
    params.cancellation_threshold = get_cancellation_threshold(
        problem_.radial_function, std::min(tolerance, kCancellationToleranceFactor * tolerance));
    params.host_coefficients = problem_.coefficients;
    params.float_parameters = problem_.parameters.cast<float>();
    params.double_parameters = problem_.parameters;
    select_kernels(plan);

    const int x_tile_count = int(divide_up(problem_.x_row_count, params.rows_per_tile));
    const int tile_count = x_tile_count + int(divide_up(problem_.y_row_count, params.rows_per_tile));
    params.tile_count = tile_count;
    params.x = {int(problem_.x_row_count), {0, x_tile_count}, needs_grad_x_};
    params.y = {int(problem_.y_row_count), {x_tile_count, tile_count}, needs_grad_y_};
    params.active_tiles = {params.get_column_tiles(0).size() ? 0 : x_tile_count,
                           params.get_column_tiles(tile_count - 1).size() ? tile_count : x_tile_count};

    const bool has_block_per_row =
        params.dim >= options_.min_block_per_row_dim &&
        int64_t(chunk_size) * tile_count * params.rows_per_tile <= options_.max_block_per_row_count;
    params.packed.threads_per_row = has_block_per_row ? kPackThreads : std::min(params.packed.dim / 4, 32);
    plan.needs_center_kernel = count_center_blocks(params) > 1;
    plan.weights_need_center_kernel =
        plan.needs_center_kernel || row_count_ > options_.max_pack_scan_row_count;
    return plan;
  }

  // Sets the split_count with the shortest estimated time, in waves of blocks, whose workspace is within the
  // budget. Returns false if even one split exceeds it.
  bool choose_split_count(Plan& plan) const {
    KernelParams& params = plan.params;
    const int first_width = params.get_column_tiles(params.active_tiles.begin).size();
    const int last_width = params.get_column_tiles(params.active_tiles.end - 1).size();
    const int max_width = std::max(first_width, last_width);
    int max_split_count = std::min(int(options_.max_split_count), max_width);
    // No split of a tile with a gradient may be empty, because each one writes a partial gradient.
    if (params.x.needs_grad) max_split_count = std::min(max_split_count, first_width);
    if (params.y.needs_grad) max_split_count = std::min(max_split_count, last_width);

    const int blocks_per_wave = device_.load_kernel(plan.pair_kernel) * device_.get_sm_count();
    const int64_t overhead =
        plan.path == Path::fused ? options_.fused_block_overhead : options_.simt_block_overhead;
    const auto estimate_time = [&](int split_count) {
      const int64_t block_count = int64_t(params.batch_size) * params.active_tiles.size() * split_count;
      return divide_up(block_count, blocks_per_wave) * (divide_up(max_width, split_count) + overhead);
    };
    int best_count = 1;
    for (params.split_count = 2; params.split_count <= max_split_count; ++params.split_count) {
      if (estimate_time(params.split_count) >= 0.97 * estimate_time(best_count)) continue;
      if (!is_within_budget(plan)) break;
      best_count = params.split_count;
    }
    params.split_count = best_count;
    return is_within_budget(plan);
  }

  // Splits the coordinates so that every SM gets a block of the derivatives kernel. If that exceeds the
  // budget, it takes only the splits that accuracy requires. Returns false if those exceed it too.
  bool choose_split_k(Plan& plan) const {
    const KernelParams& params = plan.params;
    const int64_t required_count = divide_up(params.dim, kMaxSplitKDim);
    const int64_t tile_pair_count =
        int64_t(params.batch_size) * params.active_tiles.size() * params.tile_count;
    const int64_t occupancy_count =
        std::min({device_.get_sm_count() / tile_pair_count, params.dim / options_.min_dim_per_split_k,
                  params.dim >= options_.min_split_k_dim ? options_.max_split_k_count : 1});
    for (const int64_t count : {std::max(required_count, occupancy_count), required_count}) {
      plan.params.chunk.split_k_count = int(count);
      if (choose_chunk_shape(plan) && is_within_budget(plan)) return true;
    }
    return false;
  }

  // Makes the TileChunk high enough to give every SM a block of the gradient kernel, and then as wide as the
  // budget allows, in whole waves of the derivatives kernel. Returns false if it is below the minimum width.
  bool choose_chunk_shape(Plan& plan) const {
    KernelParams& params = plan.params;
    const int64_t sm_count = device_.get_sm_count(), tile_bytes = get_chunk_bytes_per_tile(params);
    const int64_t full_width =
        std::min<int64_t>(options_.max_chunk_width, std::max(params.x.tiles.size(), params.y.tiles.size()));
    params.chunk.max_width = int(full_width);
    params.split_count = 1;
    if (tile_bytes == 0) {
      plan.chunk_height = params.tile_count;
      return true;
    }
    const int64_t blocks_per_tile = params.batch_size * divide_up(params.dim, kUnfusedTileRows);
    const int64_t row_chunk_count = divide_up(
        params.active_tiles.size(), std::max(sm_count / blocks_per_tile, options_.min_chunk_height));
    plan.chunk_height = int(divide_up(params.active_tiles.size(), row_chunk_count));
    params.split_count = int(std::clamp<int64_t>(sm_count / (blocks_per_tile * plan.chunk_height), 1,
                                                 std::min(full_width, options_.max_unfused_split_count)));

    const int64_t tiles_per_column = int64_t(params.batch_size) * plan.chunk_height;
    const int64_t available_bytes =
        workspace_budget_ - assign_workspace_offsets(plan) + tiles_per_column * full_width * tile_bytes;
    int64_t tile_count = std::min(available_bytes / tile_bytes, options_.max_chunk_tile_count);
    if (tile_count >= tiles_per_column * full_width) return true;
    if (tile_count > sm_count) tile_count -= tile_count % sm_count;
    params.chunk.max_width = int(tile_count / tiles_per_column);
    params.split_count = std::max(1, std::min(params.split_count, params.chunk.max_width));
    return params.chunk.max_width >=
           (params.batch_size == 1 ? 1 : std::min(full_width, options_.min_batched_chunk_width));
  }

  const Problem& problem_;
  const bool needs_grad_x_, needs_grad_y_;
  Device& device_;
  const PlanOptions& options_;
  const int64_t row_count_, workspace_budget_;
};

}  // namespace

Plan make_plan(const Problem& problem, bool needs_grad_x, bool needs_grad_y, int device_index,
               const PlanOptions& options) {
  if (problem.x_row_count + problem.y_row_count > kMaxRowCount || problem.dim > kMaxRowCount / 8) {
    throw std::invalid_argument("the CUDA kernels take at most 2^30 rows and 2^27 columns");
  }
  Device& device = Device::activate(device_index);
  const Planner planner(problem, needs_grad_x, needs_grad_y, device, options);
  std::optional<Plan> result = planner.plan_within_budget(planner.choose_path());
  // Padding a few very long rows to a whole tile can exceed the budget. The direct path pads nothing.
  if (!result) result = planner.plan_within_budget(Path::direct);
  Plan& plan = result.value();
  if (plan.path == Path::unfused) {
    device.load_kernel(plan.pair_kernel);
    device.load_kernel(plan.gradient_kernel);
  }
  plan.max_combine_block_count = device.load_kernel(plan.combine_kernel) * device.get_sm_count();
  return plan;
}

}  // namespace cw::cuda
