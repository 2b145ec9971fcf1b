"""The plan for devices and derivatives that have no kernel: plain torch, one tile at a time."""

import torch
from torch import Tensor

from .._precision import concatenate_rows, get_result_dtype
from ..formulas.reduction import Reduction
from .pairwise import BlockedPairwise
from .skewness import BlockedSkewness

# The value, and the gradients with respect to x and y where they are needed.
Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def make_blocked(
    reduction: Reduction, z: Tensor, x_row_count: int, can_read: bool
) -> BlockedPairwise | BlockedSkewness:
    """Returns the reduction in torch operations, for `z` that holds the rows of x and then those of y."""
    if reduction.task == "skewness":
        return BlockedSkewness(z)
    return BlockedPairwise(reduction, z, x_row_count, can_read)


class BlockedPlan:
    def __init__(self, has_float64_value: bool) -> None:
        self.has_float64_value = has_float64_value

    def run(
        self, reduction: Reduction, x: Tensor, y: Tensor | None, needs_grad_x: bool, needs_grad_y: bool
    ) -> Outputs:
        z, x_row_count, dtype = concatenate_rows(x, y), x.shape[-2], get_result_dtype(x.dtype)
        blocked = make_blocked(reduction, z, x_row_count, can_read=False)
        value, grad = blocked.compute_value_and_grad(z, needs_grad_x or needs_grad_y)
        if reduction.is_nonnegative:
            value = value.clamp(min=0)

        def copy_grad(rows: slice) -> Tensor:
            return grad[..., rows, :].to(dtype, copy=True, memory_format=torch.contiguous_format)

        grad_x = copy_grad(slice(x_row_count)) if needs_grad_x else None
        grad_y = copy_grad(slice(x_row_count, None)) if needs_grad_y else None
        return value if self.has_float64_value else value.to(dtype), grad_x, grad_y

    def multiply_hessian(self, reduction: Reduction, z: Tensor, tangent: Tensor, x_row_count: int) -> Tensor:
        blocked = make_blocked(reduction, z, x_row_count, can_read=z.is_cpu)
        # Small results kept between large temporaries would fragment the heap until it grew as N².
        product = tangent.new_empty(tangent.shape)
        z, tangent = blocked.prepare_rows(z), blocked.prepare_rows(tangent)
        for rows in blocked.blocks:
            product[..., rows, :] = blocked.multiply_hessian_rows(z, tangent, rows)
        return product
