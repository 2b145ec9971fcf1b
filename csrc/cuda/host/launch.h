// The CUDA backend as the binding sees it. Every CUDA error becomes a std::runtime_error, and a GPU or driver
// that the build cannot run on a std::invalid_argument. Calls leave their device current.
#pragma once

#include <cstdint>
#include <string>

#include "plan.h"

namespace cw::cuda {

// Enqueues the reduction on `stream` without waiting for it. `workspace` is plan.workspace_bytes of
// uninitialized device memory, aligned to 256 bytes.
void launch_reduction(const Plan& plan, const Buffers& buffers, void* workspace, uintptr_t stream);

// Returns the architectures that this build holds code for, such as "sm_80 sm_90 compute_90".
std::string get_architectures();

}  // namespace cw::cuda
