"""The baselines that hold whole N x N matrices: eager, compiled, and with a manual gradient."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..timing import Loss
from .formulas import Formula, compute_default_gamma, compute_input_scale

# Maps the inputs to the value, followed by the gradient of each input.
ValueAndGrad = Callable[..., tuple[Tensor, ...]]


def compile_static[Function: Callable[..., Any]](function: Function) -> Function:
    """Compiles a graph for each shape, which is torch.compile at its fastest."""
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    return torch.compile(function, dynamic=False)


def _reduce_ni_cw(squared_distances: Tensor, squared_norms: Tensor, dim: int) -> Tensor:
    gamma = compute_default_gamma(len(squared_norms))
    pairs = (2 * gamma + squared_distances / dim).rsqrt().mean()
    return pairs + 0.5**0.5 - 2 * (1 + gamma + squared_norms / dim).rsqrt().mean()


def compute_ni_cw_by_gram(x: Tensor) -> Tensor:
    """The asymptotic `ni_cw` as a user would write it: "the eager formula"."""
    squared_norms = x.square().sum(1)
    squared_distances = (squared_norms[:, None] + squared_norms - 2 * x @ x.T).clamp_min(0)
    return _reduce_ni_cw(squared_distances, squared_norms, x.shape[1])


def compute_ni_cw_by_cdist(x: Tensor) -> Tensor:
    return _reduce_ni_cw(torch.cdist(x, x).square(), x.square().sum(1), x.shape[1])


def compute_kernel_argument(formula: Formula, a: Tensor, b: Tensor) -> Tensor:
    """Returns t for every pair of rows, through a Gram matrix."""
    scale = formula.pair_scale
    row_terms = formula.kernel.offset + scale * a.square().sum(1, keepdim=True)
    norm_terms = row_terms + scale * b.square().sum(1)
    if torch.compiler.is_compiling():  # Inductor fuses this sum with the kernel, and would not fuse addmm's.
        return norm_terms - 2 * scale * (a @ b.T)
    return norm_terms.addmm_(a, b.T, alpha=-2 * scale)


def _compute_origin_argument(formula: Formula, x: Tensor) -> Tensor:
    return formula.kernel.offset + formula.origin_scale * x.square().sum(1, keepdim=True)


def create_eager_loss(formula: Formula, use_cdist: bool = False) -> Loss:
    """Returns `formula` with autograd's gradient."""

    def sum_pairs(a: Tensor, b: Tensor) -> Tensor:
        if use_cdist:
            return formula.kernel.evaluate_distances(torch.cdist(a, b), formula.pair_scale).sum()
        return formula.kernel.evaluate(compute_kernel_argument(formula, a, b)).sum()

    def compute_loss(x: Tensor, y: Tensor | None = None) -> Tensor:
        if y is None:
            origin_sum = formula.kernel.evaluate(_compute_origin_argument(formula, x)).sum()
            return formula.constant + formula.xx * sum_pairs(x, x) + formula.origin * origin_sum
        if formula.rescales_inputs:
            scale = compute_input_scale(x, y)
            x, y = scale * x, scale * y
        return formula.xx * sum_pairs(x, x) + formula.yy * sum_pairs(y, y) + formula.xy * sum_pairs(x, y)

    return compute_loss


class _ManualGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute_value_and_grad: ValueAndGrad, *inputs: Tensor) -> Tensor:
        value, *gradients = compute_value_and_grad(*inputs)
        ctx.save_for_backward(*gradients)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(gradient * grad_output for gradient in ctx.saved_tensors)


def wrap_in_autograd(compute_value_and_grad: ValueAndGrad) -> Loss:
    return functools.partial(_ManualGradient.apply, compute_value_and_grad)


def apply_input_scale(formula: Formula, compute_value_and_grad: ValueAndGrad) -> ValueAndGrad:
    """Adds the rescaling of the inputs, if `formula` has one."""

    def compute_rescaled(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        scale = compute_input_scale(x, y)
        value, grad_x, grad_y = compute_value_and_grad(scale * x, scale * y)
        return value, scale * grad_x, scale * grad_y

    return compute_rescaled if formula.rescales_inputs else compute_value_and_grad


def create_manual_loss(formula: Formula, use_compile: bool = False) -> Loss:
    """Returns `formula` with its gradient written out, which keeps no N x N matrix for the backward pass."""
    kernel = formula.kernel

    def sum_pairs(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        return kernel.sum_and_differentiate(compute_kernel_argument(formula, a, b))

    def compute_grad(coefficient: float, derivatives: Tensor, a: Tensor, b: Tensor) -> Tensor:
        factor = 2 * coefficient * formula.pair_scale * kernel.derivative_factor
        return (derivatives.sum(1, keepdim=True) * a).addmm_(derivatives, b, beta=factor, alpha=-factor)

    def compute_value_and_grad(x: Tensor, y: Tensor | None = None) -> tuple[Tensor, ...]:
        xx_sum, xx_derivatives = sum_pairs(x, x)
        grad_x = compute_grad(2 * formula.xx, xx_derivatives, x, x)
        if y is None:
            origin_sum, derivatives = kernel.sum_and_differentiate(_compute_origin_argument(formula, x))
            factor = 2 * formula.origin * formula.origin_scale * kernel.derivative_factor
            value = formula.constant + formula.xx * xx_sum + formula.origin * origin_sum
            return value, grad_x.addcmul_(derivatives, x, value=factor)
        yy_sum, yy_derivatives = sum_pairs(y, y)
        grad_y = compute_grad(2 * formula.yy, yy_derivatives, y, y)
        xy_sum, xy_derivatives = sum_pairs(x, y)
        return (
            formula.xx * xx_sum + formula.yy * yy_sum + formula.xy * xy_sum,
            grad_x.add_(compute_grad(formula.xy, xy_derivatives, x, y)),
            grad_y.add_(compute_grad(formula.xy, xy_derivatives.T, y, x)),
        )

    function = apply_input_scale(formula, compute_value_and_grad)
    return wrap_in_autograd(compile_static(function) if use_compile else function)
