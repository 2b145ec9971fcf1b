"""The Monte Carlo test of one statistic, whose null distribution depends on the shape alone."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._precision import get_accumulation_dtype
from ..backends import get_plan
from ..backends.blocks import split_range
from ..formulas.arguments import Options
from ..formulas.reduction import make_static_reduction
from ..formulas.statistics import DEFAULT_BETA
from ..losses.classical import bhep, bowman_foster, compute_kurtosis, mardia
from ..losses.cramer_wold import cw_distance
from ..ops.whitening import whiten_rows
from .progress import ProgressCallback

STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "cw": cw_distance,
    "bhep": bhep,
    "bowman_foster": bowman_foster,
    "mardia_skewness": lambda x: mardia(x).skewness,
    "mardia_kurtosis": compute_kurtosis,
}
# Those that are pairwise reductions.
_REDUCTIONS = {
    "cw": Options("cw_exact"),
    "bhep": Options("bhep", DEFAULT_BETA),
    "bowman_foster": Options("bowman_foster"),
}
ELEMENTS_PER_CHUNK = 1 << 19


def compute_scores(x: Tensor, statistic: str) -> tuple[Tensor, float]:
    """Returns the part of the statistic that depends on the data, on the CPU in float64, and the constant.

    At high D the first is far below the rounding error of their sum.
    """
    if statistic not in _REDUCTIONS:
        return STATISTICS[statistic](x.to(get_accumulation_dtype(x.device))).cpu().double(), 0.0
    # The exponential profile underflows float32 from a few hundred dimensions.
    x = x.to(torch.float32 if statistic == "cw" else get_accumulation_dtype(x.device))
    row_count, dim = x.shape[-2:]
    whole = make_static_reduction(_REDUCTIONS[statistic], row_count, 0, dim, x.dtype is torch.float64)
    varying = whole._replace(coefficients=whole.coefficients._replace(constant=0.0), is_nonnegative=False)
    value = get_plan(varying, x, None, has_float64_value=True).run(varying, x, None, False, False)[0]
    return value.cpu().double(), whole.coefficients.constant


def count_operations(row_count: int, dim: int, statistic: str, whiten: bool) -> float:
    """Returns the cost of one draw, with rough allowances for float64, the profile and the generator."""
    per_row = {
        "cw": row_count * (dim + 40),
        "mardia_skewness": 6 * min(row_count, dim**2) * (dim + 40),
        "mardia_kurtosis": 0,
    }.get(statistic, 2 * row_count * (dim + 40))
    return row_count * (per_row + 2000 * dim + (10 * dim**2 if whiten else 0))


def simulate_samples(
    shape: tuple[int, int, int], whiten: bool, generator: torch.Generator, progress: ProgressCallback
) -> Iterator[tuple[slice, Tensor]]:
    """Yields chunks of normal samples [draws, N, D], each with its range of draws."""
    draws, row_count, dim = shape
    for chunk in split_range(0, draws, max(1, ELEMENTS_PER_CHUNK // (row_count * dim))):
        size = chunk.stop - chunk.start, row_count, dim
        normal = torch.randn(size, generator=generator, dtype=torch.float32, device=generator.device)
        yield chunk, whiten_rows(normal) if whiten else normal
        progress(chunk.stop / draws)


class _NullDistribution:
    """The sorted scores of normal samples, which are simulated on first use."""

    def __init__(
        self, shape: tuple[int, int, int], statistic: str, whiten: bool, seed: int, device: torch.device
    ) -> None:
        self.shape, self.statistic, self.whiten, self.seed, self.device = (
            shape,
            statistic,
            whiten,
            seed,
            device,
        )
        self.scores: Tensor | None = None

    def get_scores(self, progress: ProgressCallback) -> Tensor:
        if self.scores is None:
            generator = torch.Generator(self.device).manual_seed(self.seed)
            # One allocation: a small tensor kept from each chunk can stop malloc from reusing its memory.
            scores = torch.empty(self.shape[0], dtype=torch.float64, device="cpu")
            for chunk, samples in simulate_samples(self.shape, self.whiten, generator, progress):
                scores[chunk] = compute_scores(samples, self.statistic)[0]
            self.scores = scores.sort().values
        return self.scores


_get_null_distribution = functools.lru_cache(maxsize=32)(_NullDistribution)


def run_single_test(
    x: Tensor, statistic: str, whiten: bool, draws: int, seed: int, progress: ProgressCallback
) -> tuple[Tensor, Tensor, float]:
    """Returns the statistic, its p-value and its mean under the null. `x` is whitened if `whiten`."""
    row_count, dim = x.shape[-2:]
    observed, constant = compute_scores(x, statistic)
    distribution = _get_null_distribution((draws, row_count, dim), statistic, whiten, seed, x.device)
    null = distribution.get_scores(progress)
    if draws > 1 and null[0] == null[-1]:
        raise ValueError(
            f'{statistic} underflows at D = {dim} and cannot tell samples apart; use statistic="cw"'
        )
    pvalue = (1 + draws - torch.searchsorted(null, observed)).double() / (draws + 1)
    if statistic == "mardia_kurtosis":
        lower = (1 + torch.searchsorted(null, observed, right=True)).double() / (draws + 1)
        pvalue = (2 * torch.minimum(pvalue, lower)).clamp(max=1)
    pvalue = torch.where(x.isfinite().all(-1).all(-1).cpu() & ~observed.isnan(), pvalue, torch.nan)
    return STATISTICS[statistic](x), pvalue, null.mean().item() + constant
