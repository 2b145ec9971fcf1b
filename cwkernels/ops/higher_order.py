"""Makes the saved gradient differentiable, in reverse and forward mode, in linear memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._compat import can_read_without_sync, is_first_grad_used
from ..backends.blocked import make_blocked
from ..backends.blocks import choose_block_size, split_range, take_rows
from ..formulas.arguments import Arguments
from ..formulas.reduction import make_reduction
from .functions import FIELD_COUNT, enable_nested_jvp, flatten_vmap_dim, load_arguments, save_arguments
from .schemas import call_hessian_product, from_hessian_product, register_differentiable, split_inputs


class _JoinedFunction(Function):
    """Takes Arguments whose x is z, the rows of x and then y; a tensor of z's shape; and x's row count."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        save_arguments(ctx, inputs, inputs[-2])
        ctx.x_row_count = inputs[-1]

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        flat_inputs, batch_shape = flatten_vmap_dim(inputs, in_dims, info.batch_size)
        return cls.apply(*flat_inputs).unflatten(0, batch_shape), 0


# The gradients of the fields of Arguments after z.
_CONSTANT_GRADS = (None,) * (FIELD_COUNT - 1)


class Gradient(_JoinedFunction):
    """Returns the given gradient, as a function of z whose derivative is the Hessian."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return inputs[-2].clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        arguments, (grad,) = load_arguments(ctx, ctx.saved_tensors)
        grad_z = _HessianProduct.apply(*arguments, grad_output.to(grad.dtype), ctx.x_row_count)
        return grad_z, *_CONSTANT_GRADS, None, None

    @staticmethod
    def jvp(ctx: Any, z_tangent: Tensor, *_: Any) -> Tensor:
        with enable_nested_jvp(ctx) as (arguments, (grad,)):
            return _HessianProduct.apply(*arguments, z_tangent.to(grad.dtype), ctx.x_row_count)


class _HessianProduct(_JoinedFunction):
    """A Function of its own, so that no tile is saved for a third derivative that may never be taken."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return call_hessian_product(Arguments(*inputs[:-2]), *inputs[-2:])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        arguments, (v,) = load_arguments(ctx, ctx.saved_tensors)
        grad_z = grad_v = None
        if is_first_grad_used(ctx):  # torch.autograd.functional.hvp needs only grad_v
            grad_z = _apply_third_derivative(arguments, v, grad_output, ctx.x_row_count)
        if ctx.needs_input_grad[-2]:
            grad_v = _HessianProduct.apply(*arguments, grad_output.to(v.dtype), ctx.x_row_count)
        return grad_z, *_CONSTANT_GRADS, grad_v, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        with enable_nested_jvp(ctx) as (arguments, (v,)):
            through_v = _HessianProduct.apply(*arguments, tangents[-2].to(v.dtype), ctx.x_row_count)
            return _apply_third_derivative(arguments, v, tangents[0], ctx.x_row_count) + through_v


def _apply_third_derivative(arguments: Arguments, v: Tensor, u: Tensor, x_row_count: int) -> Tensor:
    """Returns the third derivative applied to `v` and `u`. It is symmetric, so it serves both modes."""
    # A trace unrolls the loops below, so it must specialize symbolic sizes.
    x_row_count, dtype, shape = int(x_row_count), v.dtype, [int(size) for size in v.shape]
    arguments = arguments._replace(x=arguments.x.reshape(shape))
    can_read = all(tensor is None or can_read_without_sync(tensor) for tensor in arguments[:-1])
    reduction = make_reduction(split_inputs(arguments, x_row_count), is_float64=True, can_read=can_read)
    blocked = make_blocked(reduction, arguments.x, x_row_count, can_read)
    z, v, u = map(blocked.prepare_rows, (arguments.x, v, u))

    def make_projection(rows: slice) -> Callable[[Tensor], Tensor]:
        return lambda at: (blocked.multiply_hessian_rows(at, v, rows) * take_rows(u, rows)).sum()

    total = torch.zeros_like(z)
    # Autograd saves every tile of these rows, so they are fewer than a block's.
    height = max(16, choose_block_size(z, z.shape[-2]))
    for block in blocked.blocks:
        for rows in split_range(block.start, block.stop, height):
            total = total + torch.func.grad(make_projection(rows))(z)
    return total.to(dtype)


def _replay_hessian_product(*values: Any) -> Tensor:
    arguments, tangent, x_row_count = from_hessian_product(*values)
    return _HessianProduct.apply(*arguments, tangent, x_row_count)


register_differentiable("_hessian_product", _replay_hessian_product)
