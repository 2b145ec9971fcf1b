// Passes a lambda to ParallelFor.
#pragma once

#include "../inference_interface.h"

namespace cw::cpu::CW_ISA {

template <class Body>
void run_in_parallel(const ParallelFor& parallel_for, int64_t count, const Body& body) {
  const auto call = [](const void* context, int64_t index) { (*static_cast<const Body*>(context))(index); };
  parallel_for.run(parallel_for, count, call, &body);
}

}  // namespace cw::cpu::CW_ISA
