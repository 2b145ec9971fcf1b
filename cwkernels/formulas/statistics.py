"""The table of statistics: each is a kernel of the distance, and a term for the normal distribution."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from .exact_profile import EXACT_SHIFT
from .radial_functions import (
    GAUSSIAN,
    INVERSE_SQRT,
    KERNELS,
    NEGATIVE_DISTANCE,
    Kernel,
    RadialFunction,
    make_exact_function,
    make_kernel_function,
)
from .row_statistics import Scalar

DEFAULT_BETA = 0.5


class Context(NamedTuple):
    """What a formula may depend on."""

    row_count: Scalar  # the effective count; of the smaller input if there are two
    dim: int
    is_float64: bool
    bandwidth: Scalar | None
    bandwidth_ratios: tuple[float, ...]
    mean_squared_distance: Scalar  # None unless the statistic follows the data's scale


class Term(NamedTuple):
    """r² -> amplitude * phi(offset + scale * r²)."""

    amplitude: Scalar
    scale: Scalar


class Formula(NamedTuple):
    """With one input, mean pair(x_i - x_j) - 2 mean origin(x_i) + target. Two inputs use only `pair`."""

    function: RadialFunction
    pair: Term
    origin: Term = Term(0.0, 0.0)
    target: Scalar = 0.0


class Statistic(NamedTuple):
    make_formula: Callable[[Context], Formula]
    follows_data_scale: bool = False  # whether it needs mean_squared_distance when it has no bandwidth
    task: str = "value_and_grad"  # as in csrc/cpu; "skewness" cubes dot products and has no radial function


def silverman_gamma(n: int) -> float:
    """The default smoothing variance for `n` rows: Silverman's (4 / (3 n))^(2/5)."""
    if n < 1:
        raise ValueError(f"n must be at least 1, got {n}")
    return _compute_silverman_gamma(n)


def _compute_silverman_gamma(row_count: Scalar) -> Scalar:
    return (4 / (3 * row_count)) ** 0.4


def _make_cramer_wold(context: Context, *, dim_offset: float | None, is_index: bool) -> Formula:
    """The asymptotic profile divides r² by D + `dim_offset`, and None selects the exact profile.

    The index leaves the normal distribution unsmoothed, and omits the factor (2 pi)^(-1/2).
    """
    gamma = _compute_silverman_gamma(context.row_count) if context.bandwidth is None else context.bandwidth
    tau, factor = (1.0, 1.0) if is_index else (1 + gamma, (2 * math.pi) ** -0.5)
    if dim_offset is not None:
        function, distance_divisor = INVERSE_SQRT, context.dim + dim_offset
    elif context.dim == 1:
        function, distance_divisor = GAUSSIAN, 2
    else:
        function = make_exact_function(context.dim, context.is_float64)
        distance_divisor = context.dim + EXACT_SHIFT
    pair, origin = (Term(factor * h**-0.5, 1 / (distance_divisor * h)) for h in (2 * gamma, gamma + tau))
    return Formula(function, pair, origin, factor * (2 * tau) ** -0.5)


def _make_sigreg(context: Context) -> Formula:
    """2 pi N times the exact distance at gamma = 1/2."""
    function, pair, origin, target = STATISTICS["cw_exact"].make_formula(context._replace(bandwidth=0.5))
    factor = 2 * math.pi * context.row_count
    pair, origin = (Term(factor * amplitude, scale) for amplitude, scale in (pair, origin))
    return Formula(function, pair, origin, factor * target)


def _make_bhep(context: Context) -> Formula:
    """Without a bandwidth, beta is Bowman and Foster's."""
    n, dim, beta = context.row_count, context.dim, context.bandwidth
    b = (n * (dim + 2) / 4) ** (2 / (dim + 4)) / 2 if beta is None else beta**2
    origin = Term((1 + b) ** (-dim / 2), b / (2 + 2 * b))
    return Formula(GAUSSIAN, Term(1.0, b / 2), origin, (1 + 2 * b) ** (-dim / 2))


def _make_mmd(kernel: Kernel, context: Context) -> Formula:
    """The default squared bandwidths are 1/8, 1/4, 1/2, 1 and 2 times the mean squared distance."""
    if context.bandwidth is not None:
        function = make_kernel_function(kernel, context.bandwidth_ratios or (1.0,))
        return Formula(function, Term(1.0, kernel.scale / context.bandwidth**2))
    function = make_kernel_function(kernel, (1.0, 2**0.5, 2.0, 8**0.5, 4.0))
    return Formula(function, _make_scaled_term(context, 0, 8 * kernel.scale))


def _make_scaled_term(context: Context, power: float, scale: float) -> Term:
    """Returns m^power phi(scale r² / m) for the mean squared distance m, or 0 if all rows are equal."""
    m = context.mean_squared_distance
    return Term((m != 0) * m**power, scale / (m + (m == 0)))


# Exported programs store these names.
STATISTICS: dict[str, Statistic] = {
    "ni_cw": Statistic(functools.partial(_make_cramer_wold, dim_offset=0, is_index=True)),
    "ni_cw_exact": Statistic(functools.partial(_make_cramer_wold, dim_offset=None, is_index=True)),
    "cw_asymptotic": Statistic(functools.partial(_make_cramer_wold, dim_offset=-1.5, is_index=False)),
    "cw_exact": Statistic(functools.partial(_make_cramer_wold, dim_offset=None, is_index=False)),
    "sigreg": Statistic(_make_sigreg),
    "bhep": Statistic(_make_bhep),
    "bowman_foster": Statistic(_make_bhep),
    "mardia_skewness": Statistic(
        lambda _: Formula(INVERSE_SQRT._replace(diagonal=0), Term(1.0, 1.0)), task="skewness"
    ),
    "energy": Statistic(
        lambda context: Formula(NEGATIVE_DISTANCE, _make_scaled_term(context, 0.5, 1)),
        follows_data_scale=True,
    ),
    **{
        f"mmd_{name}": Statistic(functools.partial(_make_mmd, kernel), follows_data_scale=True)
        for name, kernel in KERNELS.items()
    },
}
