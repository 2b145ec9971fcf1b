// A kernel whose attributes describe the code that the driver has loaded. The compute capability does not: a
// Hopper GPU may be running sm_90a code, or PTX that has no wgmma.
#include "../common/block.cuh"

namespace cw::cuda {
namespace {

__global__ void __launch_bounds__(ptx::kHasWarpgroupMma ? kWarpgroupThreads : kWarpSize) probe(KernelParams) {
}

}  // namespace

Kernel get_probe_kernel() { return {probe, kWarpSize, 0}; }

}  // namespace cw::cuda
