// The runtime's calls, with the limits that the real one enforces.
#include <algorithm>
#include <map>

#include "cuda/params.h"
#include "cuda_runtime.h"

using simt::Function;
using simt::gpu;

simt::Gpu simt::gpu;

namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
static_assert(sizeof(cw::cuda::KernelParams) <= 4096, "the limit on a kernel's arguments");

int current_device = 0;
std::map<const void*, size_t> raised_shared_bytes;

size_t get_shared_limit(const void* function) {
  const auto raised = raised_shared_bytes.find(function);
  return raised == raised_shared_bytes.end() ? kDefaultSharedBytes : raised->second;
}

int count_resident_blocks(const void* function, size_t shared_bytes) {
  if (shared_bytes > get_shared_limit(function)) return 0;
  return std::min<int>(gpu.blocks_per_sm, gpu.shared_bytes / shared_bytes);
}

}  // namespace

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice ? "no kernel image" : "emulated error";
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return gpu.has_old_driver ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  simt::require(device != current_device, "setting the current device again replaces the caller's context");
  current_device = device;
  return device == simt::kDevice ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int device) {
  ++gpu.query_count;
  const int values[] = {gpu.architecture / 10, gpu.architecture % 10, gpu.sm_count};
  *value = values[name];
  return device == simt::kDevice ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  ++gpu.query_count;
  *attributes = {gpu.has_warpgroup_mma ? 128 : 32, gpu.code_architecture};  // as probe.cu declares them
  return gpu.load_error;
}

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute, int value) {
  ++gpu.query_count;
  if (value > gpu.shared_bytes) return cudaErrorInvalidValue;
  raised_shared_bytes[function] = value;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* block_count, const void* function, int,
                                                          size_t shared_bytes) {
  ++gpu.query_count;
  *block_count = count_resident_blocks(function, shared_bytes);
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* function, unsigned block_count, unsigned thread_count,
                             void** arguments, size_t shared_bytes, cudaStream_t stream) {
  simt::require(current_device == simt::kDevice && uintptr_t(stream) == simt::kStream,
                "wrong device or stream");
  if (block_count == 0 || block_count > INT32_MAX || thread_count % 32 != 0 || thread_count > 1024)
    return cudaErrorInvalidConfiguration;
  if (shared_bytes > get_shared_limit(function)) return cudaErrorInvalidValue;
  struct Call {
    Function function;
    const cw::cuda::KernelParams* params;
  } call{reinterpret_cast<Function>(function), static_cast<const cw::cuda::KernelParams*>(arguments[0])};
  gpu.launches.push_back({call.function, block_count});
  const auto kernel = [](const void* argument) {
    const Call& call = *static_cast<const Call*>(argument);
    call.function(*call.params);
  };
  if (gpu.runs_kernels) simt::run_grid({kernel, &call, block_count, thread_count, shared_bytes}, gpu.seed++);
  return cudaSuccess;
}
