"""Plots of the evidence behind a hypothesis test."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import scipy.stats
from matplotlib import rc_context
from matplotlib.figure import Figure
from torch import Tensor

from ..inference.axes import compute_normal_quantiles
from ..inference.result import NormalityResult, TwoSampleResult
from .numeric_file import NumericFile
from .output import OutputFile

_MAX_POINT_COUNT = 1000
_BIN_COUNT = 50


@contextmanager
def _create_subplots(output: OutputFile, title: str) -> Iterator[tuple[Any, Any]]:
    # A column's name may contain dollar signs.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 4.5), layout="constrained")
        figure.suptitle(title, wrap=True)
        yield tuple(figure.subplots(1, 2))
        with output.open_writer() as file:
            figure.savefig(file, format=output.path.suffix[1:].lower(), dpi=110)


def _plot_quantiles(axes: Any, expected: np.ndarray, actual: np.ndarray, x_label: str, y_label: str) -> None:
    axes.plot(expected[[0, -1]], expected[[0, -1]], color="gray", linewidth=1)
    axes.plot(expected, actual, ".", markersize=4)
    axes.set(xlabel=x_label, ylabel=y_label, title="Q-Q plot")


def save_normality_plot(output: OutputFile, x: Tensor, result: NormalityResult, axis_name: str) -> None:
    """Draws the projection on the worst axis against the normal distribution."""
    values = np.sort((x.double() @ result.direction.double()).numpy())
    is_standardized = result.hypothesis == "any normal"
    if is_standardized:
        values = scipy.stats.zscore(values / np.abs(values).max())
    quantiles = compute_normal_quantiles(len(values)).numpy()
    # Even steps along the normal quantiles keep every point of the tails.
    steps = np.linspace(quantiles[0], quantiles[-1], _MAX_POINT_COUNT)
    shown = np.unique(np.searchsorted(quantiles, steps).clip(max=len(values) - 1))
    label = "standardized value" if is_standardized else "value"
    with _create_subplots(output, f"p = {result.pvalue:.3g}. Worst axis: {axis_name}") as (left, right):
        _plot_quantiles(left, quantiles[shown], values[shown], "normal quantile", label)
        limits = min(values[0], -4), max(values[-1], 4)
        bin_count = min(2 * _BIN_COUNT, 10 + math.isqrt(len(values)))
        right.hist(values, bin_count, range=limits, density=True)
        grid = np.linspace(-4, 4, 200)
        right.plot(grid, scipy.stats.norm.pdf(grid), color="black", linewidth=1)
        right.set(xlabel=label, title="Histogram, and the normal density")


def save_two_sample_plot(output: OutputFile, x: NumericFile, y: NumericFile, result: TwoSampleResult) -> None:
    """Draws the permutations' statistics, and the column with the largest Kolmogorov–Smirnov distance."""
    x_values, y_values = x.values.double().numpy(), y.values.double().numpy()
    with np.errstate(all="ignore"):
        column = int(scipy.stats.ks_2samp(x_values, y_values, method="asymp").statistic.argmax())
    levels = np.linspace(0, 1, min(len(x_values), len(y_values), _MAX_POINT_COUNT))
    x_quantiles, y_quantiles = (np.quantile(values[:, column], levels) for values in (x_values, y_values))
    title = f"p = {result.pvalue:.3g}. The most different column is {x.describe_column(column)}"
    with _create_subplots(output, title) as (left, right):
        _plot_quantiles(left, x_quantiles, y_quantiles, x.path, y.path)
        right.hist(result.null_distribution.double().numpy(), _BIN_COUNT, label="permutations")
        right.axvline(result.statistic, color="black", label="observed")
        right.set(xlabel="statistic", title="Null distribution")
        right.legend()
