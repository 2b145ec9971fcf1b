"""Runs reductions on real tensors, outside autograd: with the native kernels, or else in blocked torch."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from ..formulas.arguments import Arguments, Options
from ..formulas.reduction import Coefficients, Reduction, make_reduction, make_static_reduction
from . import native
from .blocked import BlockedPlan, Outputs


class Plan(Protocol):
    """A reduction made ready for inputs of one shape, dtype and device.

    The inputs' memory must hold their values: no negative bit and no tensor subclass.
    """

    def run(
        self, reduction: Reduction, x: Tensor, y: Tensor | None, needs_grad_x: bool, needs_grad_y: bool
    ) -> Outputs: ...

    def multiply_hessian(self, reduction: Reduction, z: Tensor, tangent: Tensor, x_row_count: int) -> Tensor:
        """Returns the Hessian times `tangent`. Both it and `z` hold the rows of x and then those of y."""


@functools.lru_cache(maxsize=1024)
def _make_plan(
    source: Reduction | Options,
    shape: torch.Size,
    y_row_count: int,
    dtype: torch.dtype,
    device: torch.device,
    has_float64_value: bool = False,
    is_hessian: bool = False,
) -> tuple[Reduction, Plan]:
    """Returns a reduction and its plan. Options stand for a reduction that depends on shapes alone."""
    if isinstance(source, Options):
        source = make_static_reduction(source, shape[-2], y_row_count, shape[-1], dtype is torch.float64)
    plan = native.make_plan(source, shape, y_row_count, dtype, device, has_float64_value, is_hessian)
    return source, plan or BlockedPlan(has_float64_value)


def get_plan(
    reduction: Reduction,
    x: Tensor,
    y: Tensor | None,
    has_float64_value: bool = False,
    is_hessian: bool = False,
) -> Plan:
    """Returns the cached plan for `run` or, if `is_hessian`, for `multiply_hessian`."""
    if reduction.is_dynamic:
        pairing, function, _, is_nonnegative, task, *_ = reduction
        reduction = Reduction(pairing, function, Coefficients(), is_nonnegative, task, True)
    y_row_count = 0 if y is None else y.shape[-2]
    return _make_plan(reduction, x.shape, y_row_count, x.dtype, x.device, has_float64_value, is_hessian)[1]


def compute_static_value_and_grad(x: Tensor, options: Options, needs_grad: bool) -> Outputs:
    """Returns the value and gradient of a call whose only tensor is `x`, with one cache lookup."""
    reduction, plan = _make_plan(options, x.shape, 0, x.dtype, x.device)
    return plan.run(reduction, x, None, needs_grad, False)


def compute_value_and_grad(arguments: Arguments, needs_grad_x: bool, needs_grad_y: bool) -> Outputs:
    x, y = arguments.x, arguments.y
    reduction = make_reduction(arguments, x.dtype is torch.float64)
    return get_plan(reduction, x, y).run(reduction, x, y, needs_grad_x, needs_grad_y)
