// Vectors of the instruction set being compiled. The only file with intrinsics.
//
// Everything that includes this file is compiled once per instruction set and must stay inside namespace
// CW_ISA, calling no shared inline function: the linker would keep one copy of it for all processors.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../../radial_functions.h"

#define CW_INLINE_LAMBDA __attribute__((always_inline))

namespace cw::cpu::CW_ISA {

// CW_GENERIC_64_BYTE_VECTORS gives the tests the geometry of AVX-512 on any processor.
#if defined(__AVX512F__) || defined(CW_GENERIC_64_BYTE_VECTORS)
constexpr int kVectorBytes = 64, kRegisterCount = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisterCount = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisterCount = 32;
#else
constexpr int kVectorBytes = 16, kRegisterCount = 16;
#endif

template <class T>
struct VectorOf {
  typedef T type __attribute__((vector_size(kVectorBytes)));
  // With memcpy instead, GCC loads AVX2 vectors through the stack and reloads every pointer after a store.
  typedef T unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
};
template <class T>
using Vec = typename VectorOf<T>::type;
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 4, int32_t, int64_t>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class V>
CW_INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
CW_INLINE V max(V a, V b) {
  return a > b ? a : b;
}

// With a constant operand, GCC would compile the generic versions to a compare and a blend.
#if defined(__AVX512F__)
CW_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return _mm512_maskz_min_ps(0xffff, a, b); }
CW_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return _mm512_maskz_min_pd(0xff, a, b); }
CW_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return _mm512_maskz_max_ps(0xffff, a, b); }
CW_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return _mm512_maskz_max_pd(0xff, a, b); }
#elif defined(__AVX2__)
CW_INLINE Vec<float> min(Vec<float> a, Vec<float> b) { return _mm256_min_ps(a, b); }
CW_INLINE Vec<double> min(Vec<double> a, Vec<double> b) { return _mm256_min_pd(a, b); }
CW_INLINE Vec<float> max(Vec<float> a, Vec<float> b) { return _mm256_max_ps(a, b); }
CW_INLINE Vec<double> max(Vec<double> a, Vec<double> b) { return _mm256_max_pd(a, b); }
#endif

template <class T>
CW_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
CW_INLINE Vec<T> load(const T* source) {
  return *reinterpret_cast<const typename VectorOf<T>::unaligned*>(source);
}

template <class T>
CW_INLINE void store(T* target, Vec<T> vector) {
  *reinterpret_cast<typename VectorOf<T>::unaligned*>(target) = vector;
}

template <class T, class V>
CW_INLINE Vec<T> convert_to(V vector) {
  return __builtin_convertvector(vector, Vec<T>);
}

template <class T>
CW_INLINE T reduce_sum(Vec<T> vector) {
  T result = vector[0];
  for (int lane = 1; lane < kLanes<T>; ++lane) result += vector[lane];
  return result;
}

template <class T>
CW_INLINE T reduce_max(Vec<T> vector) {
  T result = vector[0];
  for (int lane = 1; lane < kLanes<T>; ++lane) result = max<T>(result, vector[lane]);
  return result;
}

// Packs the low 16 bits of each lane of `low` and of `high` into one lane.
CW_INLINE Vec<int32_t> pack_pair(Vec<float> low, Vec<float> high) {
  const Vec<uint32_t> shifted = Vec<uint32_t>(high) << 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Vec<int32_t>(_mm256_blend_epi16(__m256i(low), __m256i(shifted), 0xaa));
#else
  return Vec<int32_t>((Vec<uint32_t>(low) & 0xffff) | shifted);
#endif
}

// Adds a * b[v] to each sums[v].
template <class V, int Count>
CW_INLINE void multiply_add(V (&sums)[Count], V a, const V (&b)[Count]) {
  CW_UNROLL
  for (int v = 0; v < Count; ++v) sums[v] += a * b[v];
}

// The same for lanes that hold two int16 values each: it adds both products. Inline assembly keeps GCC from
// spilling the sums, and needs no compiler flag for VNNI, which instruction_sets.cpp checks at run time.
template <int Count>
CW_INLINE void multiply_add(Vec<int32_t> (&sums)[Count], Vec<int32_t> a, const Vec<int32_t> (&b)[Count]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (Count == 2) {
    Vec<int32_t> first = sums[0], second = sums[1], product;
    asm("vpmaddwd %4, %3, %2; vpmaddwd %5, %3, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
        : "+x"(first), "+x"(second), "=&x"(product), "+&x"(a)
        : "x"(b[0]), "x"(b[1]));
    sums[0] = first;
    sums[1] = second;
    return;
  }
#endif
  CW_UNROLL
  for (int v = 0; v < Count; ++v) {
    Vec<int32_t> sum = sums[v];
#if defined(__AVX512F__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b[v]));
#elif defined(__AVX2__)
    sum += Vec<int32_t>(_mm256_madd_epi16(__m256i(a), __m256i(b[v])));
#else
    const auto get_low = [](Vec<int32_t> pairs) { return Vec<int32_t>(Vec<uint32_t>(pairs) << 16) >> 16; };
    sum += get_low(a) * get_low(b[v]) + (a >> 16) * (b[v] >> 16);
#endif
    sums[v] = sum;
  }
}

// Prefetches base[offset] into L2. The address is computed as an integer, because it may be out of bounds.
template <class T>
CW_INLINE void prefetch(const T* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset * sizeof(T)), 0,
                     2);
}

// Reads `count` <= kLanes elements and no more; the other lanes are zero.
template <class T>
CW_INLINE Vec<T> load_first(const T* source, int count) {
#if defined(__AVX512F__)
  if (__builtin_constant_p(count) && count == kLanes<T>) return load(source);
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, source);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, source);
#else
  if (count == kLanes<T>) return load(source);
  Vec<T> vector{};
  CW_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) vector[lane] = source[lane];
  }
  return vector;
#endif
}

template <class T>
CW_INLINE void store_first(T* target, Vec<T> vector, int count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(target, (1u << count) - 1, vector);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(target, (1u << count) - 1, vector);
#else
  if (count == kLanes<T>) return store(target, vector);
  CW_UNROLL
  for (int lane = 0; lane < kLanes<T> - 1; ++lane) {
    if (lane < count) target[lane] = vector[lane];
  }
#endif
}

// Returns a mask with all bits set in the first `count` lanes.
template <class T>
CW_INLINE Bits<T> make_prefix_mask(int count) {
  Vec<T> index{};
  CW_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) index[lane] = T(lane);
  return index < T(count);
}

// Accumulates each lane of a Vec<T> in double precision.
template <class T>
struct DoubleAccumulator {
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Vec<double> part[kParts];

  CW_INLINE void add(Vec<T> vector) {
    CW_UNROLL
    for (int p = 0; p < kParts; ++p) part[p] += convert_to_double(vector, p);
  }
  CW_INLINE void add(const DoubleAccumulator& other) {
    CW_UNROLL
    for (int p = 0; p < kParts; ++p) part[p] += other.part[p];
  }
  CW_INLINE void add_product(Vec<T> a, Vec<T> b) {
    CW_UNROLL
    for (int p = 0; p < kParts; ++p) part[p] += convert_to_double(a, p) * convert_to_double(b, p);
  }
  CW_INLINE Vec<T> round_to_vector() const {
    Vec<T> vector{};
    CW_UNROLL
    for (int index = 0; index < kLanes<T>; ++index) vector[index] = T(get_lane(index));
    return vector;
  }
  CW_INLINE double get_lane(int index) const { return part[index / kLanes<double>][index % kLanes<double>]; }
  CW_INLINE double reduce_sum() const {
    Vec<double> folded = part[0];
    for (int p = 1; p < kParts; ++p) folded += part[p];
    double sum = 0;
    for (int index = 0; index < kLanes<double>; ++index) sum += folded[index];
    return sum;
  }

 private:
  static CW_INLINE Vec<double> convert_to_double(Vec<double> vector, int) { return vector; }
  static CW_INLINE Vec<double> convert_to_double(Vec<float> vector, int half) {
#if defined(__AVX512F__)
    return _mm512_maskz_cvtps_pd(
        0xff, half ? _mm512_extractf32x8_ps(vector, 1) : _mm512_extractf32x8_ps(vector, 0));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(half ? _mm256_extractf128_ps(vector, 1) : _mm256_castps256_ps128(vector));
#else
    Vec<double> result{};
    CW_UNROLL
    for (int lane = 0; lane < kLanes<double>; ++lane) result[lane] = vector[half * kLanes<double> + lane];
    return result;
#endif
  }
};

// Swaps the odd groups of Width lanes in `upper` with the even groups in `lower`.
template <int Width, class T, int... Lane>
CW_INLINE void swap_lane_groups(Vec<T>& upper, Vec<T>& lower, std::integer_sequence<int, Lane...>) {
  constexpr int L = kLanes<T>;
  const Vec<T> a = upper, b = lower;
#if defined(__clang__)
  upper = __builtin_shufflevector(a, b, (Lane & Width ? L + Lane - Width : Lane)...);
  lower = __builtin_shufflevector(a, b, (Lane & Width ? L + Lane : Lane + Width)...);
#else
  upper = __builtin_shuffle(a, b, Bits<T>{(Lane & Width ? L + Lane - Width : Lane)...});
  lower = __builtin_shuffle(a, b, Bits<T>{(Lane & Width ? L + Lane : Lane + Width)...});
#endif
}

template <class T, int Width = kLanes<T> / 2>
CW_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
  CW_UNROLL
  for (int row = 0; row < kLanes<T>; ++row) {
    if (row & Width) continue;
    swap_lane_groups<Width, T>(rows[row], rows[row | Width], std::make_integer_sequence<int, kLanes<T>>{});
  }
  if constexpr (Width > 1) transpose<T, Width / 2>(rows);
}

// Lane i of the result is the sum of the lanes of vectors[i], which are overwritten.
template <class T, int Width = kLanes<T> / 2>
CW_INLINE Vec<T> reduce_each(Vec<T>* vectors) {
  CW_UNROLL
  for (int i = 0; i < Width; ++i) {
    swap_lane_groups<Width, T>(vectors[i], vectors[i + Width], std::make_integer_sequence<int, kLanes<T>>{});
    vectors[i] += vectors[i + Width];
  }
  if constexpr (Width > 1) return reduce_each<T, Width / 2>(vectors);
  return vectors[0];
}

// Transposes one kLanes x kLanes square from `source` to `target`, which have the same stride, and leaves it
// in `square`.
template <class T>
CW_INLINE void copy_transposed(const T* source, T* target, int stride, Vec<T> (&square)[kLanes<T>]) {
  CW_UNROLL
  for (int row = 0; row < kLanes<T>; ++row) square[row] = load(source + row * stride);
  transpose<T>(square);
  CW_UNROLL
  for (int row = 0; row < kLanes<T>; ++row) store(target + row * stride, square[row]);
}

// The elementary functions of radial_functions.h, accurate to about one ulp.
struct Math {
  // For finite t > 0.
  static CW_INLINE Vec<float> rsqrt(Vec<float> t) {
#if defined(__AVX512F__)
    return refine_rsqrt<float>(t, _mm512_maskz_rsqrt14_ps(0xffff, t));
#elif defined(__AVX2__)
    return refine_rsqrt<float>(t, _mm256_rsqrt_ps(t));
#elif defined(__aarch64__)
    return refine_rsqrt<float>(t, refine_rsqrt<float>(t, vrsqrteq_f32(t)));
#else
    return compute_exact_rsqrt<float>(t);
#endif
  }

  static CW_INLINE Vec<double> rsqrt(Vec<double> t) {
#if defined(__AVX512F__)
    return refine_rsqrt<double>(t, refine_rsqrt<double>(t, _mm512_maskz_rsqrt14_pd(0xff, t)));
#else
    return compute_exact_rsqrt<double>(t);
#endif
  }

  template <class V>
  static CW_INLINE V reciprocal(V x) {
    return 1 / x;
  }

  // For x < 1. Results that would be denormal are zero.
  static CW_INLINE Vec<float> exp(Vec<float> x) { return compute_exp<float, 7, 23, 127>(x); }
  static CW_INLINE Vec<double> exp(Vec<double> x) { return compute_exp<double, 12, 52, 1023>(x); }

  template <class T, class V>
  static CW_INLINE V exp_of_product(T factor, V x) {
    return exp(factor * x);
  }

 private:
  // One Newton step, which doubles the estimate's correct bits.
  template <class T>
  static CW_INLINE Vec<T> refine_rsqrt(Vec<T> t, Vec<T> estimate) {
    return estimate + (T(0.5) * estimate) * (T(1) - (t * estimate) * estimate);
  }

  template <class T>
  static CW_INLINE Vec<T> compute_exact_rsqrt(Vec<T> t) {
    Vec<T> root{};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      root[lane] = sizeof(T) == 4 ? __builtin_sqrtf(t[lane]) : __builtin_sqrt(t[lane]);
    }
    return T(1) / root;
  }

  static constexpr double get_inverse_factorial(int n) {
    return n == 0 ? 1 : get_inverse_factorial(n - 1) / n;
  }

  template <class T, int Power, int Degree>
  static CW_INLINE Vec<T> evaluate_taylor_series(Vec<T> r) {
    constexpr T coefficient = T(get_inverse_factorial(Power));
    if constexpr (Power == Degree) {
      return splat(coefficient);
    } else {
      return evaluate_taylor_series<T, Power + 1, Degree>(r) * r + coefficient;
    }
  }

  // exp(x) = 2^n exp(r), with n the integer nearest to x / ln 2.
  template <class T, int Degree, int MantissaBits, int Bias>
  static CW_INLINE Vec<T> compute_exp(Vec<T> x) {
    constexpr double ln2 = 0.6931471805599453;
    // ln 2 in two parts, the first short enough for its product with n to be exact.
    constexpr T ln2_high = T(0.693359375), ln2_low = T(-2.1219444005469057e-4);
    // Adding this rounds to an integer and leaves n + Bias in the lowest bits.
    constexpr T shifter = T(int64_t{3} << (MantissaBits - 1)) + Bias;
    x = max(x, splat(T(-Bias * ln2)));  // there the exponent field is 0, and so is the result
    const Vec<T> shifted = x * T(1 / ln2) + shifter, n = shifted - shifter;
    const Vec<T> r = (x - n * ln2_high) - n * ln2_low;
    using Unsigned = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    return evaluate_taylor_series<T, 0, Degree>(r) * Vec<T>(Unsigned(shifted) << MantissaBits);
  }
};

}  // namespace cw::cpu::CW_ISA
