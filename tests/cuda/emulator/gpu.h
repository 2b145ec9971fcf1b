// The configuration and launch log of the emulated GPU.
#pragma once

#include <cstdint>
#include <vector>

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorInsufficientDriver,
  cudaErrorInvalidDevice,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDeviceFunction,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorSymbolNotFound,
  cudaErrorInvalidKernelImage,
  cudaErrorJitCompilationDisabled,
  cudaErrorJitCompilerNotFound,
  cudaErrorLaunchOutOfResources,
};

namespace cw::cuda {
struct KernelParams;
}

namespace simt {

using Function = void (*)(cw::cuda::KernelParams);

// The only device and stream that calls may use. Neither is the default.
constexpr int kDevice = 1;
constexpr uintptr_t kStream = 0x5eed;

struct LaunchRecord {
  Function function;
  unsigned block_count;
};

struct Gpu {
  int architecture;        // such as 90
  int code_architecture;   // of the code that is loaded on it
  bool has_warpgroup_mma;  // whether that code is sm_90a
  int sm_count, blocks_per_sm;
  int shared_bytes;        // the limit per block
  cudaError_t load_error;  // the result of loading any kernel
  bool has_old_driver;
  bool runs_kernels;  // if false, launches are only validated and recorded
  unsigned seed;
  std::vector<LaunchRecord> launches;
  int query_count;  // of the device's and kernels' attributes
};

extern Gpu gpu;

}  // namespace simt
