// KernelParams, the argument of every kernel: one batch chunk of a problem, its tiling and its workspace.
//
// The rows of x and then those of y are numbered in tiles of equal height. A thread block computes the
// gradient of one row tile against one split of the column tiles that it pairs with. No two blocks write to
// the same address, so there are no atomics, and combine_splits adds the splits in a fixed order.
#pragma once

#include "../problem.h"

namespace cw::cuda {

template <class T>
CW_INLINE constexpr T get_min(T a, T b) {
  return b < a ? b : a;
}

struct Range {
  int begin, end;

  CW_INLINE int size() const { return end - begin; }
  CW_INLINE bool contains(int index) const { return begin <= index && index < end; }

  // Returns one of `split_count` consecutive subranges, whose sizes differ by at most 1.
  CW_INLINE Range get_split(int split_index, int split_count) const {
    const int length = size() / split_count, remainder = size() % split_count;
    const int first = begin + split_index * length + get_min(split_index, remainder);
    return {first, first + length + (split_index < remainder)};
  }
};

// One input, x or y. Its rows and gradients are [batch_size][row_count][dim].
struct InputParams {
  int row_count;
  Range tiles;
  bool needs_grad;
  const void* rows;
  const void* weights;  // [batch_size][row_count]; null for all ones. A row of weight 0 is masked.
  void* grad;           // null unless needs_grad; split 0 writes here
  void* split_grads;    // a gradient for each further split
  void* accumulators;   // a gradient for each split, in which simt_tiled sums an accumulation chunk

  // `row` is an index in [batch_size][row_count], and T the result type.
  template <class T>
  CW_INLINE T get_weight(int64_t row) const {
    return weights ? static_cast<const T*>(weights)[row] : T(1);
  }
};

// One number for each of 64 consecutive packed rows. They are permuted so that one 16-byte access loads the
// four of each 16 that a lane holds as columns of an MMA result: 2 q, 2 q + 1, 2 q + 8 and 2 q + 9 for lane q
// of a quad.
struct alignas(16) RowArray {
  static constexpr unsigned kSize = 64;
  float elements[kSize];

  // `row` is taken modulo kSize.
  CW_INLINE float& operator[](unsigned row) {
    return elements[row % kSize / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2];
  }
};

// The tensor-core kernels store a centered row a as scale_factor * (hi + lo), with hi and lo in float16.
// These arrays are adjacent so that one cp.async per thread copies them all.
struct RowMetadata {
  RowArray scale_factors;  // powers of two
  // (offset / 2 + pair_scale |a|^2) / scale_factor. Infinity excludes the row from all Gram products.
  RowArray scaled_norm_terms;
  RowArray weights;
};

// The input of the tensor-core kernels. A masked row is stored as padding.
// Per-row arrays are [batch_size][tile_count * rows_per_tile], and are
// padded with zeros.
struct PackedInput {
  int dim;
  int threads_per_row;     // of the pack kernel
  float* centers;          // [batch_size][dim]; null if each block of the pack kernel computes the center
  double* center_offsets;  // [batch_size][center blocks]: sums of the results of compute_center_coordinate
  int* has_lo;             // [batch_size]: whether the lo components are nonzero
  uint32_t *hi, *lo;       // pairs of float16, indexed by get_component_index
  float* uncentered_rows;  // [dim] per row
  RowMetadata* metadata;
  float* thresholds;  // a pair passes the cancellation check if t is above the threshold of its row

  CW_INLINE RowMetadata& get_metadata(unsigned row) const { return metadata[row / RowArray::kSize]; }
};

constexpr int kWarpTilesPerTile = 16;  // 16 x 64 warp tiles in a 128 x 128 tile of the unfused path

// The rectangle of tiles whose derivatives the unfused path stores between its two GEMM kernels.
struct TileChunk {
  Range rows, columns;  // the columns all belong to one input
  int max_width;        // the largest columns.size() of any chunk
  int split_k_count;    // splits of the coordinates in the first GEMM
  void* derivatives;    // [batch_size][rows][columns]
  void* products;       // [batch_size][rows][columns][split_k_count]: partial dot products under split-K

  CW_INLINE int count_partial_sums_per_tile() const { return split_k_count > 1 ? kWarpTilesPerTile : 1; }

  // The first chunk of a row tile is launched at max_width, to initialize every partial sum of later chunks.
  CW_INLINE bool is_first() const { return columns.begin == 0; }
  CW_INLINE int get_launch_width() const { return is_first() ? max_width : columns.size(); }
};

// The most column tiles in an accumulation chunk, after which a float32 accumulator is flushed to memory.
constexpr int kFlushInterval = 64;

// The most coordinates in one split of a tensor-core dot product, which bounds its rounding error.
constexpr int kMaxSplitKDim = 2048;

// A float32 sum of more splits would exceed the tolerance too, so longer rows take direct differences.
constexpr int kMaxUnfusedDim = 256 * kMaxSplitKDim;

// The work of one thread block: a row tile and a split of its column tiles.
struct WorkItem {
  int batch_index, tile, split_index;
  Range columns;
};

struct TileRows {
  int64_t offset;  // of the tile's first row in the [batch_size][row_count] rows of its input
  int count;
};

struct KernelParams {
  Pairing pairing;
  Dtype dtype;
  RadialFunctionKind radial_function;
  float offset;  // of the radial function
  int batch_size, dim;
  InputParams x, y;
  int has_weights;  // on either input; an int, which a compare instruction reads without a load

  int rows_per_tile, tile_count, split_count;
  Range active_tiles;  // the row tiles that have column tiles

  void* value;
  bool has_float64_value, is_nonnegative;
  double* partial_sums;  // [batch_size][partial_sum_count], which add up to the value minus its constant
  int partial_sum_count;
  // [batch_size][x.row_count]: the origin term's gradient is this factor times the row and its weight. In
  // double, because the factor of a distant row underflows in float32 although its gradient does not.
  double* origin_factors;

  PackedInput packed;
  TileChunk chunk;

  double cancellation_threshold;
  const Coefficients* device_coefficients;  // [batch_size], or null
  Coefficients host_coefficients;
  RadialParameters<float> float_parameters;
  RadialParameters<double> double_parameters;

  CW_INLINE const Coefficients& get_coefficients(int batch_index) const {
    return device_coefficients ? device_coefficients[batch_index] : host_coefficients;
  }

  CW_INLINE bool is_in_x(int tile) const { return tile < x.tiles.end; }
  CW_INLINE const InputParams& get_input(int tile) const { return is_in_x(tile) ? x : y; }
  CW_INLINE bool needs_grad(int tile) const { return is_in_x(tile) ? x.needs_grad : y.needs_grad; }

  CW_INLINE int count_rows(int tile) const {
    const InputParams& input = get_input(tile);
    return get_min(rows_per_tile, input.row_count - (tile - input.tiles.begin) * rows_per_tile);
  }

  CW_INLINE TileRows get_rows(int batch_index, int tile) const {
    const InputParams& input = get_input(tile);
    return {int64_t(batch_index) * input.row_count + (tile - input.tiles.begin) * rows_per_tile,
            count_rows(tile)};
  }

  // Returns the index of the tile's first row in the arrays of PackedInput.
  CW_INLINE unsigned get_packed_row(int batch_index, int tile) const {
    return (batch_index * tile_count + tile) * rows_per_tile;
  }

  // A tile that needs a gradient visits every column tile. Otherwise each pair of tiles is visited once, from
  // the lower index.
  CW_INLINE Range get_column_tiles(int tile) const {
    if (pairing == Pairing::cross_only) {
      if (is_in_x(tile)) return x.needs_grad || !y.needs_grad ? y.tiles : Range{};
      return y.needs_grad ? x.tiles : Range{};
    }
    if (needs_grad(tile)) return {0, tile_count};
    return {tile, is_in_x(tile) && y.needs_grad ? x.tiles.end : tile_count};
  }

  // Returns the coefficient of an unordered pair of rows from these two tiles.
  CW_INLINE double get_pair_coefficient(int batch_index, int tile, int column_tile) const {
    const Coefficients& coefficients = get_coefficients(batch_index);
    if (is_in_x(tile) != is_in_x(column_tile)) return coefficients.xy;
    return 2 * (is_in_x(tile) ? coefficients.xx : coefficients.yy);
  }

  // Returns 1/2 if the pairs of these two tiles are visited in both orders, and 1 otherwise.
  CW_INLINE float get_symmetry_factor(int tile, int column_tile) const {
    return tile == column_tile || (needs_grad(tile) && needs_grad(column_tile)) ? 0.5f : 1.0f;
  }

  // Returns the factor that turns sum_j derivative_ij (row_i - column_j) into a gradient.
  CW_INLINE double get_gradient_factor(int batch_index, int tile, int column_tile) const {
    return -get_pair_coefficient(batch_index, tile, column_tile) * get_coefficients(batch_index).pair_scale;
  }

  // Returns the accumulation chunk of column tiles from `begin`. It stays within one input, so that it has
  // one pair coefficient.
  CW_INLINE Range get_accumulation_chunk(int begin, int end) const {
    return {begin, get_min(get_min(end, begin + kFlushInterval), is_in_x(begin) ? x.tiles.end : tile_count)};
  }

  // Per batch element. Every tile has split 0, and only the active tiles have further splits.
  CW_INLINE int count_work_items() const { return tile_count + (split_count - 1) * active_tiles.size(); }

  CW_INLINE WorkItem get_work_item(unsigned block_index) const {
    const int batch_index = block_index / count_work_items(), index = block_index % count_work_items();
    const int tile =
        index < tile_count ? index : active_tiles.begin + (index - tile_count) % active_tiles.size();
    const int split_index = index < tile_count ? 0 : 1 + (index - tile_count) / active_tiles.size();
    return {batch_index, tile, split_index, get_column_tiles(tile).get_split(split_index, split_count)};
  }

  CW_INLINE int64_t count_elements(const InputParams& input) const {
    return int64_t(batch_size) * input.row_count * dim;
  }

  // Returns the address at which a work item stores the partial gradient of its tile. That includes the
  // weights of the columns; combine_gradient applies those of the rows.
  template <class T>
  CW_INLINE T* get_partial_grad(const WorkItem& work) const {
    const InputParams& input = get_input(work.tile);
    T* const split_grad = work.split_index == 0 ? static_cast<T*>(input.grad)
                                                : static_cast<T*>(input.split_grads) +
                                                      (work.split_index - 1) * count_elements(input);
    return split_grad + get_rows(work.batch_index, work.tile).offset * dim;
  }
};

}  // namespace cw::cuda
