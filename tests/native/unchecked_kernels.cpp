// Defines the symbol of an instruction set whose kernels this build leaves out. See CMakeLists.txt.
#include "../../csrc/cpu/kernel_interface.h"

namespace cw::cpu::CW_ISA {
extern const KernelSet kernel_set{};
}
