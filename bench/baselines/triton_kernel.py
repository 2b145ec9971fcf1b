"""The asymptotic NI_CW as a simple flash-style Triton kernel. x is [N, D].

Its products are 3xTF32, which matches float32 on ordinary data. It has no cancellation check.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..timing import Loss
from .dense import wrap_in_autograd
from .formulas import compute_default_gamma

# Past this, a tile's gradient no longer fits in registers.
MAX_DIM = 256

_CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps, num_stages=stages)
    for rows, columns, warps, stages in [
        *((32, 32, 4, 1), (64, 32, 4, 2), (64, 64, 4, 2), (128, 64, 8, 2)),
        *((32, 32, 8, 1), (16, 32, 4, 1)),  # These spill the fewest registers at D = 128 and 256.
    ]
]


def _patch_interpreter_loop_bounds() -> None:
    """Makes the interpreter of Triton 3.6 accept a run-time loop bound.

    It calls int() on an array of shape [1], which recent NumPy rejects. A `while` loop would avoid the call,
    but Triton does not pipeline one, so the compiled kernel would be slower.
    """
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_index


if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."):
    _patch_interpreter_loop_bounds()


# The interpreter cannot time configurations against each other. The autotuner skips any configuration that
# exceeds the GPU's shared memory.
@triton.autotune(_CONFIGS[:1] if triton.knobs.runtime.interpret else _CONFIGS, key=["n", "dim"])
@triton.jit
def _reduce_pairs(
    x: tl.tensor,
    values: tl.tensor,
    gradients: tl.tensor,
    n: tl.tensor,
    dim: tl.tensor,
    gamma: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program reduces ROWS rows over one split of the columns. Split 0 adds the other terms."""
    split_index, split_count = tl.program_id(1), tl.num_programs(1)
    rows, k = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    row_mask = (rows[:, None] < n) & (k[None, :] < dim)
    a = tl.load(x + rows[:, None] * dim + k[None, :], row_mask, 0.0)
    scale = 1.0 / dim
    scaled_squared_norms = tl.sum(a * a, 1) * scale
    value, derivative_sum = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    unscaled_grad = tl.zeros([ROWS, WIDTH], tl.float32)
    for column_offset in range(split_index * COLUMNS, n, split_count * COLUMNS):
        columns = column_offset + tl.arange(0, COLUMNS)
        b = tl.load(x + columns[:, None] * dim + k[None, :], (columns[:, None] < n) & (k[None, :] < dim), 0.0)
        products = tl.dot(a, tl.trans(b), input_precision="tf32x3")
        t = (
            scaled_squared_norms[:, None]
            + (2 * gamma + tl.sum(b * b, 1) * scale)[None, :]
            - 2 * scale * products
        )
        u = tl.where(columns[None, :] < n, tl.rsqrt(t), 0.0)
        derivatives = u * u * u
        value += tl.sum(u, 1)
        derivative_sum += tl.sum(derivatives, 1)
        unscaled_grad = tl.dot(derivatives, b, unscaled_grad, input_precision="tf32x3")

    origin = tl.where(split_index == 0, tl.rsqrt(1 + gamma + scaled_squared_norms), 0.0)
    value = value / n - 2 * origin + tl.where(split_index == 0, 0.5**0.5, 0.0)
    gradient = unscaled_grad / n + (origin * origin * origin - derivative_sum / n)[:, None] * a
    tl.store(values + split_index * n + rows, value / n, rows < n)
    tl.store(
        gradients + (split_index * n + rows[:, None]) * dim + k[None, :], gradient * (2 * scale / n), row_mask
    )


def create_triton_loss(x: Tensor) -> Loss:
    n, dim = x.shape
    sm_count = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
    tile_count = triton.cdiv(n, 64)
    split_count = 1 if n <= 256 and x.is_cuda else max(1, min(tile_count, 4 * sm_count // tile_count))
    gamma, width = compute_default_gamma(n), max(16, triton.next_power_of_2(dim))

    def compute_value_and_grad(x: Tensor) -> tuple[Tensor, Tensor]:
        values, gradients = x.new_empty(split_count, n), x.new_empty(split_count, n, dim)
        _reduce_pairs[lambda config: (triton.cdiv(n, config["ROWS"]), split_count)](
            x, values, gradients, n, dim, gamma, WIDTH=width, enable_fp_fusion=True
        )
        return values.sum(), gradients[0] if split_count == 1 else gradients.sum(0)

    return wrap_in_autograd(compute_value_and_grad)
