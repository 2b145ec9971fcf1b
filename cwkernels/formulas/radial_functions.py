"""The functions of csrc/radial_functions.h: their parameters, and their derivatives in plain torch."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .exact_profile import EXACT_SHIFT, fit_exact_profile

Parameters = tuple[tuple[float, float], ...]

# Each squaring doubles an exponential's relative error.
_MAX_SQUARING_COUNT = 4


class RadialFunction(NamedTuple):
    """phi(t) for t = offset + scale * distance²."""

    name: str  # as in csrc/radial_functions.h
    differentiate: Callable[[Tensor, Any, int], Tensor]  # (t, parameters, order) -> (-2 d/dt)^order phi
    offset: int
    # Scaled squared distances below this barely change phi. If it is negative, pairs that are closer than
    # its magnitude always use direct differences.
    cancellation_tolerance: float
    parameters: Parameters = ()
    diagonal: float = 1.0  # phi(offset)
    is_smooth: bool = True  # whether its derivatives are bounded where two rows coincide

    def evaluate(self, t: Tensor, order: int) -> Tensor:
        """Returns phi(t), -2 phi'(t) or 4 phi''(t), for an `order` of 0, 1 or 2."""
        return self.differentiate(t, self.parameters, order)


def _differentiate_inverse_sqrt(t: Tensor, _: Parameters, order: int) -> Tensor:
    return (1, 1, 3)[order] * t.rsqrt() ** (2 * order + 1)


@functools.lru_cache(maxsize=256)
def differentiate_polynomials(parameters: Parameters) -> Parameters:
    """Maps the coefficients of P and Q to those of Q and R, where 4 phi'' = u^5 R(z)."""
    q = np.array(parameters)[:, 1]
    r = np.polyadd(3 * q, np.polymul([2, 2], np.polyder(q)))
    return tuple(zip(q.tolist(), np.pad(r, (len(q) - len(r), 0)).tolist(), strict=True))


def _differentiate_polynomial(t: Tensor, parameters: Parameters, order: int) -> Tensor:
    z, result = 2 / t - 1, torch.zeros_like(t)
    for coefficients in differentiate_polynomials(parameters) if order == 2 else parameters:
        result = result * z + coefficients[order > 0]
    return result * t.rsqrt() ** (2 * order + 1)


def _invert_distance(t: Tensor) -> Tensor:
    """Returns t^(-1/2), or 0 where two rows coincide. The inner `where` keeps its own derivative finite."""
    is_distinct = t > torch.finfo(t.dtype).tiny ** 0.5
    return torch.where(is_distinct, t, 1).rsqrt() * is_distinct


def _differentiate_negative_distance(t: Tensor, _: Parameters, order: int) -> Tensor:
    return -t.sqrt() if order == 0 else _invert_distance(t) ** (2 * order - 1)


def _differentiate_laplacian(t: Tensor, rate: float, order: int) -> Tensor:
    if order == 0:
        return torch.exp(-rate * t.sqrt())
    inverse = _invert_distance(t)
    value = torch.exp(-rate * torch.where(inverse > 0, t, 1).sqrt())
    return rate * inverse**order * (rate + inverse) ** (order - 1) * value


INVERSE_SQRT = RadialFunction("inverse_sqrt", _differentiate_inverse_sqrt, 1, 1.0)
NEGATIVE_DISTANCE = RadialFunction(
    "negative_distance", _differentiate_negative_distance, 0, -1e-6, diagonal=0.0, is_smooth=False
)


@functools.lru_cache(maxsize=256)
def make_exact_function(dim: int, is_float64: bool) -> RadialFunction:
    """Returns 1F1(1/2; dim/2; -s) for t = 1 + 2 s / (dim + EXACT_SHIFT) and dim >= 2."""
    parameters = fit_exact_profile(dim, is_float64)
    return RadialFunction("polynomial", _differentiate_polynomial, 1, dim / (dim + EXACT_SHIFT), parameters)


class Kernel(NamedTuple):
    """A kernel of `mmd`: a sum over bandwidths s of one term each.

    With s0 the narrowest bandwidth, t = scale * distance² / s0² and each term's rate is (s0 / s)^power.
    """

    name: str  # as in csrc/radial_functions.h
    scale: float
    power: int
    cancellation_tolerance: float
    is_smooth: bool
    differentiate_term: Callable[[Tensor, float, int], Tensor]  # (t, rate, order), as in RadialFunction


# An exponential's distant pairs add so little that the rounding error of one close pair can exceed them all,
# so its cancellation_tolerance is negative.
KERNELS = {
    "gaussian": Kernel(
        "gaussian", 0.5, 2, -1e-6, True, lambda t, rate, order: (2 * rate) ** order * torch.exp(-rate * t)
    ),
    "laplacian": Kernel("laplacian", 1.0, 1, -1e-6, False, _differentiate_laplacian),
    "imq": Kernel(
        "inverse_quadratic",
        1.0,
        2,
        1.0,
        True,
        lambda t, rate, order: math.factorial(order) * (2 * rate) ** order / (1 + rate * t) ** (order + 1),
    ),
}


def _order_rates(rates: list[float]) -> Parameters:
    """Returns (rate, is_square) pairs in which a rate follows its half wherever it has one."""
    remaining, parameters = sorted(rates), []
    while remaining:
        parameters.append((remaining.pop(0), 0.0))
        for _ in range(_MAX_SQUARING_COUNT):
            doubled = 2 * parameters[-1][0]
            matches = [rate for rate in remaining if math.isclose(rate, doubled, rel_tol=2e-15)]
            if not matches:
                break
            remaining.remove(matches[0])
            parameters.append((doubled, 1.0))
    return tuple(parameters)


@functools.lru_cache(maxsize=256)
def make_kernel_function(kernel: Kernel, bandwidth_ratios: tuple[float, ...]) -> RadialFunction:
    def differentiate(t: Tensor, parameters: Parameters, order: int) -> Tensor:
        return functools.reduce(
            torch.add, (kernel.differentiate_term(t, rate, order) for rate, _ in parameters)
        )

    parameters = _order_rates([ratio**-kernel.power for ratio in bandwidth_ratios])
    return RadialFunction(
        kernel.name,
        differentiate,
        0,
        kernel.cancellation_tolerance,
        parameters,
        len(parameters),
        kernel.is_smooth,
    )


GAUSSIAN = make_kernel_function(KERNELS["gaussian"], (1.0,))
