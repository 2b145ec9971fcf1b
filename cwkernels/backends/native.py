"""Plans for the C++ and CUDA kernels. The only importer of the extension, which sees only addresses."""

import array
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._compat import get_cuda_device, get_cuda_stream
from .._precision import concatenate_rows, get_result_dtype
from .._version import __version__
from ..formulas.radial_functions import GAUSSIAN, RadialFunction, differentiate_polynomials
from ..formulas.reduction import Reduction
from .blocked import Outputs
from .pairwise import GRAM_LIMIT

try:
    import cwkernels._C as _C
except ModuleNotFoundError as error:
    directory = Path(__file__).parents[1]
    raise ImportError(
        f"{directory} holds no compiled kernels; run `pip install .` in the checkout"
    ) from error


def _choose_instruction_set() -> int:
    name = os.environ.get("CWKERNELS_ISA") or _C.instruction_sets[0]
    if name not in _C.instruction_sets:
        raise ImportError(f"CWKERNELS_ISA is {name!r}, but this processor offers {_C.instruction_sets}")
    return _C.instruction_sets.index(name)


instruction_set = _choose_instruction_set()


def build_info() -> dict[str, Any]:
    """The version, the CPU instruction set in use and those on offer, and the CUDA code in this build."""
    return {
        "version": __version__,
        "instruction_set": _C.instruction_sets[instruction_set],
        "instruction_sets": list(_C.instruction_sets),
        "cuda": bool(_C.cuda_architectures),
        "cuda_architectures": _C.cuda_architectures.split(),
    }


def sum_squared_deviations(x: Tensor, y: Tensor) -> float | None:
    """Returns the pooled rows' sum of squared deviations from their mean, or None if it has no kernel."""
    if x.ndim != 2 or x.dtype is torch.float64 or not x.is_cpu:
        return None
    return _C.sum_squared_deviations(
        x.float().contiguous(), len(x), y.float().contiguous(), len(y), x.shape[1]
    )


def stack_coefficients(reduction: Reduction, batch_shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns the coefficients of each batch element, as a contiguous float64 tensor [..., 7]."""
    coefficients = reduction.coefficients
    if not batch_shape and device.type == "cpu":  # make_reduction has read every value
        return torch.frombuffer(array.array("d", coefficients), dtype=torch.float64)
    stacked = torch.zeros(*batch_shape, len(coefficients), dtype=torch.float64, device=device)
    for column, coefficient in zip(stacked.unbind(-1), coefficients, strict=True):
        if isinstance(coefficient, Tensor):
            column.copy_(coefficient)
        elif coefficient:
            column.fill_(coefficient)
    return stacked


class NativePlan:
    """Passes tensors to the kernels in the order of Buffers in csrc/problem.h."""

    def __init__(
        self,
        reduction: Reduction,
        shape: torch.Size,
        y_row_count: int,
        input_dtype: torch.dtype,
        device: torch.device,
        has_float64_value: bool,
    ) -> None:
        self.device, self.batch_shape, self.task = device, tuple(shape[:-2]), getattr(_C.Task, reduction.task)
        self.input_dtype, self.grad_dtype = input_dtype, get_result_dtype(input_dtype)
        self.value_dtype = torch.float64 if has_float64_value else self.grad_dtype
        # empty_like is the quickest way to allocate. Plans are cached, so they hold no GPU memory.
        self.cpu_value = torch.empty((), dtype=self.value_dtype, device="cpu").expand(self.batch_shape)
        # The launch plan and its workspace size, for each combination of gradients.
        self.cuda_plans: dict[tuple[bool, bool], tuple[_C.CudaPlan, int]] = {}
        self.is_cuda = device.type == "cuda"
        self.problem = _C.Problem(
            pairing=getattr(_C.Pairing, reduction.pairing),
            dtype=getattr(_C.Dtype, str(input_dtype).removeprefix("torch.")),
            batch_size=shape[:-2].numel(),
            x_row_count=shape[-2],
            y_row_count=y_row_count,
            dim=shape[-1],
            radial_function=reduction.function.name,
            parameters=reduction.function.parameters,
            cancellation_tolerance=reduction.function.cancellation_tolerance,
            coefficients=reduction.coefficients,
            has_float64_value=has_float64_value,
            is_nonnegative=reduction.is_nonnegative,
        )

    def _prepare_input(self, rows: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the rows as the kernels read them, and memory for their gradient."""
        rows = rows.contiguous()
        if rows.dtype is not self.input_dtype:
            rows = rows.to(self.input_dtype)
        if not needs_grad:
            return rows, None
        if self.input_dtype is self.grad_dtype:
            return rows, torch.empty_like(rows)
        return rows, torch.empty_like(rows, dtype=self.grad_dtype)

    def run(
        self, reduction: Reduction, x: Tensor, y: Tensor | None, needs_grad_x: bool, needs_grad_y: bool
    ) -> Outputs:
        x, grad_x = self._prepare_input(x, needs_grad_x)
        y, grad_y = (None, None) if y is None else self._prepare_input(y, needs_grad_y)
        if self.is_cuda:
            value = torch.empty(self.batch_shape, dtype=self.value_dtype, device=self.device)
        else:
            value = torch.empty_like(self.cpu_value)
        buffers: tuple[Tensor | None, ...] = x, y, value, grad_x, grad_y
        if reduction.is_dynamic:
            coefficients = stack_coefficients(reduction, self.batch_shape, self.device)
            weights = [w if w is None else w.contiguous() for w in (reduction.x_weights, reduction.y_weights)]
            buffers += (*weights, coefficients)
        if self.is_cuda:
            self._launch_cuda(buffers, (grad_x is not None, grad_y is not None))
        else:
            _C.run_cpu(self.task, self.problem, buffers, instruction_set)
        return value, grad_x, grad_y

    def _launch_cuda(self, buffers: tuple[Tensor | None, ...], output_mask: tuple[bool, bool]) -> None:
        index = self.device.index
        if get_cuda_device() != index:
            # The kernels leave their device current, and torch restores it without initializing another GPU.
            with torch.cuda.device(index):
                return self._launch_cuda(buffers, output_mask)
        if output_mask not in self.cuda_plans:
            plan = _C.CudaPlan(self.problem, *output_mask, index)
            self.cuda_plans[output_mask] = plan, plan.workspace_bytes
        plan, workspace_bytes = self.cuda_plans[output_mask]
        # torch's allocator keeps this for the current stream, so it may be freed while the kernels run.
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=self.device)
        _C.run_cuda(plan, buffers, workspace, get_cuda_stream(index))

    def multiply_hessian(self, reduction: Reduction, z: Tensor, tangent: Tensor, x_row_count: int) -> Tensor:
        rows, tangents = (
            [self._prepare_input(part, False)[0] for part in whole.tensor_split([x_row_count], -2)]
            for whole in (z, tangent)
        )
        x_product, y_product = (torch.empty_like(part) for part in rows)
        buffers = *rows, torch.empty_like(self.cpu_value), x_product, y_product, None, None, None, *tangents
        _C.run_cpu(self.task, self.problem, buffers, instruction_set)
        return concatenate_rows(x_product, y_product if y_product.numel() else None).to(tangent.dtype)


def _make_hessian_reduction(reduction: Reduction, dtype: torch.dtype) -> Reduction | None:
    """Returns the reduction for the CPU's Hessian kernel, or None if that kernel cannot compute it."""
    function = reduction.function
    if reduction.is_dynamic or reduction.task == "skewness" or not (function.offset or function == GAUSSIAN):
        return None
    if function.name == "polynomial":
        function = function._replace(parameters=differentiate_polynomials(function.parameters))
    if dtype is not torch.float64:
        # The arithmetic has more digits than the data, so the cancellation check can allow larger norms.
        function = function._replace(cancellation_tolerance=GRAM_LIMIT / 16)
    return reduction._replace(function=function, task="hessian_product")


def make_plan(
    reduction: Reduction,
    shape: torch.Size,
    y_row_count: int,
    dtype: torch.dtype,
    device: torch.device,
    has_float64_value: bool,
    is_hessian: bool,
) -> NativePlan | None:
    """Returns a plan, or None if no kernel serves this reduction on this device."""
    if shape[:-2].numel() == 0:
        return None
    if device.type == "cpu":
        if is_hessian:
            # Always float64: near a normal sample, the Hessian's terms cancel more than the gradient's.
            hessian = _make_hessian_reduction(reduction, dtype)
            return hessian and NativePlan(hessian, shape, y_row_count, torch.float64, device, False)
        # The skewness kernel costs N² D, and third moments in torch N D³.
        if reduction.task == "skewness" and shape[-2] >= 650 + 9 * shape[-1] ** 2:
            return None
        return NativePlan(reduction, shape, y_row_count, get_result_dtype(dtype), device, has_float64_value)
    # ROCm builds of torch call their devices cuda too.
    if device.type != "cuda" or torch.version.hip or is_hessian or reduction.task == "skewness":
        return None
    if not _C.cuda_architectures:
        raise ValueError(
            f"got a tensor on {device}, but cwkernels was built without CUDA, because "
            f"{_C.cuda_unavailable_reason}. Install again with `CMAKE_ARGS=-DCW_CUDA=ON pip install "
            "--no-cache-dir --force-reinstall --no-deps <source>`"
        )
    return NativePlan(reduction, shape, y_row_count, dtype, device, has_float64_value)


def sum_quadratic_forms(
    function: RadialFunction,
    blocks: Tensor,
    words: Tensor,
    row_count: int,
    mean_bit: float,
    first_block: int,
    sums: Tensor,
) -> None:
    """Fills `sums`. The tensors are laid out as in QuadraticFormParams of csrc/cpu/inference_interface.h."""
    sizes = row_count, blocks.shape[1], words.shape[1], first_block, len(sums)
    _C.sum_quadratic_forms(
        function.name, function.parameters, sizes, mean_bit, blocks, words, sums, instruction_set
    )


def run_whitening(
    rows: Tensor,
    whitened: Tensor,
    inverse_factor: Tensor,
    grad_x: Tensor | None,
    tolerances: tuple[float, float] = (0, 0),
) -> bool:
    """Takes contiguous CPU tensors of one dtype, as in WhiteningParams. Returns False for singular rows."""
    run = _C.run_whitening64 if rows.dtype is torch.float64 else _C.run_whitening32
    row_count, dim = rows.shape[-2:]
    batch_size = rows.numel() // (row_count * dim)
    return run(
        batch_size, row_count, dim, *tolerances, rows, whitened, inverse_factor, grad_x, instruction_set
    )
