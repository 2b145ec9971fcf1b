"""Each statistic's kernel and coefficients, written from the definitions in docs/statistics.md."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .kernels import (
    Distance,
    Exponentials,
    Hypergeometric,
    InverseMultiquadrics,
    InverseSqrt,
    Kernel,
    Laplacians,
)

# s² over the mean squared distance, from the widest bandwidth to the narrowest.
DEFAULT_SQUARED_BANDWIDTHS = (2, 1, 1 / 2, 1 / 4, 1 / 8)


class Formula(NamedTuple):
    """constant + xx sum phi(x_i, x_j) + yy sum phi(y_i, y_j) + xy sum phi(x_i, y_j) + origin sum phi(x_i, 0).

    The sums include their diagonals. The last one multiplies the squared distance by `origin_scale`, and the
    others by `pair_scale`.
    """

    kernel: Kernel
    pair_scale: float
    xx: float
    yy: float = 0.0
    xy: float = 0.0
    origin_scale: float = 0.0
    origin: float = 0.0
    constant: float = 0.0
    rescales_inputs: bool = False  # whether x and y are first multiplied by compute_input_scale(x, y)


def compute_input_scale(x: Tensor, y: Tensor) -> Tensor:
    """Returns the factor that makes the mean squared distance between distinct pooled rows 1."""
    rows = torch.cat([x.detach(), y.detach()])
    return (len(rows) / 2 - 0.5) ** 0.5 / torch.linalg.vector_norm(rows.sub_(rows.mean(0)))


def compute_default_gamma(row_count: int) -> float:
    return (4 / (3 * row_count)) ** 0.4


def _create_two_sample_formula(
    kernel: Kernel, scale: float, amplitude: float, x: Tensor, y: Tensor
) -> Formula:
    n, m = len(x), len(y)
    return Formula(kernel, scale, xx=amplitude / n**2, yy=amplitude / m**2, xy=-2 * amplitude / (n * m))


def _create_cramer_wold_formula(
    x: Tensor,
    y: Tensor | None,
    profile: str,
    *,
    gamma: float,
    tau: float,
    factor: float,
    dim_offset: float = 0,
) -> Formula:
    """`tau` is the variance of the smoothed normal distribution. `dim_offset` applies to "asymptotic"."""
    kernel = Hypergeometric(x) if profile == "exact" else InverseSqrt()
    divisor = 2 * kernel.s_per_t if isinstance(kernel, Hypergeometric) else x.shape[1] + dim_offset
    scale, amplitude = 1 / (divisor * 2 * gamma), factor * (2 * gamma) ** -0.5
    if y is not None:
        return _create_two_sample_formula(kernel, scale, amplitude, x, y)
    return Formula(
        kernel,
        scale,
        xx=amplitude / len(x) ** 2,
        origin_scale=1 / (divisor * (gamma + tau)),
        origin=-2 * factor * (gamma + tau) ** -0.5 / len(x),
        constant=factor * (2 * tau) ** -0.5,
    )


def create_ni_cw_formula(x: Tensor, *, profile: str) -> Formula:
    return _create_cramer_wold_formula(x, None, profile, gamma=compute_default_gamma(len(x)), tau=1, factor=1)


def create_cw_distance_formula(x: Tensor, y: Tensor | None = None, *, profile: str) -> Formula:
    gamma = compute_default_gamma(len(x) if y is None else min(len(x), len(y)))
    return _create_cramer_wold_formula(
        x, y, profile, gamma=gamma, tau=1 + gamma, factor=(2 * math.pi) ** -0.5, dim_offset=-1.5
    )


def create_sigreg_formula(x: Tensor) -> Formula:
    factor = (2 * math.pi) ** 0.5 * len(x)
    return _create_cramer_wold_formula(x, None, "exact", gamma=0.5, tau=1.5, factor=factor)


def create_bhep_formula(x: Tensor, *, beta: float = 0.5) -> Formula:
    row_count, dim = x.shape
    return Formula(
        Exponentials(),
        -(beta**2) / 2,
        xx=1 / row_count**2,
        origin_scale=-(beta**2) / (2 + 2 * beta**2),
        origin=-2 * (1 + beta**2) ** (-dim / 2) / row_count,
        constant=(1 + 2 * beta**2) ** (-dim / 2),
    )


def create_bowman_foster_formula(x: Tensor) -> Formula:
    row_count, dim = x.shape
    return create_bhep_formula(x, beta=(row_count * (dim + 2) / 4) ** (1 / (dim + 4)) / 2**0.5)


def create_mmd_formula(x: Tensor, y: Tensor, *, kernel: str, bandwidth: float | None = None) -> Formula:
    squares = DEFAULT_SQUARED_BANDWIDTHS if bandwidth is None else (bandwidth**2,)
    rates = [squares[0] / square for square in squares]
    function, scale = {
        "gaussian": (Exponentials(rates), -0.5),
        "laplacian": (Laplacians([rate**0.5 for rate in rates]), 1.0),
        "imq": (InverseMultiquadrics(rates), 1.0),
    }[kernel]
    formula = _create_two_sample_formula(function, scale / squares[0], 1, x, y)
    return formula._replace(rescales_inputs=bandwidth is None)


def create_energy_distance_formula(x: Tensor, y: Tensor) -> Formula:
    return _create_two_sample_formula(Distance(), 1, -1, x, y)


_FORMULA_FACTORIES: dict[str, Callable[..., Formula]] = {
    "ni_cw": create_ni_cw_formula,
    "cw_distance": create_cw_distance_formula,
    "sigreg": create_sigreg_formula,
    "bhep": create_bhep_formula,
    "bowman_foster": create_bowman_foster_formula,
    "mmd": create_mmd_formula,
    "energy_distance": create_energy_distance_formula,
}


def get_formula_factory(name: str, **options: Any) -> Callable[..., Formula]:
    """Returns a function of the inputs. `name` and `options` are those of a function of cwkernels."""
    return functools.partial(_FORMULA_FACTORIES[name], **options)
