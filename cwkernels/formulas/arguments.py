"""The arguments of a statistic, and their validation.

Types and shapes are always checked. Values are checked only where reading them needs no synchronization.
"""

import numbers
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import can_read_without_sync

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# Outside this range the kernels' float32 constants could overflow.
BANDWIDTH_RANGE = (1e-12, 1e12)


class Options(NamedTuple):
    """The arguments that are not tensors."""

    statistic: str  # a key of STATISTICS
    bandwidth: float | None = None  # gamma, beta or the narrowest bandwidth of an MMD; None is the default
    bandwidth_ratios: tuple[float, ...] = ()  # each bandwidth of an MMD, divided by the narrowest
    unbiased: bool = False


class Arguments(NamedTuple):
    """One call of a statistic. Only `x` and `y` get derivatives."""

    x: Tensor  # [N, D] or [B, N, D]
    y: Tensor | None
    bandwidth_tensor: Tensor | None  # 0-d or [B]; it replaces options.bandwidth
    x_weights: Tensor | None  # x.shape[:-1]
    y_weights: Tensor | None
    options: Options

    @property
    def y_row_count(self) -> int:
        return 0 if self.y is None else self.y.shape[-2]


def make_constant_error(name: str) -> ValueError:
    return ValueError(f"{name} requires grad or has a tangent, but gets no derivative here; detach it")


def check_input(x: Tensor, name: str = "x") -> None:
    """Checks the type, layout and number of dimensions of `x`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}; use torch.as_tensor({name})")
    if x.dtype not in DTYPES:
        hint = f"torch.view_as_real({name}).flatten(-2)" if x.is_complex() else f"{name}.float()"
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {x.dtype}; use {hint}")
    if x.layout is not torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one; convert it first")
    if not 2 <= x.ndim <= 3:
        hint = (
            f"use {name}.flatten(1) to make each image or feature map one row"
            if x.ndim > 3
            else f"use {name}.reshape(-1, 1) for N numbers, or {name}.reshape(1, -1) for one row"
        )
        raise ValueError(f"{name} must be [N, D] or [B, N, D], got shape {list(x.shape)}; {hint}")


def check_size(x: Tensor, name: str = "x", weights: Tensor | None = None, min_row_count: int = 1) -> None:
    shape = x.shape
    if shape[-2] < min_row_count or shape[-1] == 0:
        raise ValueError(f"{name} is empty, with shape {list(shape)}; pass at least one row and one column")
    if weights is not None and (weights.shape != shape[:-1] or weights.device != x.device):
        raise ValueError(
            f"the weights of {name} must have shape {list(shape[:-1])} and be on {x.device}, one for each "
            f"row; got shape {list(weights.shape)} on {weights.device}"
        )


def check_sizes(arguments: Arguments, min_row_count: int = 1) -> None:
    """Checks sizes, which a traced graph may know only when it runs."""
    x, y = arguments.x, arguments.y
    check_size(x, "x", arguments.x_weights, min_row_count)
    if y is None:
        return
    check_size(y, "y", arguments.y_weights, min_row_count)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(
            f"x and y must have the same number of columns D, got shapes {list(x.shape)} and {list(y.shape)}"
        )
    if x.shape[:-2] != y.shape[:-2]:
        raise ValueError(
            f"x and y must have the same batch size, got shapes {list(x.shape)} and {list(y.shape)}; "
            "use expand(B, -1, -1) to compare every element of a batch with the same sample"
        )
    if x.device != y.device:
        raise ValueError(f"x is on {x.device} and y on {y.device}; move one, as in y.to(x.device)")


def check_number(value: object, name: str, bounds: tuple[float, float] = BANDWIDTH_RANGE) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    number = float(value)
    if not bounds[0] <= number <= bounds[1]:
        raise ValueError(f"{name} must be positive, from {bounds[0]:g} to {bounds[1]:g}, got {number}")
    return number


def check_bandwidth(
    value: float | Tensor | None, name: str, x: Tensor | None = None
) -> float | Tensor | None:
    """Returns `value`, as a float unless reading it would synchronize."""
    if not isinstance(value, Tensor):
        return None if value is None else check_number(value, name)
    if value.ndim != 0 or value.is_complex() or value.dtype is torch.bool:
        raise ValueError(
            f"{name} must be a float or a real 0-d tensor, got {value.dtype} of shape {list(value.shape)}"
        )
    if value.requires_grad:
        raise make_constant_error(name)
    if x is not None and not value.is_cpu and value.device != x.device:
        raise ValueError(f"{name} is on {value.device} and x on {x.device}; use {name}.to(x.device)")
    return check_number(value.item(), name) if can_read_without_sync(value) else value


def _check_weights(weights: Tensor, name: str, rows: Tensor | None) -> Tensor:
    """Returns `weights`, expanded over the batch if all its elements share them."""
    if rows is None:
        raise ValueError(f"{name} was given without y")
    if not isinstance(weights, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(weights).__name__}; use torch.as_tensor")
    if weights.is_complex() or weights.layout is not torch.strided or weights.is_nested:
        raise TypeError(
            f"{name} must be a dense real or boolean tensor, got {weights.dtype}, {weights.layout}"
        )
    if weights.requires_grad:
        raise make_constant_error(name)
    return weights.expand(rows.shape[0], -1) if weights.ndim == 1 and rows.ndim == 3 else weights


def make_arguments(
    statistic: str,
    x: Tensor,
    y: Tensor | None = None,
    bandwidth: float | Tensor | None = None,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    bandwidth_ratios: tuple[float, ...] = (),
    unbiased: bool = False,
) -> Arguments:
    """Collects the arguments of a public function, which has checked `x` and `bandwidth`."""
    if y is not None:
        check_input(y, "y")
        if x.dtype is not y.dtype:
            dtype = torch.promote_types(x.dtype, y.dtype)
            x, y = x.to(dtype), y.to(dtype)
    if x_weights is not None:
        x_weights = _check_weights(x_weights, "weights", x)
    if y_weights is not None:
        y_weights = _check_weights(y_weights, "y_weights", y)
    tensor = None
    if bandwidth is not None and isinstance(bandwidth, Tensor):
        tensor, bandwidth = bandwidth, None
    options = Options(statistic, bandwidth, bandwidth_ratios, unbiased)
    return Arguments(x, y, tensor, x_weights, y_weights, options)
