// The expected results, from plain loops in double precision.
#pragma once

#include <vector>

#include "../../csrc/cpu/run.h"

namespace cw {

// One batch element. The rows of x precede those of y.
struct ReferenceInput {
  std::vector<double> rows, tangent, weights;
  Coefficients coefficients;
};

struct ReferenceResult {
  double value;
  double value_magnitude;  // the sum of the terms' absolute values
  std::vector<double> gradient;
};

ReferenceResult compute_reference(cpu::Task task, const Problem& problem, const ReferenceInput& input);

}  // namespace cw
