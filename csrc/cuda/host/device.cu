#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "device.h"
#include "launch.h"

namespace cw::cuda {
namespace {

void check_status(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("cwkernels could not ") + action + ": " + cudaGetErrorString(error));
}

int get_attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check_status(cudaDeviceGetAttribute(&value, name, device), "query the GPU");
  return value;
}

[[noreturn]] void throw_missing_code(int device, cudaError_t error) {
  const std::string architecture =
      std::to_string(10 * get_attribute(cudaDevAttrComputeCapabilityMajor, device) +
                     get_attribute(cudaDevAttrComputeCapabilityMinor, device));
  throw std::invalid_argument("cuda:" + std::to_string(device) + " is sm_" + architecture +
                              ", but cwkernels was built for " + get_architectures() + " (" +
                              cudaGetErrorString(error) +
                              "). Install it again with `CUDAARCHS=" + architecture +
                              " pip install --no-cache-dir --force-reinstall --no-deps <source>`");
}

// torch brings its own runtime, so it may work with a driver that is too old for this one.
[[noreturn]] void throw_old_driver() {
  throw std::invalid_argument("cwkernels was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
                              ", which is too new for the NVIDIA driver. Update the driver, or set CUDA_HOME "
                              "to a toolkit of version torch.version.cuda and install again with "
                              "`pip install --no-cache-dir --force-reinstall --no-deps <source>`");
}

// In CUDA 12.0 to 12.4, cudaLaunchKernel does not accept a typed function pointer.
const void* get_address(const Kernel& kernel) { return reinterpret_cast<const void*>(kernel.function); }

// The errors by which runtimes and drivers report that the build has no code for a GPU.
bool is_missing_code(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
         error == cudaErrorSymbolNotFound || error == cudaErrorInvalidKernelImage ||
         error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilationDisabled ||
         error == cudaErrorJitCompilerNotFound;
}

}  // namespace

std::string get_architectures() { return CW_CUDA_ARCHITECTURES; }

void select_device(int index) {
  // This copy of the runtime is linked statically, and works in the context that torch's copy made current.
  // cudaSetDevice would replace any other context, such as a green context, with the primary one.
  int current = 0;
  const cudaError_t error = cudaGetDevice(&current);
  if (error == cudaErrorInsufficientDriver) throw_old_driver();
  check_status(error, "find the GPU");
  if (current != index) check_status(cudaSetDevice(index), "select the GPU");
}

Device& Device::activate(int index) {
  select_device(index);
  static std::mutex mutex;
  static std::map<int, Device> devices;
  const std::lock_guard<std::mutex> lock(mutex);
  return devices.try_emplace(index, index).first->second;
}

Device::Device(int index) : index_(index), sm_count_(get_attribute(cudaDevAttrMultiProcessorCount, index)) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, get_address(get_probe_kernel()));
  if (is_missing_code(error)) throw_missing_code(index, error);
  check_status(error, "load its kernels");
  mma_kind_ = attributes.maxThreadsPerBlock == kWarpgroupThreads ? MmaKind::warpgroup
              : attributes.ptxVersion >= 80                      ? MmaKind::warp
                                                                 : MmaKind::none;
}

int Device::load_kernel(const Kernel& kernel) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (const auto cached = blocks_per_sm_.find(kernel.function); cached != blocks_per_sm_.end())
    return cached->second;
  check_status(cudaFuncSetAttribute(get_address(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    kernel.shared_bytes),
               "reserve shared memory");
  int block_count = 0;
  check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&block_count, get_address(kernel),
                                                             kernel.thread_count, kernel.shared_bytes),
               "query a kernel's occupancy");
  check_status(block_count > 0 ? cudaSuccess : cudaErrorLaunchOutOfResources, "fit a kernel on the GPU");
  return blocks_per_sm_[kernel.function] = block_count;
}

void launch_kernel(const Kernel& kernel, int64_t block_count, const KernelParams& params, uintptr_t stream) {
  void* arguments[] = {const_cast<KernelParams*>(&params)};
  check_status(block_count <= INT32_MAX
                   ? cudaLaunchKernel(get_address(kernel), unsigned(block_count), kernel.thread_count,
                                      arguments, kernel.shared_bytes, reinterpret_cast<cudaStream_t>(stream))
                   : cudaErrorInvalidConfiguration,
               "launch a kernel");
}

}  // namespace cw::cuda
