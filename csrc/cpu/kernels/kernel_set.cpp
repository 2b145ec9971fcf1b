// The kernel tables of one instruction set. Compiled once for each, with CW_ISA naming it.
#include "../kernel_interface.h"

#include "hessian.h"
#include "packing.h"
#include "pair_gradients.h"
#include "pair_sums.h"
#include "quantized_tiles.h"
#include "skewness.h"
#include "split_k.h"

namespace cw::cpu::CW_ISA {

template <class T>
constexpr const QuantizedKernels<T>* kQuantized = nullptr;

#if defined(__AVX2__) || defined(CW_GENERIC_64_BYTE_VECTORS)
constexpr QuantizedKernels<float> kQuantized32{evaluate_samples, quantize_panel, sum_quantized_pairs,
                                               add_quantized_gradients, add_deferred_gradient};
template <>
constexpr const QuantizedKernels<float>* kQuantized<float> = &kQuantized32;
#endif

template <class T>
constexpr PanelKernels<T> kPairSum{kLanes<T>,        compute_center<T>,  should_skip_gram<T>,
                                   pack_panel<T>,    pack_uncentered<T>, sum_pairs<T>,
                                   add_gradients<T>, flush_gradient<T>,  kQuantized<T>};

template <class T>
constexpr PanelKernels<T> kHessianProduct{kLanes<T>,
                                          compute_center<T>,
                                          should_skip_gram<T>,
                                          pack_with_tangent<T>,
                                          [](const KernelParams<T>&, const PackedPanel<T>&) {},
                                          compute_derivative_tangents<T>,
                                          add_gradient_tangents<T>,
                                          flush_with_tangent<T>};

template <class T>
constexpr PanelKernels<T> kSkewness{kLanes<T>,
                                    nullptr,
                                    nullptr,
                                    pack_panel<T>,
                                    nullptr,
                                    sum_cubed_products<T>,
                                    add_skewness_gradients<T>,
                                    flush_gradient<T>};

template <class T>
constexpr SplitKKernels<T> kSplitK{accumulate_split_k_distances<T>, evaluate_split_k_pairs<T>,
                                   write_split_k_gradients<T>};

extern const InferenceKernels inference_kernels;

extern const KernelSet kernel_set{kPairSum<float>,   kSkewness<float>,        kPairSum<double>,
                                  kSkewness<double>, kHessianProduct<double>, kSplitK<float>,
                                  kSplitK<double>,   &inference_kernels};

}  // namespace cw::cpu::CW_ISA
