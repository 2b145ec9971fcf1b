"""Times the other normality statistics beside ni_cw and beside their fastest forms in plain torch."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import cwkernels

from .comparison import (
    NI_CW,
    TILED_BASELINES,
    Statistic,
    check_losses,
    create_checked_baselines,
    measure_losses,
    summarize_times,
)
from .report import SPEEDUP_COLUMNS, Row, create_option_parser, report_rows
from .timing import Loss, measure_interleaved

SHAPES = [(128, 8), (1000, 2), (1024, 32), (3000, 100)]
# Each has a statistic and its number of inputs.
CASES = {
    "cw_distance": (Statistic("cw_distance", profile="exact"), 1),
    "bhep": (Statistic("bhep"), 1),
    "bowman_foster": (Statistic("bowman_foster"), 1),
    "two samples": (Statistic("cw_distance", profile="exact"), 2),
    "two samples, asymptotic": (Statistic("cw_distance", profile="asymptotic"), 2),
}


def compute_skewness_by_gram(x: Tensor) -> Tensor:
    return (x @ x.T).pow(3).mean()


def compute_skewness_by_moments(x: Tensor) -> Tensor:
    return ((x[:, :, None] * x[:, None]).flatten(1).T @ x / len(x)).square().sum()


def add_whitening(loss: Loss) -> Loss:
    """Returns `loss` after the whitening that a user would write, in the input's dtype."""

    def compute_loss(x: Tensor) -> Tensor:
        centered = x - x.mean(0)
        factor = torch.linalg.cholesky(centered.T @ centered / len(x))
        return loss(torch.linalg.solve_triangular(factor.T, centered, upper=True, left=False))

    return compute_loss


def measure_case(name: str, loss: Loss, baselines: dict[str, Loss], inputs: list[Tensor], quick: bool) -> Row:
    losses = {"cwkernels": loss, **baselines, "ni_cw": lambda x, *_: NI_CW.loss(x)}
    seconds = measure_losses(losses, inputs, quick)
    return {
        "statistic": name,
        "n": inputs[0].shape[0],
        "d": inputs[0].shape[1],
        "time_over_ni_cw": seconds["cwkernels"] / seconds["ni_cw"],
        **summarize_times(seconds, baselines),
    }


def measure_statistics(quick: bool) -> Iterator[Row]:
    for shape in [(50, 8)] if quick else SHAPES:
        for name, (statistic, input_count) in CASES.items():
            inputs = list(torch.randn(input_count, *shape))
            baselines = create_checked_baselines(
                statistic, inputs, ["compiled_manual", *TILED_BASELINES], quick
            )
            yield measure_case(name, statistic.loss, baselines, inputs, quick)

        x = torch.randn(shape)
        baselines = create_checked_baselines(Statistic("bhep"), [x], TILED_BASELINES, quick)
        whitened_case = (
            functools.partial(cwkernels.bhep, whiten=True),
            {name: add_whitening(loss) for name, loss in baselines.items()},
        )
        skewness_case = (
            lambda x: cwkernels.mardia(x).skewness,
            {"eager_gram": compute_skewness_by_gram, "eager_moments": compute_skewness_by_moments},
        )
        for name, (loss, baselines) in ("bhep, whitened", whitened_case), ("mardia skewness", skewness_case):
            check_losses(baselines, "cwkernels", loss, x)
            yield measure_case(name, loss, baselines, [x], quick)


def measure_normality_tests(quick: bool) -> Iterator[Row]:
    import pingouin

    row_count, dim = 100 if quick else 5000, 10
    x = torch.randn(row_count, dim, dtype=torch.float64)
    beta = (row_count * (2 * dim + 1) / 4) ** (1 / (dim + 4)) / 2**0.5
    small_x, seeds = torch.randn(200, 10), itertools.count()
    run_cw_test = functools.partial(cwkernels.normality_test, statistic="cw")
    cases = {
        "Henze–Zirkler by bhep": (x, lambda x: len(x) * cwkernels.bhep(x, beta=beta, whiten=True)),
        "Henze–Zirkler in pingouin": (x, lambda x: pingouin.multivariate_normality(x.numpy())),
        "normality_test, new null": (
            small_x,
            lambda x: run_cw_test(x, generator=torch.Generator().manual_seed(next(seeds))),
        ),
        "normality_test, cached null": (small_x, run_cw_test),
    }
    calls = {name: functools.partial(function, rows) for name, (rows, function) in cases.items()}
    for name, seconds in measure_interleaved(calls, 0 if quick else 0.4).items():
        yield {"call": name, "n": len(cases[name][0]), "d": dim, "ms": 1e3 * seconds}


if __name__ == "__main__":
    options = create_option_parser(__doc__).parse_args()
    torch.manual_seed(0)
    columns = ["statistic", "n", "d", "time_over_ni_cw", *SPEEDUP_COLUMNS]
    report_rows(measure_statistics(options.quick), options.out / "statistics.csv", columns)
    report_rows(measure_normality_tests(options.quick), options.out / "normality_tests.csv")
