"""Connects a reduction to autograd. Forward computes the gradients too, so backward only scales them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._compat import (
    apply_function,
    can_bypass_dispatcher,
    is_autograd_enabled,
    is_forward_mode_active,
    is_transform_active,
)
from .._precision import concatenate_rows, get_accumulation_dtype
from ..backends import compute_static_value_and_grad, compute_value_and_grad
from ..formulas.arguments import Arguments, Options, check_sizes
from ..formulas.row_statistics import zero_masked_rows
from .functions import (
    FIELD_COUNT,
    check_constants,
    enable_nested_jvp,
    flatten_vmap_dim,
    load_arguments,
    make_savable,
    save_arguments,
)
from .higher_order import Gradient
from .schemas import call_sweep, from_operator, from_sweep, register_differentiable, to_operator

OutputMask = Sequence[bool]  # whether x and y need gradients


def _get_grads(
    arguments: Arguments,
    grads: Sequence[Any],
    saved_mask: OutputMask,
    output_mask: OutputMask,
    is_differentiable: bool,
) -> Sequence[Tensor]:
    """Returns the gradients that forward saved. One that is not in `output_mask` is meaningless."""
    x, y, *constants = arguments
    if any(is_needed and not is_saved for is_needed, is_saved in zip(output_mask, saved_mask, strict=True)):
        # An outer transform, or a replay of a traced graph, can need a gradient that forward did not.
        saved_mask = output_mask
        _, *grads = apply_function(
            _Dispatched, x.detach(), None if y is None else y.detach(), *constants, *output_mask
        )
    if not is_differentiable:
        return grads
    x_row_count = x.shape[-2]
    if y is None:
        return apply_function(Gradient, *arguments, grads[0], x_row_count), grads[1]
    parts = (
        g if is_saved else torch.zeros_like(z)
        for g, is_saved, z in zip(grads, saved_mask, (x, y), strict=True)
    )
    joined = apply_function(
        Gradient, concatenate_rows(x, y), None, *constants, concatenate_rows(*parts), x_row_count
    )
    return joined[..., :x_row_count, :], joined[..., x_row_count:, :]


def _scale_grads(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
    arguments, grads = load_arguments(ctx, ctx.saved_tensors)
    needs_grad_x, needs_grad_y = output_mask = ctx.needs_input_grad[:2]
    grad_x, grad_y = _get_grads(arguments, grads, ctx.output_mask, output_mask, is_autograd_enabled())
    if grad_output.ndim:
        grad_output = grad_output[..., None, None]
    # These products are in float32 for 16-bit input, and autograd casts them afterwards.
    return grad_x * grad_output if needs_grad_x else None, grad_y * grad_output if needs_grad_y else None


class _Direct(Function):
    """For ordinary tensors. The dispatcher and `setup_context` would take longer than a small reduction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor | None, arguments: Arguments) -> Tensor:
        ctx.output_mask, ctx.options = ctx.needs_input_grad[:2], arguments.options
        value, grad_x, grad_y = compute_value_and_grad(arguments, *ctx.output_mask)
        ctx.save_for_backward(*map(make_savable, arguments[:-1]), grad_x, grad_y)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.output_mask[1] or grad_output.ndim or is_autograd_enabled():
            return *_scale_grads(ctx, grad_output), None
        return ctx.saved_tensors[-2] * grad_output, None, None


class _OneInput(Function):
    """`_Direct` for a call whose only tensor is x. Saving the other fields would slow down a small input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, options: Options) -> Tensor:
        value, grad_x, _ = compute_static_value_and_grad(x, options, True)
        ctx.options = options
        ctx.save_for_backward(x, grad_x)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        x, grad_x = ctx.saved_tensors
        if is_autograd_enabled():
            grad_x = apply_function(Gradient, x, None, None, None, None, ctx.options, grad_x, x.shape[-2])
        return grad_x * (grad_output[..., None, None] if grad_output.ndim else grad_output), None


class _Dispatched(Function):
    """For tracers, torch.func, forward mode, tensor subclasses and devices without kernels.

    It takes the fields of Arguments and an OutputMask, and returns the value and both gradients.
    """

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return call_sweep(Arguments(*inputs[:FIELD_COUNT]), *inputs[FIELD_COUNT:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        ctx.output_mask = inputs[FIELD_COUNT:]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        save_arguments(ctx, inputs, *output[1:])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        grads = (None, None) if grad_output is None else _scale_grads(ctx, grad_output)
        return grads + (None,) * FIELD_COUNT

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, None, None]:
        output_mask = [isinstance(tangent, Tensor) for tangent in tangents]
        check_constants(output_mask)
        with enable_nested_jvp(ctx) as (arguments, saved):
            grads = _get_grads(arguments, saved, ctx.output_mask, output_mask[:2], True)
            weights = arguments.x_weights, arguments.y_weights
            parts = [
                (grad * zero_masked_rows(tangent, row_weights)).sum((-2, -1))
                for grad, tangent, row_weights in zip(grads, tangents, weights, strict=False)
                if tangent is not None
            ]
            return sum(parts[1:], parts[0]), None, None

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> tuple[Any, Any]:
        fields, output_mask = inputs[:FIELD_COUNT], inputs[FIELD_COUNT:]
        fields, batch_shape = flatten_vmap_dim(fields, in_dims[:FIELD_COUNT], info.batch_size)
        # A batched tensor hides that the tensor inside it requires grad.
        inner_mask = (is_needed or _needs_grad(z) for is_needed, z in zip(output_mask, fields, strict=False))
        outputs = apply_function(_Dispatched, *fields, *inner_mask)
        out_dims = 0, *(0 if is_needed else None for is_needed in output_mask)
        outputs = tuple(
            output.new_empty(0) if dim is None else output.unflatten(0, batch_shape)
            for output, dim in zip(outputs, out_dims, strict=True)
        )
        return outputs, out_dims


def _needs_grad(x: Tensor | None) -> bool:
    return x is not None and ((x.requires_grad and torch.is_grad_enabled()) or is_forward_mode_active())


def _dispatch(arguments: Arguments) -> Tensor:
    return apply_function(_Dispatched, *arguments, _needs_grad(arguments.x), _needs_grad(arguments.y))[0]


def _replay_sweep(*values: Any) -> tuple[Tensor, ...]:
    """Runs `_sweep` for a traced graph, which may differentiate any of its three results."""
    arguments, *output_mask = from_sweep(*values)
    if not (is_autograd_enabled() or is_transform_active()):
        return call_sweep(arguments, *output_mask)
    value, *saved = apply_function(_Dispatched, *arguments, *output_mask)
    if not any(output_mask):
        return value, *saved
    grads = _get_grads(arguments, saved, output_mask, output_mask, True)
    return value, *(
        g.contiguous() if is_needed else s for g, s, is_needed in zip(grads, saved, output_mask, strict=True)
    )


register_differentiable("_sweep", _replay_sweep)
register_differentiable(
    "_statistic", lambda *values: _dispatch(from_operator(*values)), "CompositeImplicitAutograd"
)


def _convert_dynamic_bandwidth_to_tensor(arguments: Arguments) -> Arguments:
    """A float that varies between compiled calls would specialize the graph on one value."""
    from torch.fx.experimental.symbolic_shapes import has_static_value

    x, options = arguments.x, arguments.options
    if options.bandwidth is None or has_static_value(options.bandwidth):
        return arguments
    tensor = x.new_ones((), dtype=get_accumulation_dtype(x.device)) * options.bandwidth
    return arguments._replace(bandwidth_tensor=tensor, options=options._replace(bandwidth=None))


def evaluate_locally(arguments: Arguments) -> Tensor:
    """Returns the statistic, differentiable in x and y."""
    if torch.compiler.is_compiling():
        # Sizes may depend on data here, so the operator checks them when it runs.
        arguments = _convert_dynamic_bandwidth_to_tensor(arguments)
        return torch.ops.cwkernels._statistic.default(*to_operator(arguments))
    x, y, bandwidth_tensor, x_weights, _, options = arguments
    if (
        y is None
        and bandwidth_tensor is None
        and x_weights is None
        and can_bypass_dispatcher(x)
        and x.numel()
    ):
        if x.requires_grad and torch.is_grad_enabled():
            return _OneInput.apply(x, options)
        return compute_static_value_and_grad(x, options, False)[0]
    check_sizes(arguments)
    for tensor in arguments[:-1]:
        if tensor is not None and not can_bypass_dispatcher(tensor):
            return _dispatch(arguments)
    if (x.requires_grad or (y is not None and y.requires_grad)) and torch.is_grad_enabled():
        return _Direct.apply(x, y, arguments)
    return compute_value_and_grad(arguments, False, False)[0]
