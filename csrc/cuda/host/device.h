// A GPU, and all calls to the CUDA runtime. None synchronizes with the device, except to load a kernel.
#pragma once

#include <map>
#include <mutex>

#include "../kernels.h"

namespace cw::cuda {

class Device {
 public:
  // Makes the device current. Throws std::invalid_argument if this build cannot run on it.
  static Device& activate(int index);

  explicit Device(int index);

  int get_index() const { return index_; }
  int get_sm_count() const { return sm_count_; }

  // Describes the loaded code, not the hardware: a GPU may be running the PTX of an older architecture.
  MmaKind get_mma_kind() const { return mma_kind_; }

  // Loads the kernel, raises its shared-memory limit, and returns how many of its blocks an SM holds at once.
  int load_kernel(const Kernel& kernel);

 private:
  int index_, sm_count_;
  MmaKind mma_kind_;
  std::mutex mutex_;
  std::map<void (*)(KernelParams), int> blocks_per_sm_;
};

void select_device(int index);

// A kernel with more than 48 KB of shared memory must have been loaded on the current device.
void launch_kernel(const Kernel& kernel, int64_t block_count, const KernelParams& params, uintptr_t stream);

}  // namespace cw::cuda
