// The table of InferenceKernels. Compiled once for each instruction set, with CW_ISA naming it.
#include "quadratic_forms.h"
#include "whitening.h"

namespace cw::cpu::CW_ISA {

extern const InferenceKernels inference_kernels{sum_quadratic_forms, run_whitening<float>,
                                                run_whitening<double>};

}  // namespace cw::cpu::CW_ISA
