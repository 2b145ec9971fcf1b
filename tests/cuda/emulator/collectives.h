// The instructions that a whole warp executes together. Each takes one of these structs from every lane.
#pragma once

#include <cstdint>

namespace simt {

struct Shuffle {
  uint64_t input, output;
  int lane_mask;
};
void shuffle_xor(void* const* lanes);

// Both compute the bitwise or of a uint32_t.
void vote(void* const* lanes);
void reduce_or(void* const* lanes);

struct MatrixLoad {
  const void* address;
  uint16_t row[8];
  uint32_t matrices[4];
};
void load_matrices(void* const* lanes);
void load_matrices_transposed(void* const* lanes);

struct Mma {
  uint32_t a[4], b[2];
  float c[4];
};
void mma(void* const* lanes);

// The shared-memory offset of element (k, n) of wgmma's float16 operand B, from a descriptor with no swizzle.
inline uint32_t get_operand_offset(uint64_t descriptor, bool transposed, int k, int n) {
  const auto get_field = [&](int first_bit) { return uint32_t(descriptor >> first_bit & 0x3fff) * 16; };
  const int within_matrix = transposed ? k % 8 * 8 + n % 8 : n % 8 * 8 + k % 8;
  return get_field(0) + k / 8 * get_field(16) + n / 8 * get_field(32) + 2 * within_matrix;
}

// PTX does not specify the rounding of an MMA, so the emulator assumes a pessimistic one. The accumulator and
// term_count products at a time are aligned to their largest exponent and truncated bit_count bits below it.
// Their sum is truncated to float32.
struct Adder {
  int term_count, bit_count;
};
extern Adder adder;

struct Counters {
  int64_t mma_count, reduction_count;
  int64_t bank_conflict_count;  // 8 x 8 matrices that were loaded with two rows in the same banks
};
extern Counters counters;

inline float convert_from_half(uint16_t bits) {
  // Volatile, or g++ merges this with a later conversion to double into a slow library call.
  volatile float x = __builtin_bit_cast(_Float16, bits);
  return x;
}
inline uint16_t convert_to_half(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

}  // namespace simt
