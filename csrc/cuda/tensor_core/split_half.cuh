// Represents a float32 number as scale_factor * (hi + lo), with float16 components and a power-of-two factor.
#pragma once

#include "../common/block.cuh"

namespace cw::cuda {

struct ScaleFactor {
  float value, inverse;
};

// Returns the factor whose inverse scales `max_magnitude` to [2^14, 2^15), or the smallest normal float.
// Numbers down to 2^-17 times max_magnitude then keep all 22 bits of hi + lo.
CW_DEVICE ScaleFactor choose_scale_factor(float max_magnitude) {
  constexpr uint32_t kExponentUnit = 1 << 23, kExponentMask = 0xff * kExponentUnit;
  const uint32_t bits =
      (__float_as_uint(fmaxf(max_magnitude, 0x1p-112f)) & kExponentMask) - 14 * kExponentUnit;
  return {__uint_as_float(bits), __uint_as_float(2 * 127 * kExponentUnit - bits)};
}

// Returns the index of coordinates k and k + 1 of a row in PackedInput::hi and lo. Each of those arrays is a
// row-major grid of contiguous 8 x 8 matrices.
CW_DEVICE int64_t get_component_index(unsigned row, unsigned k, unsigned dim) {
  return int64_t(row / 8) * (4 * dim) + (k / 8 * 32 + row % 8 * 4 + k % 8 / 2);
}

// Returns element 0 or 1 of a pair of float16.
CW_DEVICE float extract_half(uint32_t half2, int index) {
  return ptx::convert_from_half(uint16_t(half2 >> 16 * index));
}

// Sets `hi` to two numbers rounded to float16, and `lo` to their rounding errors.
CW_DEVICE void split_to_half2(float first, float second, uint32_t& hi, uint32_t& lo) {
  hi = ptx::convert_to_half2(first, second);
  lo = ptx::convert_to_half2(first - extract_half(hi, 0), second - extract_half(hi, 1));
}

}  // namespace cw::cuda
