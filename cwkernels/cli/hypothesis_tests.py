"""The commands that run a hypothesis test. A command's docstring is its help text."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..inference.dependence import DependentColumnsError
from ..inference.inputs import Table
from ..inference.normality import normality_test
from ..inference.progress import DELAY_SECONDS, ProgressCallback
from ..inference.result import NormalityResult
from ..inference.two_sample import match_columns, two_sample_test
from .commands import pop_read_options
from .numeric_file import NumericFile, read_numeric_file
from .output import OutputFile, print_values

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_LISTED_COEFFICIENT_COUNT = 3
# Python arguments in the library's error messages, and their flags.
_FLAGS = {
    "whiten=False": "--no-whiten to test for N(0, I)",
    "draws=": "--draws ",
    'statistic="(\\w+)"': r"--statistic \1",
    'kernel="(\\w+)"': r"--kernel \1",
    "omit bandwidth": "omit --bandwidth",
    "drop or rename those, or pass arrays.*": "rename those, or leave them out with --ignore",
}


@contextmanager
def _open_test(label: str, quiet: bool) -> Iterator[ProgressCallback]:
    """Yields the callback of a progress bar for terminals, and rewrites error messages to name flags."""
    from tqdm import tqdm

    bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(
        total=1000, desc=label, bar_format=bar_format, delay=DELAY_SECONDS, leave=False, disable=quiet or None
    ) as bar:
        try:
            yield lambda fraction: bar.update(int(1000 * fraction) - bar.n)
        except DependentColumnsError:
            raise
        except ValueError as error:
            message = str(error)
            for argument, flag in _FLAGS.items():
                message = re.sub(argument, flag, message)
            raise ValueError(message) from None


def _check_plot_path(plot: Path | None, force: bool) -> OutputFile | None:
    return None if plot is None else OutputFile.from_options(plot, plot, _PLOT_SUFFIXES, force, flag="--plot")


def _describe_axis(result: NormalityResult, data: NumericFile) -> str:
    """Returns the worst axis as a column, or by the columns that contribute most to it."""
    if result.column is not None:
        is_plain = int(result.direction.count_nonzero()) == 1
        return data.describe_column(result.column) + ("" if is_plain else ", whitened")
    contributions = result.direction.abs() * (data.values - data.values.mean(0)).abs().mean(0)
    largest = contributions.topk(min(_LISTED_COEFFICIENT_COUNT, len(contributions))).indices.tolist()
    return f"a principal axis, led by {', '.join(map(data.describe_column, largest))}"


def run_normality_test(
    file: str,
    seed: int = 0,
    as_json: bool = False,
    plot: Path | None = None,
    force: bool = False,
    quiet: bool = False,
    **options: Any,
) -> None:
    """Test whether the rows of a table or array come from a multivariate normal distribution."""
    if plot and options.get("statistic", "combined") != "combined":
        raise ValueError("--plot draws the worst axis, which only the combined test finds: omit --statistic")
    output, data = _check_plot_path(plot, force), read_numeric_file(file, pop_read_options(options))
    x, generator = data.values, torch.Generator().manual_seed(seed)
    try:
        with _open_test("normality", quiet) as progress:
            result = normality_test(x, generator=generator, progress=progress, **options)
    except DependentColumnsError as error:
        raise ValueError(data.describe_dependence(error)) from None
    numbers = {name: float(getattr(result, name)) for name in ("statistic", "pvalue", "null_mean")}
    if not all(map(math.isfinite, numbers.values())):
        raise ValueError(
            f"{file} has values up to {float(x.abs().max()):.3g}, which overflow a test for N(0, I): "
            "standardize them, or drop --no-whiten"
        )
    values = {"hypothesis": result.hypothesis, "rows": len(x), "columns": x.shape[1], **numbers}
    if result.part is not None:
        values |= {"part": result.part, "worst_axis": _describe_axis(result, data)}
        if result.row is not None:
            values["outlier_row"] = result.row + 1
        if as_json:
            values |= {"part_pvalues": result.part_pvalues, "direction": result.direction.tolist()}
    if output:
        from .evidence_plots import save_normality_plot

        save_normality_plot(output, x, result, str(values["worst_axis"]))
    print_values(values, as_json)


def run_two_sample_test(
    x_file: str,
    y_file: str,
    seed: int = 0,
    as_json: bool = False,
    plot: Path | None = None,
    force: bool = False,
    quiet: bool = False,
    **options: Any,
) -> None:
    """Test whether the rows of two tables or arrays come from the same distribution."""
    output, read_options = _check_plot_path(plot, force), pop_read_options(options)
    x_data, y_data = (read_numeric_file(file, read_options) for file in (x_file, y_file))
    x, generator = x_data.values, torch.Generator().manual_seed(seed)
    with _open_test("two-sample", quiet) as progress:
        y = match_columns(*(Table(data.values, data.get_column_names()) for data in (x_data, y_data)))
        result = two_sample_test(x, y, generator=generator, progress=progress, **options)
    if output:
        from .evidence_plots import save_two_sample_plot

        save_two_sample_plot(output, x_data, y_data._replace(values=y), result)
    sizes = {"x_rows": len(x), "y_rows": len(y), "columns": x.shape[1]}
    numbers = {"statistic": result.statistic, "pvalue": result.pvalue}
    print_values({"hypothesis": "same distribution", **sizes, **numbers}, as_json)
