// Direct differences for rows of any length, in tiles of 32 x 32 pairs.
#include "../common/combine_splits.cuh"

namespace cw::cuda {
namespace {

constexpr int kThreads = 128, kTileRows = kSimtTileRows;
constexpr int kTileK = 64;  // coordinates in shared memory at a time

// A group of adjacent threads shares kThreadRows rows. It divides the columns among its threads to compute
// distances, and the coordinates to compute the gradient.
constexpr int kGroupSize = 8, kGroupCount = kThreads / kGroupSize;
constexpr int kThreadRows = kTileRows / kGroupCount, kThreadColumns = kTileRows / kGroupSize;
constexpr int kThreadPairs = kThreadRows * kThreadColumns;

CW_DEVICE int get_thread_row(int index) { return threadIdx.x / kGroupSize + index * kGroupCount; }
CW_DEVICE int get_thread_column(int index) { return threadIdx.x % kGroupSize + index * kGroupSize; }

// kTileK coordinates of a tile's rows. The 16 bytes of padding put the rows of a group in different banks.
template <class T>
using SharedTile = T[kTileRows][kTileK + 16 / sizeof(T)];

template <class T>
struct SharedStorage {
  alignas(16) SharedTile<T> rows;
  alignas(16) SharedTile<T> columns;
  T derivatives[kTileRows][kTileRows + kGroupSize];
  BlockReduce<kThreads> block_reduce;
};

// Returns the weight of a tile's row, or 0 for padding.
template <class T>
CW_DEVICE T load_weight(const KernelParams& params, int batch_index, int tile, int row) {
  const TileRows rows = params.get_rows(batch_index, tile);
  return row < rows.count ? params.get_input(tile).get_weight<T>(rows.offset + row) : T(0);
}

// Loads the coordinates from `k_offset` of a tile's rows. Padding and masked rows are zeros.
template <class T>
CW_DEVICE void load_tile(const KernelParams& params, int batch_index, int tile, int k_offset,
                         SharedTile<T>& target) {
  constexpr int kRowsPerStep = kThreads / kTileK;
  const TileRows rows = params.get_rows(batch_index, tile);
  const int k = threadIdx.x % kTileK, row_count = k_offset + k < params.dim ? rows.count : 0;
  dispatch_dtype<T>(params.dtype, params.get_input(tile).rows, [&](auto input) {
    int64_t index = (rows.offset + threadIdx.x / kTileK) * params.dim + k_offset + k;
    CW_UNROLL
    for (int step = 0; step < kTileRows / kRowsPerStep; ++step, index += kRowsPerStep * int64_t(params.dim)) {
      const int row = threadIdx.x / kTileK + step * kRowsPerStep;
      target[row][k] = row < row_count ? T(input[index]) : T(0);
    }
  });
  if (!params.has_weights) return;
  // Each thread zeroes the elements that it has just stored.
  static_assert(kTileRows == kWarpSize && kRowsPerStep == 2);
  unsigned masked_rows =
      __ballot_sync(kFullMask, load_weight<T>(params, batch_index, tile, get_lane_index()) == 0);
  for (masked_rows &= 0x55555555u << threadIdx.x / kTileK; masked_rows; masked_rows &= masked_rows - 1) {
    target[__ffs(masked_rows) - 1][k] = 0;
  }
}

template <class T>
CW_DEVICE void load_tiles(const KernelParams& params, const WorkItem& work, int column_tile, int k_offset,
                          SharedStorage<T>& shared) {
  __syncthreads();  // The previous coordinates have been read.
  load_tile<T>(params, work.batch_index, work.tile, k_offset, shared.rows);
  load_tile<T>(params, work.batch_index, column_tile, k_offset, shared.columns);
  __syncthreads();  // These coordinates have been written.
}

template <class T>
CW_DEVICE void add_squared_distances(const SharedStorage<T>& shared, int k_count,
                                     KahanSum<T> (&squared_distances)[kThreadPairs]) {
  T sums[kThreadPairs] = {};
  for (int k = 0; k < k_count; k += 4) {
    CW_UNROLL
    for (int pair = 0; pair < kThreadPairs; ++pair) {
      const auto row = load_vector<4>(&shared.rows[get_thread_row(pair / kThreadColumns)][k]);
      const auto column = load_vector<4>(&shared.columns[get_thread_column(pair % kThreadColumns)][k]);
      CW_UNROLL
      for (int e = 0; e < 4; ++e) sums[pair] += (row[e] - column[e]) * (row[e] - column[e]);
    }
  }
  CW_UNROLL
  for (int pair = 0; pair < kThreadPairs; ++pair) squared_distances[pair].add(sums[pair]);
}

// Stores a tile's derivatives in shared memory, and returns this thread's sum of the radial function. The
// last kTileK coordinates stay in shared memory.
template <class T>
CW_DEVICE T compute_derivatives(const KernelParams& params, const WorkItem& work, int column_tile,
                                SharedStorage<T>& shared) {
  KahanSum<T> squared_distances[kThreadPairs];
  T t[kThreadPairs], values[kThreadPairs], derivatives[kThreadPairs];
  for (int k_offset = 0; k_offset < params.dim; k_offset += kTileK) {
    load_tiles(params, work, column_tile, k_offset, shared);
    add_squared_distances(shared, get_min(kTileK, params.dim - k_offset), squared_distances);
  }
  const T pair_scale = T(params.get_coefficients(work.batch_index).pair_scale);
  const int row_count = params.count_rows(work.tile), column_count = params.count_rows(column_tile);
  CW_UNROLL
  for (int pair = 0; pair < kThreadPairs; ++pair) {
    const int row = get_thread_row(pair / kThreadColumns), column = get_thread_column(pair % kThreadColumns);
    const bool is_valid =
        row < row_count && column < column_count && (column_tile != work.tile || row != column);
    t[pair] = is_valid ? params.offset + pair_scale * squared_distances[pair].get_total() : T(INFINITY);
  }
  evaluate_pairs(params, t, values, derivatives);
  T value;
  if (params.has_weights) {
    T row_weights[kThreadRows], column_weights[kThreadColumns];
    CW_UNROLL
    for (int i = 0; i < kThreadRows; ++i) {
      row_weights[i] = load_weight<T>(params, work.batch_index, work.tile, get_thread_row(i));
    }
    CW_UNROLL
    for (int j = 0; j < kThreadColumns; ++j) {
      column_weights[j] = load_weight<T>(params, work.batch_index, column_tile, get_thread_column(j));
    }
    value = apply_weights(row_weights, column_weights, values, derivatives);
  } else {
    value = sum_pairwise<kThreadPairs>(values);
  }
  CW_UNROLL
  for (int pair = 0; pair < kThreadPairs; ++pair) {
    shared.derivatives[get_thread_row(pair / kThreadColumns)][get_thread_column(pair % kThreadColumns)] =
        derivatives[pair];
  }
  __syncthreads();  // The derivatives have been written.
  return value;
}

// Adds sum_j derivative_ij (row_i - column_j) to `sums`, for this thread's rows and four coordinates from k.
template <class T>
CW_DEVICE void sum_differences(const SharedStorage<T>& shared, int k, T (&sums)[kThreadRows][4]) {
  Vector<T, 4> rows[kThreadRows];
  CW_UNROLL
  for (int i = 0; i < kThreadRows; ++i) rows[i] = load_vector<4>(&shared.rows[get_thread_row(i)][k]);
#pragma unroll 8
  for (int j = 0; j < kTileRows; ++j) {
    const auto column = load_vector<4>(&shared.columns[j][k]);
    CW_UNROLL
    for (int i = 0; i < kThreadRows; ++i) {
      CW_UNROLL
      for (int e = 0; e < 4; ++e) {
        sums[i][e] += shared.derivatives[get_thread_row(i)][j] * (rows[i][e] - column[e]);
      }
    }
  }
}

// Adds one column tile to the gradient. A row may be too long for registers, so the sum over an accumulation
// chunk is kept in InputParams::accumulators until the chunk's last tile.
template <class T>
CW_DEVICE void add_gradient(const KernelParams& params, const WorkItem& work, Range chunk, int column_tile,
                            SharedStorage<T>& shared) {
  const InputParams& input = params.get_input(work.tile);
  const TileRows rows = params.get_rows(work.batch_index, work.tile);
  const int64_t offset = work.split_index * params.count_elements(input) + rows.offset * params.dim;
  T* const accumulators = static_cast<T*>(input.accumulators);
  T* const grad = params.get_partial_grad<T>(work);
  const T factor = T(params.get_gradient_factor(work.batch_index, work.tile, column_tile));

  const int last_k_offset = (params.dim - 1) / kTileK * kTileK;
  for (int k_offset = last_k_offset; k_offset >= 0; k_offset -= kTileK) {
    if (k_offset != last_k_offset) load_tiles(params, work, column_tile, k_offset, shared);
    const int k_count = get_min(kTileK, params.dim - k_offset);
    for (int k = threadIdx.x % kGroupSize * 4; k < k_count; k += kGroupSize * 4) {
      T sums[kThreadRows][4] = {};
      sum_differences(shared, k, sums);
      CW_UNROLL
      for (int element = 0; element < kThreadRows * 4; ++element) {
        const int row = get_thread_row(element / 4), coordinate = k_offset + k + element % 4;
        if (row >= rows.count || coordinate >= params.dim) continue;
        const int64_t index = int64_t(row) * params.dim + coordinate;
        const T sum =
            sums[element / 4][element % 4] + (column_tile == chunk.begin ? 0 : accumulators[offset + index]);
        if (column_tile + 1 < chunk.end) {
          accumulators[offset + index] = sum;
        } else {
          grad[index] = (chunk.begin == work.columns.begin ? 0 : grad[index]) + factor * sum;
        }
      }
    }
  }
}

// Returns compute_row_term of each row of the tile in one thread, and 0 in the other threads.
template <class T>
CW_DEVICE double compute_row_terms(const KernelParams& params, const WorkItem& work) {
  constexpr int kLanesPerRow = kThreads / kTileRows;
  const TileRows rows = params.get_rows(work.batch_index, work.tile);
  const int row = threadIdx.x / kLanesPerRow, lane = threadIdx.x % kLanesPerRow;
  const int dim = row < rows.count ? params.dim : 0;
  KahanSum<double> squares;
  dispatch_dtype<T>(params.dtype, params.get_input(work.tile).rows, [&](auto input) {
    for (int k = lane; k < dim; k += kLanesPerRow) {
      const double x = T(input[(rows.offset + row) * dim + k]);
      squares.add(x * x);
    }
  });
  const double squared_norm = reduce_lanes_sum(kLanesPerRow, squares.get_total());
  if (row >= rows.count || lane != 0) return 0;
  const T weight = load_weight<T>(params, work.batch_index, work.tile, row);
  return compute_row_term(params, work.batch_index, rows.offset + row, weight, squared_norm);
}

// A block reads the coordinates of each column tile of its split twice: first for the distances and
// derivatives, and then for the gradient.
template <class T>
__global__ void __launch_bounds__(kThreads, 16 / sizeof(T))
    simt_tiled(const __grid_constant__ KernelParams params) {
  auto& shared = get_shared_storage<SharedStorage<T>>();
  const WorkItem work = params.get_work_item(blockIdx.x);
  double value = work.split_index == 0 ? compute_row_terms<T>(params, work) : 0;
  for (int tile = work.columns.begin; tile < work.columns.end;) {
    for (const Range chunk = params.get_accumulation_chunk(tile, work.columns.end); tile < chunk.end;
         ++tile) {
      const T sum =
          params.get_symmetry_factor(work.tile, tile) * compute_derivatives(params, work, tile, shared);
      value += params.get_pair_coefficient(work.batch_index, work.tile, tile) * sum;
      if (params.needs_grad(work.tile)) add_gradient(params, work, chunk, tile, shared);
    }
  }
  run_direct_epilogue<T>(params, shared.block_reduce, work.batch_index, value);
}

}  // namespace

Kernel get_simt_tiled_kernel(Dtype dtype) {
  if (dtype == Dtype::float64) return {simt_tiled<double>, kThreads, sizeof(SharedStorage<double>)};
  return {simt_tiled<float>, kThreads, sizeof(SharedStorage<float>)};
}

}  // namespace cw::cuda
