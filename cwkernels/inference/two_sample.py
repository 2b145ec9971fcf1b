"""A permutation test of whether two samples come from the same distribution."""

import collections
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._precision import concatenate_rows, get_accumulation_dtype, get_result_dtype
from ..backends.blocks import split_range
from ..backends.quadratic_forms import sum_quadratic_forms
from ..formulas.arguments import Arguments, check_sizes, make_arguments
from ..formulas.radial_functions import KERNELS
from ..formulas.reduction import make_reduction
from ..losses.two_sample import Bandwidth, split_bandwidths
from .inputs import Table, check_cost, check_draws, convert_input, draw_seed, format_labels
from .progress import ProgressCallback, map_progress, open_progress
from .result import TwoSampleResult

KERNEL_NAMES = (*KERNELS, "energy")

_TRIMMED_FRACTION = 0.01
_MAX_STANDARD_SCORE = 8
_MAX_ASSIGNMENTS_PER_PASS = 2048
_KEYS_PER_CHUNK = 1 << 16
# Forms this close, relative to their typical magnitude, differ by rounding alone and count as ties.
_TIE_TOLERANCE = 1e-5
# Scaled coordinates are clamped to this, so that squared distances fit in float32.
_MAX_COORDINATE = 1e15


def match_columns(x: Table, y: Table) -> Tensor:
    """Returns the values of `y`, in the column order of `x` if both have names."""
    x_names, y_names = x.column_names, y.column_names
    if x_names is None or y_names is None or x_names == y_names:
        return y.values
    x_counts, y_counts = collections.Counter(x_names), collections.Counter(y_names)
    unmatched = [name for name in x_counts | y_counts if (x_counts[name], y_counts[name]) != (1, 1)]
    if unmatched:
        raise ValueError(
            f"x and y must have the same columns, each once, but differ in {format_labels(unmatched)}; "
            "drop or rename those, or pass arrays to match the columns by position"
        )
    indices = {name: index for index, name in enumerate(y_names)}
    return y.values[:, [indices[name] for name in x_names]]


def standardize_columns(rows: Tensor) -> Tensor:
    """Gives each column mean 0 and variance 1 after winsorizing, and clamps the result.

    So neither a column's unit nor one far cell sets the bandwidth. Rows are all treated alike, which keeps
    the permutation test exact.
    """
    columns = rows.mT.to(
        get_accumulation_dtype(rows.device), copy=True, memory_format=torch.contiguous_format
    )
    rank = min(math.ceil(_TRIMMED_FRACTION * len(rows)) + 1, max(1, len(rows) // 4))
    low, high = (columns.topk(rank, largest=largest).values for largest in (False, True))
    # A column that is constant except in its tails, such as a rare flag, is not winsorized.
    is_constant = low[:, -1:] == high[:, -1:]
    low, high = (torch.where(is_constant, tail[:, :1], tail[:, -1:]) for tail in (low, high))
    half_range = (high / 2 - low / 2).masked_fill(low == high, 1)
    columns.sub_(low / 2 + high / 2).div_(half_range)
    winsorized = columns.clamp(-1, 1)
    mean = winsorized.mean(1, keepdim=True)
    std = winsorized.sub_(mean).norm(dim=1, keepdim=True) / math.sqrt(len(rows))
    columns.sub_(mean).div_(std.masked_fill(std == 0, 1))
    return columns.clamp_(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE).mT


def _draw_assignments(count: int, row_count: int, x_row_count: int, generator: np.random.Generator) -> Tensor:
    """Returns [count, N]: independent, uniformly random choices of the rows that form x."""
    assignments = np.empty((count, row_count), dtype=bool)
    for chunk in split_range(0, count, max(1, _KEYS_PER_CHUNK // row_count)):
        # The rows with the smallest random keys, which takes half the time of a shuffle. A tie is redrawn.
        pending = np.arange(chunk.start, chunk.stop)
        while len(pending):
            keys = generator.bit_generator.random_raw((len(pending), (row_count + 1) // 2)).view(np.int32)
            keys = keys[:, :row_count]
            smallest = np.partition(keys, x_row_count, axis=1)
            assignments[pending] = keys < smallest[:, x_row_count, None]
            pending = pending[smallest[:, :x_row_count].max(1) == smallest[:, x_row_count]]
    return torch.from_numpy(assignments)


def _test_element(
    arguments: Arguments, standardize: bool, draws: int, seed: int, progress: ProgressCallback
) -> tuple[Tensor, float]:
    """Returns the statistics of the observed assignment and then of the draws, and the p-value."""
    rows, x_row_count = concatenate_rows(arguments.x, arguments.y), len(arguments.x)
    row_count = len(rows)
    if not rows.isfinite().all():
        return torch.full((1 + draws,), math.nan, dtype=torch.float64, device="cpu"), math.nan
    rows = standardize_columns(rows) if standardize else rows.to(get_accumulation_dtype(rows.device))
    x, y = rows.tensor_split([x_row_count])
    reduction = make_reduction(arguments._replace(x=x, y=y), is_float64=False)
    scale, xx = float(reduction.coefficients.pair_scale), float(reduction.coefficients.xx)

    # In a random order, the observed assignment has the same rounding errors as any other.
    generator = np.random.default_rng(seed)
    order = torch.from_numpy(generator.permutation(row_count))
    rows = rows[order.to(rows.device)]
    center = rows[:64].median(0).values
    rows = rows.sub_(center).mul_(math.sqrt(scale)).clamp_(-_MAX_COORDINATE, _MAX_COORDINATE)
    forms = torch.empty(1 + draws, dtype=torch.float64, device="cpu")
    passes = split_range(0, 1 + draws, _MAX_ASSIGNMENTS_PER_PASS)
    for index, chunk in enumerate(passes):
        assignments = _draw_assignments(chunk.stop - chunk.start, row_count, x_row_count, generator)
        if index == 0:
            assignments[0] = order < x_row_count
        callback = map_progress(progress, index, len(passes))
        forms[chunk] = sum_quadratic_forms(rows, assignments, reduction.function, callback)

    threshold = forms[0] - _TIE_TOLERANCE * forms.abs().mean()
    pvalue = math.nan if threshold.isnan() else int((forms >= threshold).sum()) / (1 + draws)
    # A row of x has the weight 1 - x_row_count / N in the forms, and 1 / x_row_count in the statistic.
    statistics = forms * xx / (1 - x_row_count / row_count) ** 2 + float(reduction.coefficients.constant)
    return statistics.clamp(min=0), pvalue


def two_sample_test(
    x: Any,
    y: Any,
    *,
    kernel: str = "gaussian",
    bandwidth: Bandwidth = None,
    standardize: bool | None = None,
    draws: int = 999,
    generator: torch.Generator | None = None,
    progress: ProgressCallback | bool = True,
) -> TwoSampleResult:
    """Tests whether the rows of `x` and `y` are independent draws from the same distribution.

    Args:
        x: a tensor, array or DataFrame [N, D], or a batch [B, N, D] of samples that are each tested.
        y: [M, D] or [B, M, D]. The columns of two DataFrames are matched by name.
        kernel: "gaussian", "laplacian" or "imq" for the statistic `mmd`, or "energy" for `energy_distance`.
        bandwidth: as in `mmd`.
        standardize: give the pooled columns a common scale first, and clamp far cells. By default this is
            done unless `bandwidth` is given.
        draws: random permutations. The smallest possible p-value is 1 / (draws + 1).
        generator, progress: as in `normality_test`.
    """
    if torch.compiler.is_compiling():
        # It reads values, so there is nothing to gain from tracing it.
        options = {"kernel": kernel, "bandwidth": bandwidth, "standardize": standardize, "draws": draws}
        return torch.compiler.disable(two_sample_test)(
            x, y, generator=generator, progress=progress, **options
        )
    x_table, y_table, draws = convert_input(x), convert_input(y, "y"), check_draws(draws)
    if kernel not in KERNEL_NAMES:
        raise ValueError(f"kernel must be one of {', '.join(KERNEL_NAMES)}; got {kernel!r}")
    if kernel == "energy" and bandwidth is not None:
        raise ValueError('kernel="energy" has no bandwidth; omit bandwidth, or choose another kernel')
    narrowest, ratios = split_bandwidths(bandwidth.cpu() if isinstance(bandwidth, Tensor) else bandwidth)
    statistic = "energy" if kernel == "energy" else f"mmd_{kernel}"
    y_values = match_columns(x_table, y_table)
    arguments = make_arguments(statistic, x_table.values, y_values, narrowest, bandwidth_ratios=ratios)
    check_sizes(arguments)
    x, y = arguments[:2]
    x_batch, y_batch = (rows.reshape(-1, *rows.shape[-2:]) for rows in (x, y))
    row_count = x.shape[-2] + y.shape[-2]
    pair_count = len(x_batch) * row_count**2 / 2
    distance_cost = pair_count * (3 * x.shape[-1] + 100)
    cost_per_draw = (
        pair_count * 0.6 + len(x_batch) * row_count * 2000 + distance_cost / _MAX_ASSIGNMENTS_PER_PASS
    )
    check_cost(x, draws, cost_per_draw, distance_cost)
    seed, standardize = draw_seed(generator), bandwidth is None if standardize is None else bool(standardize)

    statistics = torch.empty(len(x_batch), 1 + draws, dtype=torch.float64, device="cpu")
    pvalues = torch.empty(len(x_batch), dtype=torch.float64, device="cpu")
    with open_progress(progress, "two_sample_test") as callback:
        for index in range(len(x_batch)):
            element = arguments._replace(x=x_batch[index], y=y_batch[index])
            element_progress = map_progress(callback, index, len(x_batch))
            statistics[index], pvalues[index] = _test_element(
                element, standardize, draws, seed, element_progress
            )
    converted = statistics.to(get_result_dtype(x.dtype)).to(x.device)
    if x.ndim == 2:
        return TwoSampleResult(converted[0, 0].item(), pvalues.item(), converted[0, 1:])
    return TwoSampleResult(converted[:, 0], pvalues.to(converted.dtype).to(x.device), converted[:, 1:])
