"""Distances between two samples: the maximum mean discrepancy and the energy distance."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._compat import can_read_without_sync
from ..formulas.arguments import (
    Arguments,
    check_bandwidth,
    check_input,
    check_number,
    make_arguments,
    make_constant_error,
)
from ..formulas.radial_functions import KERNELS
from ..ops.ranks import evaluate_statistic
from ..ops.schemas import register_composite

if TYPE_CHECKING:
    from ..ops.ranks import Group

Bandwidth = float | Sequence[float] | Tensor | None

_MAX_BANDWIDTH_COUNT = 32
_MAX_BANDWIDTH_RATIO = 1e6


def check_kernel(kernel: str) -> None:
    if not isinstance(kernel, str) or kernel not in KERNELS:
        raise ValueError(f"kernel must be one of {', '.join(KERNELS)}; got {kernel!r}")


def split_bandwidths(
    bandwidth: Any, x: Tensor | None = None
) -> tuple[float | Tensor | None, tuple[float, ...]]:
    """Returns the narrowest bandwidth and, if there are several, their ratios to it."""
    if not isinstance(bandwidth, (list, tuple)):
        if getattr(bandwidth, "ndim", 0) != 1:
            return check_bandwidth(bandwidth, "bandwidth", x), ()
        if isinstance(bandwidth, Tensor):
            if bandwidth.requires_grad:
                raise make_constant_error("bandwidth")
            # Reading it would wait for a device, or drop a derivative that a transform hides.
            if not can_read_without_sync(bandwidth):
                raise TypeError(
                    "bandwidth may be a 1-d tensor only on the CPU and outside torch.func, forward mode and "
                    "tracing; convert it once with bandwidth.tolist()"
                )
        bandwidth = bandwidth.tolist()
    if not 1 <= len(bandwidth) <= _MAX_BANDWIDTH_COUNT:
        raise ValueError(
            f"bandwidth must hold from 1 to {_MAX_BANDWIDTH_COUNT} numbers, got {len(bandwidth)}"
        )
    values = [check_number(value, "each bandwidth in a sequence") for value in bandwidth]
    narrowest = min(values)
    if max(values) > _MAX_BANDWIDTH_RATIO * narrowest:
        raise ValueError(f"the bandwidths must be within a factor of {_MAX_BANDWIDTH_RATIO:g}, got {values}")
    return narrowest, tuple(value / narrowest for value in values)


def _check_samples(x: Tensor, y: Tensor) -> None:
    check_input(x)
    if y is None:
        raise TypeError(
            "y must be a torch.Tensor, got None; to compare x with N(0, I), pass torch.randn_like(x)"
        )


def mmd(
    x: Tensor,
    y: Tensor,
    *,
    kernel: str = "gaussian",
    bandwidth: Bandwidth = None,
    unbiased: bool = False,
    weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    group: Group | None = None,
) -> Tensor:
    """The squared maximum mean discrepancy between `x` and `y`, summed over the bandwidths s.

    Args:
        x: [N, D], or a batch [B, N, D].
        y: [M, D], or a batch [B, M, D].
        kernel: "gaussian", exp(-r² / 2s²); "laplacian", exp(-r / s); or "imq", s² / (s² + r²).
        bandwidth: a float, a 0-d tensor or a sequence of floats. By default s² is 1/8, 1/4, 1/2, 1 and 2
            times the mean squared distance between the pooled rows, which gets no gradient.
        unbiased: leave out each row's pair with itself. The result may then be negative.
        weights, y_weights, group: as in `ni_cw`.
    """

    def check_arguments() -> Arguments:
        _check_samples(x, y)
        check_kernel(kernel)
        narrowest, ratios = split_bandwidths(bandwidth, x)
        return make_arguments(f"mmd_{kernel}", x, y, narrowest, weights, y_weights, ratios, bool(unbiased))

    return evaluate_statistic(check_arguments, x, group)


def energy_distance(
    x: Tensor,
    y: Tensor,
    *,
    unbiased: bool = False,
    weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    group: Group | None = None,
) -> Tensor:
    """The energy distance, 2 mean |x_i - y_j| - mean |x_i - x_j| - mean |y_i - y_j|.

    The arguments are as in `mmd`.
    """

    def check_arguments() -> Arguments:
        _check_samples(x, y)
        return make_arguments("energy", x, y, None, weights, y_weights, unbiased=bool(unbiased))

    return evaluate_statistic(check_arguments, x, group)


register_composite("mmd", mmd)
register_composite("energy_distance", energy_distance)
