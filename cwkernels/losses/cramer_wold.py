"""The Cramér–Wold family: the normality index, the distance and SIGReg."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from torch import Tensor

from ..formulas.arguments import Arguments, check_bandwidth, check_input, make_arguments
from ..formulas.statistics import silverman_gamma
from ..ops.ranks import evaluate_statistic
from ..ops.schemas import register_composite

if TYPE_CHECKING:
    from ..ops.ranks import Group

# With fewer columns, the asymptotic profile is not least at the normal distribution.
MIN_ASYMPTOTIC_DIM = 20


def check_profile(profile: str) -> None:
    if profile not in ("exact", "asymptotic"):
        raise ValueError(f'profile must be "exact" or "asymptotic", got {profile!r}')


def ni_cw(
    x: Tensor,
    *,
    gamma: float | Tensor | None = None,
    profile: str | None = None,
    weights: Tensor | None = None,
    group: Group | None = None,
) -> Tensor:
    """The Cramér–Wold normality index NI_CW: near zero when the rows of `x` look like draws from N(0, I).

    Args:
        x: [N, D], or a batch [B, N, D].
        gamma: the smoothing variance, a float or a 0-d tensor. By default `silverman_gamma(N)`.
        profile: "exact", or its closed-form approximation "asymptotic". By default exact below D = 20.
        weights: [N] or [B, N], nonnegative numbers or a boolean mask. A row of weight 0 may hold NaN.
        group: a process group, or "world". Every rank must call, and gets the index of all ranks' rows.
    """

    def check_arguments() -> Arguments:
        check_input(x)
        if profile is not None:
            check_profile(profile)
        is_exact = x.shape[-1] < MIN_ASYMPTOTIC_DIM if profile is None else profile == "exact"
        bandwidth = gamma if gamma is None else check_bandwidth(gamma, "gamma", x)
        return make_arguments("ni_cw_exact" if is_exact else "ni_cw", x, None, bandwidth, weights)

    return evaluate_statistic(check_arguments, x, group)


def cw_distance(
    x: Tensor,
    y: Tensor | None = None,
    *,
    gamma: float | Tensor | None = None,
    profile: str = "exact",
    weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    group: Group | None = None,
) -> Tensor:
    """The squared Cramér–Wold distance from `x` to N(0, I), or to a second sample `y`.

    Args:
        x: [N, D], or a batch [B, N, D].
        y: [M, D], or a batch [B, M, D].
        gamma: the smoothing variance, a float or a 0-d tensor. By default `silverman_gamma(min(N, M))`.
        profile: "exact", right at every D, or "asymptotic", the approximation that cw-torch computes.
        weights, y_weights, group: as in `ni_cw`.
    """

    def check_arguments() -> Arguments:
        check_input(x)
        check_profile(profile)
        if profile == "asymptotic" and x.shape[-1] == 1:
            raise ValueError(
                f'the asymptotic profile needs D >= 2, got shape {list(x.shape)}; use profile="exact"'
            )
        return make_arguments(f"cw_{profile}", x, y, check_bandwidth(gamma, "gamma", x), weights, y_weights)

    return evaluate_statistic(check_arguments, x, group)


def sigreg(x: Tensor, *, weights: Tensor | None = None, group: Group | None = None) -> Tensor:
    """LeJEPA's SIGReg in the limit of infinitely many slices, on the same scale.

    It equals 2 pi N cw_distance(x, gamma=0.5). The arguments are as in `ni_cw`.
    """

    def check_arguments() -> Arguments:
        check_input(x)
        return make_arguments("sigreg", x, x_weights=weights)

    return evaluate_statistic(check_arguments, x, group)


def cw_null_mean(n: int, *, gamma: float | None = None) -> float:
    """The mean of `cw_distance(x)` when `x` is `n` draws from N(0, I). It is the same at every D."""
    default = silverman_gamma(n)
    variance = float(check_bandwidth(gamma, "gamma") or default)
    return ((2 * variance) ** -0.5 - (2 + 2 * variance) ** -0.5) / (math.sqrt(2 * math.pi) * n)


register_composite("ni_cw.profile", ni_cw)
register_composite("ni_cw", functools.partial(ni_cw, profile="asymptotic"))
register_composite("cw_distance", cw_distance)
register_composite("sigreg", sigreg)
