// The functions of a pair's squared distance, for CPU vectors and CUDA scalars alike.
//
// A radial function maps t = kOffset + scale * distance^2 to its value phi(t) and to -2 phi'(t), which all
// kernels call the derivative. The gradient of phi with respect to the first row of a pair is then
// -scale * derivative * (first - second). Derivatives are never negative. The kernels pass t >=
// kMaskedArgument for pairs that do not count, such as padding and the diagonal, and expect both results to
// vanish there.
//
// cwkernels/formulas/radial_functions.py makes the parameters, and has the same functions in torch.
#pragma once

#include <type_traits>

#include "portability.h"

namespace cw {

#define CW_FOR_EACH_RADIAL_FUNCTION(X) \
  X(inverse_sqrt) X(polynomial) X(gaussian) X(laplacian) X(inverse_quadratic) X(negative_distance)

enum class RadialFunctionKind {
#define CW_ENUMERATOR(name) name,
  CW_FOR_EACH_RADIAL_FUNCTION(CW_ENUMERATOR)
#undef CW_ENUMERATOR
};

// Calls body(kind) with the kind as a compile-time constant.
template <class Body>
CW_DEVICE auto dispatch_radial_function(RadialFunctionKind kind, Body body) {
#define CW_CASE(name)                   \
  if (kind == RadialFunctionKind::name) \
    return body(std::integral_constant<RadialFunctionKind, RadialFunctionKind::name>{});
  CW_FOR_EACH_RADIAL_FUNCTION(CW_CASE)
#undef CW_CASE
  __builtin_unreachable();  // the binding rejects other values
}

constexpr int kMaxParameterCount = 48;

// Two arrays of `count` numbers, whose meaning each function defines.
template <class T>
struct RadialParameters {
  int count;
  T first[kMaxParameterCount];
  T second[kMaxParameterCount];

  template <class U>
  CW_INLINE RadialParameters<U> cast() const {
    RadialParameters<U> result{count, {}, {}};
    for (int index = 0; index < count; ++index) {
      result.first[index] = U(first[index]);
      result.second[index] = U(second[index]);
    }
    return result;
  }
};

template <class T>
constexpr T kMaskedArgument = T(sizeof(T) == 4 ? 1e37 : 1e300);

// Each specialization has kOffset and evaluate(), which takes K arguments so that their dependency chains
// overlap. V is T or a vector of T, and Math supplies rsqrt, reciprocal and exp_of_product for it.
template <RadialFunctionKind Kind>
struct RadialFunction;

// phi = t^(-1/2).
template <>
struct RadialFunction<RadialFunctionKind::inverse_sqrt> {
  static constexpr int kOffset = 1;

  template <class Math, int K, class V, class T>
  static CW_INLINE void evaluate(const RadialParameters<T>&, const V (&t)[K], V (&value)[K],
                                 V (&derivative)[K]) {
    CW_UNROLL
    for (int k = 0; k < K; ++k) {
      value[k] = Math::rsqrt(t[k]);
      derivative[k] = value[k] * value[k] * value[k];
    }
  }
};

// phi = u P(z) with the derivative u^3 Q(z), for u = t^(-1/2) and z = 2 u^2 - 1. The parameters are the
// coefficients of P and Q, highest power first.
template <>
struct RadialFunction<RadialFunctionKind::polynomial> {
  static constexpr int kOffset = 1;

  template <class Math, int K, class V, class T>
  static CW_INLINE void evaluate(const RadialParameters<T>& parameters, const V (&t)[K], V (&value)[K],
                                 V (&derivative)[K]) {
    RadialFunction<RadialFunctionKind::inverse_sqrt>::evaluate<Math>(parameters, t, value, derivative);
    V z[K], p[K], q[K];
    CW_UNROLL
    for (int k = 0; k < K; ++k) {
      z[k] = T(2) * (value[k] * value[k]) - T(1);
      p[k] = parameters.first[0] * z[k] + parameters.first[1];
      q[k] = parameters.second[0] * z[k] + parameters.second[1];
    }
    for (int power = 2; power < parameters.count; ++power) {
      CW_UNROLL
      for (int k = 0; k < K; ++k) {
        p[k] = p[k] * z[k] + parameters.first[power];
        q[k] = q[k] * z[k] + parameters.second[power];
      }
    }
    CW_UNROLL
    for (int k = 0; k < K; ++k) {
      value[k] *= p[k];
      derivative[k] *= q[k];
    }
  }
};

// Sets `sum` to the sum of exp(-rate * s) over the rates in parameters.first, and `weighted_sum` to that of
// kFactor * rate * exp(-rate * s). A nonzero parameters.second marks a rate that is twice the one before, so
// that its term is a square and needs no exponential.
template <class Math, int kFactor, int K, class V, class T>
CW_INLINE void sum_exponentials(const RadialParameters<T>& parameters, const V (&s)[K], V (&sum)[K],
                                V (&weighted_sum)[K]) {
  V term[K];
  CW_UNROLL
  for (int k = 0; k < K; ++k) {
    sum[k] = term[k] = Math::exp_of_product(-parameters.first[0], s[k]);
    weighted_sum[k] = kFactor * parameters.first[0] * term[k];
  }
  CW_NO_UNROLL
  for (int index = 1; index < parameters.count; ++index) {
    const T rate = parameters.first[index];
    if (parameters.second[index] != 0) {
      CW_UNROLL
      for (int k = 0; k < K; ++k) term[k] *= term[k];
    } else {
      CW_UNROLL
      for (int k = 0; k < K; ++k) term[k] = Math::exp_of_product(-rate, s[k]);
    }
    CW_UNROLL
    for (int k = 0; k < K; ++k) {
      sum[k] += term[k];
      weighted_sum[k] += kFactor * rate * term[k];
    }
  }
}

// phi = sum of exp(-rate * t), with the parameters of sum_exponentials.
template <>
struct RadialFunction<RadialFunctionKind::gaussian> {
  static constexpr int kOffset = 0;

  template <class Math, int K, class V, class T>
  static CW_INLINE void evaluate(const RadialParameters<T>& parameters, const V (&t)[K], V (&value)[K],
                                 V (&derivative)[K]) {
    sum_exponentials<Math, 2>(parameters, t, value, derivative);
  }
};

// Returns t^(-1/2), or 0 where two rows coincide: the gradient of a distance is taken as 0 there.
template <class Math, class T, class V>
CW_INLINE V invert_distance(V t) {
  constexpr T kMinArgument = T(sizeof(T) == 4 ? 1e-37 : 1e-300);
  return t > kMinArgument ? Math::rsqrt(t) : V{};
}

// phi = sum of exp(-rate * sqrt(t)), with the parameters of sum_exponentials.
template <>
struct RadialFunction<RadialFunctionKind::laplacian> {
  static constexpr int kOffset = 0;

  template <class Math, int K, class V, class T>
  static CW_INLINE void evaluate(const RadialParameters<T>& parameters, const V (&t)[K], V (&value)[K],
                                 V (&derivative)[K]) {
    V inverse[K], distance[K];
    CW_UNROLL
    for (int k = 0; k < K; ++k) {
      const V finite_t = t[k] < kMaskedArgument<T> ? t[k] : V{} + kMaskedArgument<T>;
      inverse[k] = invert_distance<Math, T>(finite_t);
      distance[k] = finite_t * inverse[k];
    }
    sum_exponentials<Math, 1>(parameters, distance, value, derivative);
    CW_UNROLL
    for (int k = 0; k < K; ++k) derivative[k] *= inverse[k];
  }
};

// phi = sum of 1 / (1 + rate * t) over the rates in parameters.first.
template <>
struct RadialFunction<RadialFunctionKind::inverse_quadratic> {
  static constexpr int kOffset = 0;

  template <class Math, int K, class V, class T>
  static CW_INLINE void evaluate(const RadialParameters<T>& parameters, const V (&t)[K], V (&value)[K],
                                 V (&derivative)[K]) {
    CW_UNROLL
    for (int k = 0; k < K; ++k) value[k] = derivative[k] = V{};
    CW_NO_UNROLL
    for (int index = 0; index < parameters.count; ++index) {
      const T rate = parameters.first[index];
      CW_UNROLL
      for (int k = 0; k < K; ++k) {
        const V term = Math::reciprocal(rate * t[k] + T(1));
        value[k] += term;
        derivative[k] += (2 * rate) * (term * term);
      }
    }
  }
};

// phi = -sqrt(t), the kernel of the energy distance.
template <>
struct RadialFunction<RadialFunctionKind::negative_distance> {
  static constexpr int kOffset = 0;

  template <class Math, int K, class V, class T>
  static CW_INLINE void evaluate(const RadialParameters<T>&, const V (&t)[K], V (&value)[K],
                                 V (&derivative)[K]) {
    CW_UNROLL
    for (int k = 0; k < K; ++k) {
      const V counted_t = t[k] < kMaskedArgument<T> ? t[k] : V{};
      derivative[k] = invert_distance<Math, T>(counted_t);
      value[k] = -counted_t * derivative[k];
    }
  }
};

template <RadialFunctionKind Kind, class Math, int K, class V, class T>
CW_INLINE void evaluate_radial_function(const RadialParameters<T>& parameters, const V (&t)[K], V (&value)[K],
                                        V (&derivative)[K]) {
  RadialFunction<Kind>::template evaluate<Math>(parameters, t, value, derivative);
}

CW_INLINE int get_offset(RadialFunctionKind kind) {
#define CW_OFFSET(name) RadialFunction<RadialFunctionKind::name>::kOffset,
  constexpr int kOffsets[] = {CW_FOR_EACH_RADIAL_FUNCTION(CW_OFFSET)};
#undef CW_OFFSET
  return kOffsets[int(kind)];
}

}  // namespace cw
