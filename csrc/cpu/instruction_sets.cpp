#include "instruction_sets.h"

namespace cw::cpu {

namespace baseline {
extern const KernelSet kernel_set;
}
namespace avx2 {
extern const KernelSet kernel_set;
}
namespace avx512 {
extern const KernelSet kernel_set;
}
namespace neon {
extern const KernelSet kernel_set;
}

#if defined(__x86_64__)
// Returns a copy of the kernels that uses int16 products only if has_fast_int16.
static KernelSet select_kernels(KernelSet kernels, bool has_fast_int16) {
  if (!has_fast_int16) kernels.pair_sum32.quantized = nullptr;
  return kernels;
}
#endif

const std::vector<InstructionSet>& get_instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) {
      found.push_back({"avx512", select_kernels(avx512::kernel_set, __builtin_cpu_supports("avx512vnni"))});
    }
    // These processors issue vpmaddwd at half the rate of a float32 multiply-add, which cancels its
    // advantage.
    const bool has_slow_int16 = __builtin_cpu_is("haswell") || __builtin_cpu_is("broadwell") ||
                                __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
    if (avx2) found.push_back({"avx2", select_kernels(avx2::kernel_set, !has_slow_int16)});
#endif
#if defined(__aarch64__)
    found.push_back({"neon", neon::kernel_set});
#else
    found.push_back({"baseline", baseline::kernel_set});
#endif
    return found;
  }();
  return sets;
}

}  // namespace cw::cpu
