from collections.abc import Sequence

from torch import Tensor

class Dtype: ...
class Pairing: ...
class Task: ...

class Problem:
    def __init__(
        self,
        *,
        pairing: Pairing,
        dtype: Dtype,
        batch_size: int,
        x_row_count: int,
        y_row_count: int,
        dim: int,
        radial_function: str,
        parameters: Sequence[tuple[float, float]],
        cancellation_tolerance: float,
        coefficients: Sequence[float],
        has_float64_value: bool,
        is_nonnegative: bool,
    ) -> None: ...

class CudaPlan:
    workspace_bytes: int
    def __init__(
        self, problem: Problem, needs_grad_x: bool, needs_grad_y: bool, device: int, /, **options: int
    ) -> None: ...

radial_functions: list[str]
instruction_sets: list[str]
cuda_architectures: str
cuda_unavailable_reason: str  # only in a build without CUDA

# The first members of Buffers in csrc/problem.h.
Buffers = tuple[Tensor | None, ...]

def run_cpu(task: Task, problem: Problem, buffers: Buffers, instruction_set: int, /) -> None: ...
def sum_squared_deviations(
    x: Tensor, x_row_count: int, y: Tensor, y_row_count: int, dim: int, /
) -> float: ...
def run_cuda(plan: CudaPlan, buffers: Buffers, workspace: Tensor, stream: int, /) -> None: ...
def sum_quadratic_forms(
    radial_function: str,
    parameters: Sequence[tuple[float, float]],
    sizes: Sequence[int],
    mean_bit: float,
    rows: Tensor,
    assignments: Tensor,
    sums: Tensor,
    instruction_set: int,
    /,
) -> None: ...
def run_whitening32(
    batch_size: int,
    row_count: int,
    dim: int,
    variance_tolerance: float,
    mean_tolerance: float,
    input: Tensor,
    whitened: Tensor,
    inverse_factor: Tensor,
    grad_x: Tensor | None,
    instruction_set: int,
    /,
) -> bool: ...

run_whitening64 = run_whitening32
