"""`normality_test`: checks the arguments, and runs the combined test or that of one statistic."""

import math
from typing import Any

import torch
from torch import Tensor

from .._precision import get_result_dtype
from .axes import factorize_sample
from .combined import Outcome, count_combined_operations, run_combined_test
from .dependence import check_independent_columns
from .inputs import Table, check_cost, check_draws, convert_input, draw_seed
from .progress import ProgressCallback, open_progress
from .result import NormalityResult
from .single_statistic import STATISTICS, count_operations, run_single_test

STATISTIC_NAMES = ("combined", *STATISTICS)


def _collect_outcomes(table: Table, outcomes: list[Outcome], hypothesis: str) -> NormalityResult:
    x = table.values
    dtype = get_result_dtype(x.dtype)
    outcomes = [
        outcome._replace(
            column=None if outcome.column is None else table.get_column_label(outcome.column),
            direction=None if outcome.direction is None else outcome.direction.to(dtype).to(x.device),
        )
        for outcome in outcomes
    ]
    if x.ndim == 2:
        return NormalityResult(hypothesis=hypothesis, **outcomes[0]._asdict())
    fields: dict[str, Any] = {name: [getattr(o, name) for o in outcomes] for name in Outcome._fields}
    for name in "statistic", "pvalue":
        fields[name] = torch.tensor(fields[name], dtype=dtype, device=x.device)
    fields["null_mean"] = (
        torch.tensor(fields["null_mean"], dtype=torch.float64, device="cpu").nanmean().item()
    )
    return NormalityResult(hypothesis=hypothesis, **fields)


def _whiten_finite_elements(batch: Tensor, is_finite: Tensor) -> Tensor:
    whitened = torch.full_like(batch, math.nan, dtype=get_result_dtype(batch.dtype))
    whitened[is_finite] = factorize_sample(batch[is_finite])[0].to(whitened.dtype).to(batch.device)
    return whitened


def normality_test(
    x: Any,
    *,
    statistic: str = "combined",
    whiten: bool = True,
    draws: int = 999,
    generator: torch.Generator | None = None,
    progress: ProgressCallback | bool = True,
) -> NormalityResult:
    """Tests whether the rows of `x` are independent draws from a normal distribution.

    Args:
        x: a tensor, array or DataFrame [N, D], or a batch [B, N, D] of samples that are each tested.
        statistic: "combined" looks at the Cramér–Wold distance, the tails, every column and every principal
            axis. "cw", "bhep", "bowman_foster", "mardia_skewness" and "mardia_kurtosis" use one statistic.
        whiten: test against any normal, which needs N > D + 1. Otherwise test against N(0, I).
        draws: normal samples to simulate. The smallest possible p-value is 1 / (draws + 1).
        generator: seeds the simulation. By default the seed is fixed, so calls repeat.
        progress: whether a long call shows its progress in a terminal, or a function that receives the
            completed fraction.
    """
    if torch.compiler.is_compiling():
        # It reads values, so there is nothing to gain from tracing it.
        return torch.compiler.disable(normality_test)(
            x, statistic=statistic, whiten=whiten, draws=draws, generator=generator, progress=progress
        )
    table, whiten, draws = convert_input(x), bool(whiten), check_draws(draws)
    if statistic not in STATISTIC_NAMES:
        raise ValueError(f"statistic must be one of {', '.join(STATISTIC_NAMES)}; got {statistic!r}")
    x = table.values
    row_count, dim = x.shape[-2:]
    if whiten and row_count <= dim + 1:
        raise ValueError(
            f"a whitened test needs at least D + 2 rows, got shape {list(x.shape)}; "
            "pass more rows, reduce the dimension, or use whiten=False"
        )
    batch = x.reshape(-1, row_count, dim)
    if statistic == "combined":
        check_cost(x, draws, count_combined_operations(batch, whiten, draws))
    else:
        check_cost(x, draws, count_operations(row_count, dim, statistic, whiten))
    seed, hypothesis = draw_seed(generator), "any normal" if whiten else "N(0, I)"
    is_finite = batch.isfinite().flatten(1).all(1)
    if whiten:
        check_independent_columns(table, is_finite)

    with open_progress(progress, "normality_test") as callback:
        if statistic == "combined":
            tested = iter(run_combined_test(batch[is_finite], whiten, draws, seed, callback))
            outcomes = [next(tested) if finite else Outcome() for finite in is_finite.tolist()]
            return _collect_outcomes(table, outcomes, hypothesis)
        sample = _whiten_finite_elements(batch, is_finite).view(x.shape) if whiten else x
        value, pvalue, null_mean = run_single_test(sample, statistic, whiten, draws, seed, callback)
    if x.ndim == 3:
        return NormalityResult(value, pvalue.to(value), null_mean, hypothesis)
    return NormalityResult(value.item(), pvalue.item(), null_mean, hypothesis)
