"""Times mmd and energy_distance beside geomloss and plain torch, and five bandwidths beside one."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import cwkernels

from .baselines.formulas import DEFAULT_SQUARED_BANDWIDTHS
from .comparison import TILED_BASELINES, Statistic, create_checked_baselines, measure_losses, summarize_times
from .report import SPEEDUP_COLUMNS, Row, create_option_parser, parse_shape, report_rows

KERNELS = ("gaussian", "laplacian", "imq")
SHAPES = [(200, 24), (1000, 64), (2000, 256)]
BANDWIDTH_SHAPES = [(256, 64), (2048, 64)]
TORCH_BASELINES = ["eager_gram", "eager_cdist", "compiled", "manual", "compiled_manual", *TILED_BASELINES]
# These forms lose to the manual gradient on larger inputs, where they take long to compile or to run.
MAX_ROW_COUNTS = {"compiled": 256, "eager_gram": 1024, "eager_cdist": 1024}


def draw_inputs(row_count: int, dim: int) -> list[Tensor]:
    return [torch.randn(row_count, dim), torch.randn(row_count, dim) + 0.1]


def list_statistics(dim: int) -> Iterator[tuple[str, int | None, Statistic]]:
    """Yields a label, the number of bandwidths and the statistic."""
    for kernel in KERNELS:
        yield f"mmd, {kernel}", 1, Statistic("mmd", kernel=kernel, bandwidth=dim**0.5)
        yield f"mmd, {kernel}", len(DEFAULT_SQUARED_BANDWIDTHS), Statistic("mmd", kernel=kernel)
    yield "energy_distance", None, Statistic("energy_distance")


def measure_baselines(shapes: list[tuple[int, int]], quick: bool) -> Iterator[Row]:
    for row_count, dim in shapes:
        inputs = draw_inputs(row_count, dim)
        names = [
            name
            for name in [*TORCH_BASELINES, "geomloss"]
            if row_count <= MAX_ROW_COUNTS.get(name, row_count)
        ]
        for label, bandwidth_count, statistic in list_statistics(dim):
            losses = {
                "cwkernels": statistic.loss,
                **create_checked_baselines(statistic, inputs, names, quick),
            }
            seconds = measure_losses(losses, inputs, quick)
            yield {
                "statistic": label,
                "bandwidths": bandwidth_count,
                "n": row_count,
                "d": dim,
                **summarize_times(seconds, TORCH_BASELINES),
                "geomloss_ms": 1e3 * seconds["geomloss"],
                "geomloss_speedup": seconds["geomloss"] / seconds["cwkernels"],
            }


def measure_bandwidths(quick: bool) -> Iterator[Row]:
    for row_count, dim in [(60, 8)] if quick else BANDWIDTH_SHAPES:
        inputs = draw_inputs(row_count, dim)
        bandwidths = {
            "one": dim**0.5,
            "default": None,
            # No ratio between these lets a kernel replace an exponential by a square.
            "unrelated": [factor * dim**0.5 for factor in (0.4, 0.7, 1.0, 1.3, 2.3)],
        }
        for kernel in KERNELS:
            losses = {
                name: functools.partial(cwkernels.mmd, kernel=kernel, bandwidth=bandwidth)
                for name, bandwidth in bandwidths.items()
            }
            seconds = measure_losses(losses, inputs, quick)
            yield {
                "kernel": kernel,
                "n": row_count,
                "d": dim,
                "one_bandwidth_ms": 1e3 * seconds["one"],
                "default_time_ratio": seconds["default"] / seconds["one"],
                "unrelated_time_ratio": seconds["unrelated"] / seconds["one"],
            }


if __name__ == "__main__":
    parser = create_option_parser(__doc__)
    parser.add_argument("--shapes", type=parse_shape, nargs="+", metavar="NxD", help="for the baselines")
    options = parser.parse_args()
    shapes = options.shapes or ([(60, 8)] if options.quick else SHAPES)
    torch.manual_seed(0)
    report_rows(measure_bandwidths(options.quick), options.out / "bandwidths.csv")
    columns = ["statistic", "bandwidths", "n", "d", *SPEEDUP_COLUMNS, "geomloss_speedup"]
    report_rows(measure_baselines(shapes, options.quick), options.out / "two_sample.csv", columns)
