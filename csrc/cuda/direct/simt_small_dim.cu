// Direct differences for rows that fit in one thread's registers.
#include "../common/combine_splits.cuh"

namespace cw::cuda {
namespace {

constexpr int kThreads = kSmallDimTileRows;

template <class T, int kDim>
struct SharedStorage {
  Vector<T, kDim> columns[kSmallDimTileRows];
  alignas(16) T column_weights[kSmallDimTileRows];
  BlockReduce<kThreads> block_reduce;
};

template <class T, int kDim>
struct Row {
  Vector<T, kDim> coordinates;
  T weight;
};

// Returns this thread's row of a tile. Padding and masked rows are zeros.
template <class T, int kDim>
CW_DEVICE Row<T, kDim> load_row(const KernelParams& params, int batch_index, int tile) {
  const InputParams& input = params.get_input(tile);
  const TileRows rows = params.get_rows(batch_index, tile);
  Row<T, kDim> row{};
  if (int(threadIdx.x) >= rows.count) return row;
  row.weight = input.get_weight<T>(rows.offset + threadIdx.x);
  dispatch_dtype<T>(params.dtype, input.rows, [&](auto elements) {
    CW_UNROLL
    for (int k = 0; k < kDim; ++k) {
      if (k < params.dim) row.coordinates[k] = elements[(rows.offset + threadIdx.x) * params.dim + k];
    }
  });
  if (row.weight == 0) row.coordinates = {};
  return row;
}

// Returns the sum of the radial function between `row` and the columns in shared memory, without column
// `diagonal` (-1 for none). Adds sum_j derivative_j (row - column_j) to `grad_sums`.
template <RadialFunctionKind Kind, class T, int kDim>
CW_DEVICE T process_tile(const KernelParams& params, T pair_scale, const Row<T, kDim>& row,
                         const SharedStorage<T, kDim>& shared, int column_count, int diagonal,
                         bool needs_grad, Vector<T, kDim>& grad_sums) {
  constexpr int kUnroll = 32 / sizeof(T);
  const bool needs_masking = diagonal >= 0 || column_count % kUnroll != 0;
  T value = 0, tile_sums[kDim] = {};
  CW_NO_UNROLL
  for (int offset = 0; offset < column_count; offset += kUnroll) {
    T differences[kUnroll][kDim], t[kUnroll], values[kUnroll], derivatives[kUnroll];
    CW_UNROLL
    for (int j = 0; j < kUnroll; ++j) {
      const Vector<T, kDim> column = shared.columns[offset + j];
      T squared_distance = -T(0);
      CW_UNROLL
      for (int k = 0; k < kDim; ++k) {
        differences[j][k] = row.coordinates[k] - column[k];
        squared_distance += differences[j][k] * differences[j][k];
      }
      t[j] = params.offset + pair_scale * squared_distance;
    }
    if (needs_masking) {
      CW_UNROLL
      for (int j = 0; j < kUnroll; ++j) {
        if (offset + j == diagonal || offset + j >= column_count) t[j] = INFINITY;
      }
    }
    evaluate_radial_function<Kind, Math>(get_radial_parameters<T>(params), t, values, derivatives);
    if (params.has_weights) {
      const auto column_weights = load_vector<kUnroll>(shared.column_weights + offset);
      value += apply_weights<T, 1>({row.weight}, column_weights.elements, values, derivatives);
    } else {
      value += sum_pairwise<kUnroll>(values);
    }
    if (!needs_grad) continue;
    CW_UNROLL
    for (int j = 0; j < kUnroll; ++j) {
      CW_UNROLL
      for (int k = 0; k < kDim; ++k) tile_sums[k] += derivatives[j] * differences[j][k];
    }
  }
  CW_UNROLL
  for (int k = 0; k < kDim; ++k) grad_sums[k] += tile_sums[k];
  return value;
}

// A block gives each thread one row of its tile. It stages each column tile of its split in shared memory,
// where all threads read the same column at once.
template <class T, int kDim>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 2)
    simt_small_dim(const __grid_constant__ KernelParams params) {
  auto& shared = get_shared_storage<SharedStorage<T, kDim>>();
  const WorkItem work = params.get_work_item(blockIdx.x);
  const TileRows rows = params.get_rows(work.batch_index, work.tile);
  const bool has_row = int(threadIdx.x) < rows.count, needs_grad = params.needs_grad(work.tile);
  const Row<T, kDim> row = load_row<T, kDim>(params, work.batch_index, work.tile);
  const T pair_scale = T(params.get_coefficients(work.batch_index).pair_scale);

  double value = 0;
  if (has_row && work.split_index == 0) {
    double squared_norm = 0;
    CW_UNROLL
    for (int k = 0; k < kDim; ++k) squared_norm += double(row.coordinates[k]) * row.coordinates[k];
    value =
        compute_row_term<T>(params, work.batch_index, rows.offset + threadIdx.x, row.weight, squared_norm);
  }

  for (int tile = work.columns.begin; tile < work.columns.end;) {
    const Range chunk = params.get_accumulation_chunk(tile, work.columns.end);
    Vector<T, kDim> grad_sums{};
    double chunk_value = 0;
    for (; tile < chunk.end; ++tile) {
      const Row<T, kDim> column = load_row<T, kDim>(params, work.batch_index, tile);
      __syncthreads();  // The previous tile has been read.
      shared.columns[threadIdx.x] = column.coordinates;
      shared.column_weights[threadIdx.x] = column.weight;
      __syncthreads();  // This tile has been written.
      if (!has_row) continue;
      const int diagonal = tile == work.tile ? int(threadIdx.x) : -1;
      const T tile_value = dispatch_radial_function(params.radial_function, [&](auto kind) {
        return process_tile<decltype(kind)::value>(params, pair_scale, row, shared, params.count_rows(tile),
                                                   diagonal, needs_grad, grad_sums);
      });
      chunk_value += params.get_symmetry_factor(work.tile, tile) * tile_value;
    }
    value += params.get_pair_coefficient(work.batch_index, work.tile, chunk.begin) * chunk_value;
    if (!has_row || !needs_grad) continue;
    T* const grad = params.get_partial_grad<T>(work) + threadIdx.x * params.dim;
    const T factor = T(params.get_gradient_factor(work.batch_index, work.tile, chunk.begin));
    CW_UNROLL
    for (int k = 0; k < kDim; ++k) {
      if (k < params.dim) grad[k] = (chunk.begin == work.columns.begin ? 0 : grad[k]) + factor * grad_sums[k];
    }
  }
  run_direct_epilogue<T>(params, shared.block_reduce, work.batch_index, value);
}

template <class T, int kDim>
Kernel make_kernel() {
  return {simt_small_dim<T, kDim>, kThreads, sizeof(SharedStorage<T, kDim>)};
}

}  // namespace

Kernel get_simt_small_dim_kernel(Dtype dtype, int dim) {
  if (dtype == Dtype::float64) return make_kernel<double, kMaxSmallDim>();
  return dim <= kMaxSmallDim / 2 ? make_kernel<float, kMaxSmallDim / 2>()
                                 : make_kernel<float, kMaxSmallDim>();
}

}  // namespace cw::cuda
