// The kernel variants that this processor can run.
#pragma once

#include <string>
#include <vector>

#include "kernel_interface.h"

namespace cw::cpu {

struct InstructionSet {
  std::string name;
  KernelSet kernels;
};

// Returns the supported instruction sets, fastest first.
const std::vector<InstructionSet>& get_instruction_sets();

}  // namespace cw::cpu
