// Conversion of panels and tiles to int16, whose products run at up to twice the float32 rate.
//
// Two int16 values share each 32-bit lane. Every conversion rounds stochastically, so that the errors are
// independent and have a mean of 0 whatever the data, repeated rows included. The random numbers depend only
// on row indices, so results are reproducible.
#pragma once

#include "packing.h"
#include "register_blocks.h"

namespace cw::cpu::CW_ISA {

// The largest element after scaling, which leaves room for rounding within int16.
constexpr float kMaxQuantizedElement = 32760;

// Returns a bijective hash of `x`, which is a uint32_t or a vector of them.
template <class U>
CW_INLINE U hash_bits(U x) {
  x = (x ^ x >> 16) * 0x21f0aaadu;
  x = (x ^ x >> 15) * 0x735a2d97u;
  return x ^ x >> 15;
}

// A linear congruential generator in each lane.
class DitherGenerator {
 public:
  CW_INLINE explicit DitherGenerator(uint32_t seed) {
    CW_UNROLL
    for (int lane = 0; lane < kLanes<float>; ++lane) state_[lane] = lane;
    state_ = hash_bits(state_ + hash_bits(seed));
  }

  // Returns numbers that are uniform from -1/2 to 1/2.
  CW_INLINE Vec<float> generate() {
    state_ = state_ * 0x915f77f5u + 1u;
    return convert_to<float>(Vec<int32_t>(state_)) * 0x1p-32f;
  }

 private:
  Vec<uint32_t> state_;
};

// Adding this to a float rounds it to an integer, and leaves that in the low bits.
constexpr float kRoundingShift = 0x1.8p23f;

// Rounds pairs of vectors. It has a generator for each, so that their latencies overlap.
class PairQuantizer {
 public:
  CW_INLINE explicit PairQuantizer(uint32_t seed) : low_dither_(seed), high_dither_(seed + 1) {}

  CW_INLINE Vec<int32_t> quantize(Vec<float> low, Vec<float> high, Vec<float> scale) {
    return pack_pair((low * scale + low_dither_.generate()) + kRoundingShift,
                     (high * scale + high_dither_.generate()) + kRoundingShift);
  }

 private:
  DitherGenerator low_dither_, high_dither_;
};

// The least squared norm that a row or coordinate is scaled for. It keeps the scales finite.
constexpr float kMinSquaredNorm = 1e-26f;

// Fills what distances need of panel.quantized, except for the coherence and the sensitivity.
inline void quantize_rows(const KernelParams<float>& params, const PackedPanel<float>& panel) {
  constexpr int L = kLanes<float>;
  QuantizedPanel<float>& quantized = *panel.quantized;
  const int64_t dim = params.problem->dim, stride = panel.stride;
  Vec<float> max_relative_step{}, max_squared_norm{};
  for (int first = 0; first < panel.row_count; first += L) {
    const float* source = panel.centered + first;
    Vec<float> squared_norm = splat(kMinSquaredNorm), max_pass_squared_norm = squared_norm, max_square{};
    for (int64_t begin = 0; begin < dim; begin += 2 * kDepth) {
      Vec<float> pass_squared_norm{};
      for (int64_t k = begin; k < min(begin + 2 * kDepth, dim); ++k) {
        const Vec<float> element = load(source + k * stride), square = element * element;
        pass_squared_norm += square;
        max_square = max(max_square, square);
      }
      squared_norm += pass_squared_norm;
      max_pass_squared_norm = max(max_pass_squared_norm, pass_squared_norm);
    }
    const Vec<float> scale = min(kMaxQuantizedRowNorm * Math::rsqrt(max_pass_squared_norm),
                                 kMaxQuantizedElement * Math::rsqrt(max(max_square, splat(kMinSquaredNorm))));
    const Vec<float> step = 1 / scale;
    store(quantized.row_steps + first, step);
    store(quantized.scaled_squared_norms + first, float(params.coefficients.pair_scale) * squared_norm);
    max_squared_norm = max(max_squared_norm, squared_norm);
    max_relative_step = max(max_relative_step, step * Math::rsqrt(squared_norm));

    PairQuantizer quantizer(quantized.seed + first);
    for (int64_t k = 0; k < dim; k += 2) {
      const Vec<float> second = k + 1 < dim ? load(source + (k + 1) * stride) : Vec<float>{};
      store(quantized.coordinate_pairs + k / 2 * stride + first,
            quantizer.quantize(load(source + k * stride), second, scale));
    }
  }
  quantized.max_scaled_squared_norm = params.coefficients.pair_scale * reduce_max<float>(max_squared_norm);
  const double relative_step = reduce_max<float>(max_relative_step);
  quantized.relative_variance = kRoundingVariance * relative_step * relative_step;
}

// Fills row_pairs, coordinate_steps, coordinate_sums and scaled_squared_norm_sum.
inline void quantize_coordinates(const KernelParams<float>& params, const PackedPanel<float>& panel) {
  constexpr int L = kLanes<float>;
  const int vector_count = count_vectors<float>(panel.row_count);
  QuantizedPanel<float>& quantized = *panel.quantized;
  const int64_t dim = params.problem->dim;
  const int64_t stride = panel.stride, pair_stride = quantized.row_pair_stride;
  const float* const centered = panel.centered;
  int32_t* const row_pairs = quantized.row_pairs;
  // Padding is loaded as zero, so that the padding of a tile may hold anything.
  const int last = vector_count - 1;
  const Bits<float> is_valid = make_prefix_mask<float>(panel.row_count - last * L);
  const auto load_last = [&](const float* rows)
                             CW_INLINE_LAMBDA { return is_valid ? load(rows + last * L) : Vec<float>{}; };
  PairQuantizer quantizer(quantized.seed + 2);
  DoubleAccumulator<float> squared_norm_sum{};
  for (int64_t begin = 0; begin < dim; begin += L) {
    const int width = min<int64_t>(L, dim - begin);
    Vec<float> sums[L], squares[L];
    for (int lane = 0; lane < L; ++lane) {
      const float* rows = centered + (begin + min(lane, width - 1)) * stride;
      Vec<float> sum = load_last(rows), square = sum * sum;
      for (int vector = 0; vector < last; ++vector) {
        sum += load(rows + vector * L);
        square += load(rows + vector * L) * load(rows + vector * L);
      }
      sums[lane] = sum;
      squares[lane] = square;
    }
    const Vec<float> squared_norms = reduce_each<float>(squares) + kMinSquaredNorm;
    const Vec<float> scales = kMaxQuantizedCoordinateNorm * Math::rsqrt(squared_norms);
    squared_norm_sum.add(make_prefix_mask<float>(width) ? squared_norms : Vec<float>{});
    store(quantized.coordinate_steps + begin, 1 / scales);
    store(quantized.coordinate_sums + begin, reduce_each<float>(sums));
    for (int lane = 0; lane < width; ++lane) {
      const float* rows = centered + (begin + lane) * stride;
      int32_t* target = row_pairs + (begin + lane) * pair_stride;
      const Vec<float> scale = splat(scales[lane]);
      int vector = 0;
      for (; vector + 1 < last; vector += 2, target += L)
        store(target, quantizer.quantize(load(rows + vector * L), load(rows + (vector + 1) * L), scale));
      store(target, vector == last ? quantizer.quantize(load_last(rows), Vec<float>{}, scale)
                                   : quantizer.quantize(load(rows + vector * L), load_last(rows), scale));
    }
  }
  quantized.scaled_squared_norm_sum = params.coefficients.pair_scale * squared_norm_sum.reduce_sum();
}

// A tile and its transpose, with the rows paired like QuantizedPanel::row_pairs.
struct alignas(64) QuantizedTile {
  int32_t entries[kMaxPanelRows<float> / 2][kMaxPanelRows<float>];
  int32_t transposed[kMaxPanelRows<float> / 2][kMaxPanelRows<float>];
};

// Rounds scale * entry - offset for each entry of the tile. `offset` is an integer.
inline void quantize_tile(const Tile<float>& tile, int row_count, int column_count, float scale, float offset,
                          uint32_t seed, bool needs_transpose, QuantizedTile& result) {
  constexpr int L = kLanes<float>, kSize = kMaxPanelRows<float>;
  // Vector v of row i uses dithers[i + v], so no two entries of a row or of a column share a random number.
  Vec<float> dithers[kSize + kSize / L];
  DitherGenerator generator(seed);
  for (auto& dither : dithers) dither = generator.generate();
  const float shift = kRoundingShift - offset;
  for (int row_offset = 0; row_offset < row_count; row_offset += 2 * L) {
    for (int column = 0; column < column_count; column += 2 * L) {
      Vec<int32_t> column_pairs[2][L];
      CW_UNROLL
      for (int r = 0; r < L; ++r) {
        Vec<float> rounded[2][2];
        CW_UNROLL
        for (int index = 0; index < 4; ++index) {
          const int half = index / 2, v = index % 2, row = row_offset + half * L + r;
          rounded[half][v] =
              (load(&tile.entries[row][column + v * L]) * scale + dithers[row + column / L + v]) + shift;
        }
        CW_UNROLL
        for (int index = 0; index < 2; ++index) {
          store(&result.entries[row_offset / 2 + r][column + index * L],
                pack_pair(rounded[0][index], rounded[1][index]));
          column_pairs[index][r] = pack_pair(rounded[index][0], rounded[index][1]);
        }
      }
      if (!needs_transpose) continue;
      CW_UNROLL
      for (int half = 0; half < 2; ++half) {
        transpose<int32_t>(column_pairs[half]);
        CW_UNROLL
        for (int r = 0; r < L; ++r)
          store(&result.transposed[column / 2 + r][row_offset + half * L], column_pairs[half][r]);
      }
    }
  }
}

}  // namespace cw::cpu::CW_ISA
