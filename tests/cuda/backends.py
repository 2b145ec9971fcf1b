"""One interface to run a reduction on a given CUDA path, on the emulator or on a device."""

import torch

from cwkernels import _C
from cwkernels.backends import native
from cwkernels.formulas.reduction import Coefficients

from .emulation import AMPERE

# The paths, each named like its main kernel, and a dimension that selects it.
DIMS = {"simt_small_dim": 7, "simt_tiled": 70, "fused": 40, "unfused": 136}
DIRECT_PATHS, TENSOR_CORE_PATHS = ["simt_small_dim", "simt_tiled"], ["fused", "unfused"]


def get_plan_options(path):
    """Returns the PlanOptions under which a problem of any size takes `path`, if its dimension allows."""
    return {"max_simt_work": 2**50, "max_simt_dim": 2**50} if path == "simt_tiled" else {"max_simt_work": 0}


class EmulatedBackend:
    def __init__(self, emulator, gpu=AMPERE, **options):
        self.emulator, self.gpu, self.options = emulator, gpu, options

    def select_cases(self, cases, *indices):
        """Returns one of `cases`, rotating with `indices` and the MMA instruction, as emulation is slow."""
        return [cases[(sum(indices) + 2 * self.gpu.has_warpgroup_mma) % len(cases)]]

    def run_reduction(self, path, reduction, x, y=None, needs_grad=(True, True), has_float64_value=False):
        """Returns the emulation.Result, which starts with the value and the two gradients."""
        options = get_plan_options(path) | self.options
        result = self.emulator.run_reduction(
            reduction, x, y, needs_grad, has_float64_value=has_float64_value, gpu=self.gpu, **options
        )
        assert any(name.startswith(path) for name in result.launch_counts), result.launch_counts
        assert result.bank_conflict_count == 0
        return result


class DeviceBackend:
    def __init__(self, device):
        self.device = torch.empty(0, device=device).device

    def select_cases(self, cases, *indices):
        return cases

    def run_reduction(self, path, reduction, x, y=None, needs_grad=(True, True), has_float64_value=False):
        """Returns the value and the two gradients, on the CPU."""
        x, y, x_weights, y_weights = (
            None if tensor is None else tensor.to(self.device)
            for tensor in (x, y, reduction.x_weights, reduction.y_weights)
        )
        reduction = reduction._replace(x_weights=x_weights, y_weights=y_weights)
        planned = reduction._replace(coefficients=Coefficients()) if reduction.is_dynamic else reduction
        y_row_count, output_mask = (
            0 if y is None else y.shape[1],
            (needs_grad[0], needs_grad[1] and y is not None),
        )
        plan = native.make_plan(planned, x.shape, y_row_count, x.dtype, self.device, has_float64_value, False)
        if self.device.type == "cuda":
            cuda_plan = _C.CudaPlan(plan.problem, *output_mask, self.device.index, **get_plan_options(path))
            plan.cuda_plans[output_mask] = cuda_plan, cuda_plan.workspace_bytes
        outputs = plan.run(reduction, x, y, *output_mask)
        return tuple(None if output is None else output.cpu() for output in outputs)
