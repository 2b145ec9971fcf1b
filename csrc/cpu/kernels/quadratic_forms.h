// The quadratic forms of a permutation test, by the method of Four Russians.
//
// An assignment gives each row one bit. For a 32 x 32 tile of the kernel matrix, we tabulate the weighted sum
// of each group of 5 columns under all 32 patterns of their bits. The tile times an assignment is then 7
// table entries, where a matrix product takes 32 multiply-adds. The tables fit in the L1 cache.
#pragma once

#include "parallel_for.h"
#include "simd.h"

namespace cw::cpu::CW_ISA {

constexpr int kColumnVectors = kAssignmentBits / kLanes<float>;
constexpr int kTableBits = 5, kTableCount = (kAssignmentBits + kTableBits - 1) / kTableBits;

// One number for each row of a block.
struct TileColumn {
  Vec<float> vectors[kColumnVectors];
};

// Fills `tile` with squared distances. Direct differences need no cancellation check, and give equal rows 0.
CW_INLINE void compute_tile_distances(const float* rows, const float* columns, int64_t dim,
                                      TileColumn* tile) {
  constexpr int kUnrollColumns = 8 / kColumnVectors;
  for (int column = 0; column < kAssignmentBits; column += kUnrollColumns) {
    Vec<float> sums[kUnrollColumns][kColumnVectors] = {};
    for (int64_t offset = 0; offset < dim * kAssignmentBits; offset += kAssignmentBits) {
      CW_UNROLL
      for (int c = 0; c < kUnrollColumns; ++c) {
        CW_UNROLL
        for (int v = 0; v < kColumnVectors; ++v) {
          const Vec<float> difference =
              load(rows + offset + v * kLanes<float>) - columns[offset + column + c];
          sums[c][v] += difference * difference;
        }
      }
    }
    CW_UNROLL
    for (int c = 0; c < kUnrollColumns; ++c) {
      CW_UNROLL
      for (int v = 0; v < kColumnVectors; ++v) tile[column + c].vectors[v] = sums[c][v];
    }
  }
}

// Replaces squared distances by the radial function, with 0 for padding and for the diagonal.
template <RadialFunctionKind Kind>
void evaluate_tile(const QuadraticFormParams& params, int64_t row_block, int64_t column_block,
                   const Bits<float> (&row_bits)[kColumnVectors], TileColumn* tile) {
  // Smaller values become 0, as many processors are slow on the denormals that their sums would produce.
  constexpr float kMinMagnitude = 1e-30f;
  const int64_t row_count = params.row_count - row_block * kAssignmentBits;
  const uint32_t valid_rows = row_count < kAssignmentBits ? (1u << row_count) - 1 : ~0u;
  for (int column = 0; column < kAssignmentBits; ++column) {
    // A diagonal tile keeps the rows after this column. Any other tile has no padded column.
    const int32_t counted = int32_t(row_block == column_block ? valid_rows & (~1u << column) : valid_rows);
    Vec<float> t[kColumnVectors], value[kColumnVectors], derivative[kColumnVectors];
    CW_UNROLL
    for (int v = 0; v < kColumnVectors; ++v) t[v] = tile[column].vectors[v] + RadialFunction<Kind>::kOffset;
    evaluate_radial_function<Kind, Math>(params.parameters, t, value, derivative);
    CW_UNROLL
    for (int v = 0; v < kColumnVectors; ++v) {
      const Bits<float> is_kept = ((row_bits[v] & counted) != 0) & (max(value[v], -value[v]) > kMinMagnitude);
      tile[column].vectors[v] = is_kept ? value[v] : Vec<float>{};
    }
  }
}

// Sets table[pattern] to the sum over `bit_count` columns of (the column's bit - mean_bit) * column.
CW_INLINE void fill_table(const TileColumn* columns, int bit_count, float mean_bit, TileColumn* table) {
  for (int v = 0; v < kColumnVectors; ++v) {
    Vec<float> total{};
    for (int bit = 0; bit < bit_count; ++bit) total += columns[bit].vectors[v];
    table[0].vectors[v] = -mean_bit * total;
  }
  for (int bit = 0; bit < bit_count; ++bit) {
    const TileColumn column = columns[bit];
    for (int pattern = 0; pattern < 1 << bit; ++pattern) {
      CW_UNROLL
      for (int v = 0; v < kColumnVectors; ++v) {
        table[pattern + (1 << bit)].vectors[v] = table[pattern].vectors[v] + column.vectors[v];
      }
    }
  }
}

// Returns a vector whose lanes add up to the tile's bilinear form for one assignment.
CW_INLINE Vec<float> look_up_form(const TileColumn* tables, uint32_t row_word, uint32_t column_word,
                                  const Bits<float> (&row_bits)[kColumnVectors], float mean_bit) {
  constexpr uint64_t kPatternMask = ((1 << kTableBits) - 1) * sizeof(TileColumn);
  Vec<float> products[kColumnVectors];
  CW_UNROLL
  for (int group = 0; group < kTableCount; ++group) {
    // As a byte offset, the pattern takes one shift and one mask. As an index it takes five instructions.
    const uint64_t shifted = (uint64_t{column_word} * sizeof(TileColumn)) >> (group * kTableBits);
    const char* const table = reinterpret_cast<const char*>(tables + (group << kTableBits));
    const auto& entry = *reinterpret_cast<const TileColumn*>(table + (shifted & kPatternMask));
    CW_UNROLL
    for (int v = 0; v < kColumnVectors; ++v)
      products[v] = group ? products[v] + entry.vectors[v] : entry.vectors[v];
  }
  Vec<float> form{};
  CW_UNROLL
  for (int v = 0; v < kColumnVectors; ++v) {
    form += products[v] * ((row_bits[v] & int32_t(row_word)) == 0 ? splat(-mean_bit) : splat(1 - mean_bit));
  }
  return form;
}

inline void sum_row_block(const QuadraticFormParams& params, int64_t row_block) {
  constexpr int L = kLanes<float>;
  const int64_t count = params.assignment_count, block_size = params.dim * kAssignmentBits;
  const float mean_bit = params.mean_bit;
  double* const sums = params.sums + (row_block - params.first_block) * count;
  const uint32_t* const row_words = params.assignments + row_block * count;
  Bits<float> row_bits[kColumnVectors] = {};
  for (int row = 0; row < kAssignmentBits; ++row) row_bits[row / L][row % L] = int32_t(1u << row);
  for (int64_t index = 0; index < count; ++index) sums[index] = 0;

  alignas(64) TileColumn tile[kAssignmentBits], tables[kTableCount << kTableBits];
  for (int64_t column_block = 0; column_block <= row_block; ++column_block) {
    compute_tile_distances(params.rows + row_block * block_size, params.rows + column_block * block_size,
                           params.dim, tile);
    dispatch_radial_function(params.radial_function, [&](auto kind) {
      evaluate_tile<decltype(kind)::value>(params, row_block, column_block, row_bits, tile);
    });
    for (int group = 0; group < kTableCount; ++group) {
      const int column = group * kTableBits;
      fill_table(tile + column, min(kTableBits, kAssignmentBits - column), mean_bit,
                 tables + (group << kTableBits));
    }
    const uint32_t* const column_words = params.assignments + column_block * count;
    for (int64_t first = 0; first < count; first += L) {
      const int lane_count = int(min<int64_t>(L, count - first));
      Vec<float> forms[L];
      for (int lane = 0; lane < lane_count; ++lane) {
        forms[lane] =
            look_up_form(tables, row_words[first + lane], column_words[first + lane], row_bits, mean_bit);
      }
      for (int lane = lane_count; lane < L; ++lane) forms[lane] = Vec<float>{};
      // Each unordered pair of rows was visited once.
      DoubleAccumulator<float> totals{};
      totals.add(2 * reduce_each<float>(forms));
      CW_UNROLL
      for (int part = 0; part < totals.kParts; ++part) {
        const int offset = part * kLanes<double>, part_count = min(kLanes<double>, lane_count - offset);
        if (part_count <= 0) break;
        double* const target = sums + first + offset;
        store_first(target, load_first(target, part_count) + totals.part[part], part_count);
      }
    }
  }
}

inline void sum_quadratic_forms(const QuadraticFormParams& params, const ParallelFor& parallel_for) {
  // The longest row block goes first, which balances the threads.
  run_in_parallel(parallel_for, params.block_count, [&](int64_t index) {
    sum_row_block(params, params.first_block + params.block_count - 1 - index);
  });
}

}  // namespace cw::cpu::CW_ISA
