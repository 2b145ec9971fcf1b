"""Every operator of torch.ops.cwkernels, and the kernels of those that compute.

Exported programs store the operators' and arguments' names, so a new argument goes last, with a default.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._compat import call_below_autograd, register_transform_kernel
from .._precision import get_result_dtype
from ..backends import compute_value_and_grad, get_plan
from ..formulas.arguments import Arguments, Options, check_input, check_sizes
from ..formulas.reduction import make_reduction
from ..formulas.statistics import DEFAULT_BETA, STATISTICS

_WEIGHTS = "Tensor? weights=None, Tensor? y_weights=None"
_TRAILING = f"{_WEIGHTS}, float[]? bandwidth_ratios=None, bool unbiased=False"
_LEADING = "Tensor x, Tensor? y, Tensor? smoothing_tensor, float? smoothing, str statistic"

# Each returns one tensor.
_PUBLIC_SCHEMAS = {
    # A call takes the first overload that matches. The second is the asymptotic profile at every D, which
    # programs that were exported by version 0.1 expect.
    "ni_cw.profile": "Tensor x, float? gamma=None, str? profile=None, Tensor? weights=None",
    "ni_cw": "Tensor x, float? gamma=None",
    "cw_distance": f'Tensor x, Tensor? y=None, float? gamma=None, str profile="exact", {_WEIGHTS}',
    "sigreg": "Tensor x, Tensor? weights=None",
    "mmd": f'Tensor x, Tensor y, str kernel="gaussian", float[]? bandwidth=None, '
    f"bool unbiased=False, {_WEIGHTS}",
    "energy_distance": f"Tensor x, Tensor y, bool unbiased=False, {_WEIGHTS}",
    "bhep": f"Tensor x, float beta={DEFAULT_BETA}",
    "bowman_foster": "Tensor x",
}

library = torch.library.Library("cwkernels", "DEF")
for schema in (
    *(f"{name}({parameters}) -> Tensor" for name, parameters in _PUBLIC_SCHEMAS.items()),
    # What torch.compile and torch.export capture. The default bandwidth is computed inside, so that a graph
    # holds for every N.
    f"_statistic({_LEADING}, {_TRAILING}) -> Tensor",
    # The value and both gradients. A gradient that is not needed has no elements.
    f"_sweep({_LEADING}, bool want_x, bool want_y, {_TRAILING}) -> (Tensor, Tensor, Tensor)",
    # The Hessian at z, which holds x and then y, times v. As an operator, its loop is never unrolled.
    "_hessian_product(Tensor z, Tensor v, Tensor? smoothing_tensor, SymInt x_rows, float? smoothing, "
    f"str statistic, {_TRAILING}) -> Tensor",
):
    library.define(schema)


def register_differentiable(name: str, kernel: Callable[..., Any], key: str = "Autograd") -> None:
    """Makes autograd and torch.func call `kernel`, which applies autograd Functions, for the operator."""
    library.impl(name, kernel, key)
    register_transform_kernel(library, name, kernel)


def register_composite(name: str, function: Callable[..., Tensor]) -> None:
    """Makes the operator call `function` with its arguments by name. It stays whole in a captured graph."""
    names = re.findall(r"(\w+)(?:=[^,]*)?(?:,|$)", _PUBLIC_SCHEMAS[name])
    register_differentiable(
        name, lambda *values: function(**dict(zip(names, values, strict=False))), "CompositeImplicitAutograd"
    )


def from_operator(
    x: Tensor,
    y: Tensor | None,
    bandwidth_tensor: Tensor | None,
    bandwidth: float | None,
    statistic: str,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    bandwidth_ratios: Sequence[float] | None = None,
    unbiased: bool = False,
) -> Arguments:
    """Converts the arguments of `_statistic`, which the other private operators share."""
    options = Options(statistic, bandwidth, tuple(bandwidth_ratios or ()), unbiased)
    return Arguments(x, y, bandwidth_tensor, x_weights, y_weights, options)


def to_operator(arguments: Arguments) -> tuple[Any, ...]:
    x, y, bandwidth_tensor, x_weights, y_weights, (statistic, bandwidth, ratios, unbiased) = arguments
    return x, y, bandwidth_tensor, bandwidth, statistic, x_weights, y_weights, list(ratios) or None, unbiased


def from_sweep(*values: Any) -> tuple[Arguments, bool, bool]:
    """Returns the arguments of `_sweep`, and whether x and y need gradients."""
    return from_operator(*values[:5], *values[7:]), values[5], values[6]


def call_sweep(arguments: Arguments, needs_grad_x: bool, needs_grad_y: bool) -> tuple[Tensor, Tensor, Tensor]:
    values = to_operator(arguments)
    return call_below_autograd(_sweep, *values[:5], needs_grad_x, needs_grad_y, *values[5:])


def from_hessian_product(
    z: Tensor, v: Tensor, bandwidth_tensor: Tensor | None, x_row_count: int, *values: Any
) -> tuple[Arguments, Tensor, int]:
    """Returns arguments whose x is z, the tangent, and the number of rows of z that belong to x."""
    return from_operator(z, None, bandwidth_tensor, *values), v, x_row_count


def call_hessian_product(arguments: Arguments, tangent: Tensor, x_row_count: int) -> Tensor:
    z, _, bandwidth_tensor, *values = to_operator(arguments)
    return call_below_autograd(_hessian_product, z, tangent, bandwidth_tensor, x_row_count, *values)


def split_inputs(arguments: Arguments, x_row_count: int) -> Arguments:
    """Returns the arguments with the rows of z, which they hold as x, divided between x and y."""
    x, y = arguments.x.tensor_split([x_row_count], -2)
    return arguments._replace(x=x, y=y if y.shape[-2] else None)


def _check_replayed_arguments(arguments: Arguments) -> None:
    """A traced graph can be replayed on any tensors, and the kernels do not check what they are given."""
    x, y, bandwidth_tensor, *_, options = arguments
    check_input(x)
    if y is not None:
        check_input(y, "y")
        if y.dtype is not x.dtype:
            raise TypeError(f"x is {x.dtype} and y is {y.dtype}; convert one")
    check_sizes(arguments)
    if options.statistic not in STATISTICS:
        raise ValueError(
            f"unknown statistic {options.statistic!r}; it may be from a later version of cwkernels"
        )
    if bandwidth_tensor is not None and bandwidth_tensor.shape not in ((), x.shape[:-2]):
        raise ValueError(f"got a bandwidth of shape {list(bandwidth_tensor.shape)} for x of {list(x.shape)}")


def _run_sweep(*values: Any) -> tuple[Tensor, ...]:
    arguments, *output_mask = from_sweep(*values)
    _check_replayed_arguments(arguments)
    value, *grads = compute_value_and_grad(arguments, *output_mask)
    return value, *(value.new_empty(0) if grad is None else grad for grad in grads)


def _infer_sweep_shapes(*values: Any) -> tuple[Tensor, ...]:
    (x, y, *_), needs_grad_x, needs_grad_y = from_sweep(*values)
    shapes = (
        x.shape[:-2],
        x.shape if needs_grad_x else (0,),
        y.shape if needs_grad_y and y is not None else (0,),
    )
    return tuple(x.new_empty(shape, dtype=get_result_dtype(x.dtype)) for shape in shapes)


def _run_hessian_product(*values: Any) -> Tensor:
    joined, tangent, x_row_count = from_hessian_product(*values)
    z = joined.x
    if z.shape != tangent.shape or z.device != tangent.device or not 0 < x_row_count <= z.shape[-2]:
        raise ValueError(
            f"got a tangent of shape {list(tangent.shape)} for {x_row_count} rows in {list(z.shape)}"
        )
    arguments = split_inputs(joined, x_row_count)
    _check_replayed_arguments(arguments)
    reduction = make_reduction(arguments, is_float64=True)
    plan = get_plan(reduction, arguments.x, arguments.y, is_hessian=True)
    return plan.multiply_hessian(reduction, z, tangent, x_row_count)


library.impl("_sweep", _run_sweep, "CompositeExplicitAutograd")
library.impl("_hessian_product", _run_hessian_product, "CompositeExplicitAutograd")
torch.library.register_fake("cwkernels::_sweep", _infer_sweep_shapes, lib=library)
torch.library.register_fake("cwkernels::_hessian_product", lambda z, v, *_: v.new_empty(v.shape), lib=library)
_sweep, _hessian_product = torch.ops.cwkernels._sweep.default, torch.ops.cwkernels._hessian_product.default
