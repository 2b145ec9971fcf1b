"""The classical statistics of multivariate normality: BHEP, Bowman–Foster and Mardia's."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._precision import get_result_dtype
from ..formulas.arguments import Arguments, check_input, check_number, make_arguments
from ..formulas.statistics import DEFAULT_BETA
from ..ops.autograd import evaluate_locally
from ..ops.ranks import evaluate_statistic, gather_input
from ..ops.schemas import register_composite
from ..ops.whitening import whiten_rows

if TYPE_CHECKING:
    from ..ops.ranks import Group

# beta is squared, so this keeps its square inside BANDWIDTH_RANGE.
_BETA_RANGE = (1e-6, 1e6)


def _whiten_input(arguments: Arguments) -> Arguments:
    if torch.compiler.is_compiling():
        # The row count may depend on data, and tracing a triangular solve must know that it is not 0 or 1.
        torch.sym_constrain_range(arguments.x.shape[-2], min=2)
    return arguments._replace(x=whiten_rows(arguments.x))


def _evaluate_bhep(
    statistic: str, x: Tensor, beta: float | None, whiten: bool, group: Group | None
) -> Tensor:
    def check_arguments() -> Arguments:
        check_input(x)
        bandwidth = check_number(beta, "beta", _BETA_RANGE) if statistic == "bhep" else None
        return make_arguments(statistic, x, bandwidth=bandwidth)

    if whiten:
        return evaluate_locally(_whiten_input(gather_input(check_arguments, x, group)))
    return evaluate_statistic(check_arguments, x, group)


def bhep(
    x: Tensor, *, beta: float = DEFAULT_BETA, whiten: bool = False, group: Group | None = None
) -> Tensor:
    """The BHEP statistic: a weighted distance between the characteristic functions of `x` and of N(0, I).

    Args:
        x: [N, D], or a batch [B, N, D].
        beta: the width of the weight. At high D the gradient vanishes unless beta is near D^(-1/2).
        whiten: center `x` and give it unit covariance first, to compare it with any normal. Needs N > D.
        group: as in `ni_cw`.
    """
    return _evaluate_bhep("bhep", x, beta, whiten, group)


def bowman_foster(x: Tensor, *, whiten: bool = False, group: Group | None = None) -> Tensor:
    """`bhep` at beta = (N (D + 2) / 4)^(1 / (D + 4)) / sqrt(2), the optimal bandwidth for normal data."""
    return _evaluate_bhep("bowman_foster", x, None, whiten, group)


class Mardia(NamedTuple):
    skewness: Tensor
    kurtosis: Tensor


def compute_kurtosis(x: Tensor) -> Tensor:
    return x.to(get_result_dtype(x.dtype)).square().sum(-1).square().mean(-1)


def mardia(x: Tensor, *, whiten: bool = False, group: Group | None = None) -> Mardia:
    """Mardia's skewness, mean (x_i . x_j)³, and kurtosis, mean |x_i|⁴. The arguments are as in `bhep`.

    Under N(0, I) and without whitening their means are D (D + 2) (D + 4) / N and D (D + 2).
    """

    def check_arguments() -> Arguments:
        check_input(x)
        return make_arguments("mardia_skewness", x)

    arguments = gather_input(check_arguments, x, group)
    if whiten:
        arguments = _whiten_input(arguments)
    return Mardia(evaluate_locally(arguments), compute_kurtosis(arguments.x))


register_composite("bhep", bhep)
register_composite("bowman_foster", bowman_foster)
