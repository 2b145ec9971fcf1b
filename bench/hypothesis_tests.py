"""Measures the level, power and time of the hypothesis tests, beside other implementations."""

import functools
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

import cwkernels

from .report import Row, create_option_parser, report_rows

LEVEL = 0.05
DRAWS = 999
# Samples of one batch share their simulated null, so each batch gets another seed.
BATCH_SIZE = 20
# Beyond this many rows, Henze–Zirkler's N x N matrices do not fit in memory and statistic="cw" is refused.
MAX_QUADRATIC_ROW_COUNT = 20_000


def rotate_rows(x: Tensor) -> Tensor:
    return x @ torch.linalg.qr(torch.randn(x.shape[1], x.shape[1]))[0]


def replace_column(x: Tensor, column: Tensor) -> Tensor:
    return torch.cat([column[:, None].float(), x[:, 1:]], 1)


def make_clusters(x: Tensor, distance: float = 10) -> Tensor:
    return replace_column(x, x[:, 0] + distance * (torch.arange(len(x)) % 2))


def make_student(x: Tensor, degrees: int = 30) -> Tensor:
    return x / torch.randn(len(x), degrees).square().mean(1, keepdim=True).sqrt()


# Each maps standard normal rows to the named data.
NORMAL_DATA: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda x: x,
    "correlated normal": lambda x: rotate_rows(x * torch.logspace(0, 1.5, x.shape[1])) + 3,
}
OTHER_DATA: dict[str, Callable[[Tensor], Tensor]] = {
    "two clusters": make_clusters,
    "two clusters, rotated": lambda x: rotate_rows(make_clusters(x)),
    "close clusters, rotated": lambda x: rotate_rows(make_clusters(x, 4)),
    "one lognormal column": lambda x: replace_column(x, x[:, 0].exp()),
    "one slightly skewed column": lambda x: replace_column(x, (0.2 * x[:, 0]).exp()),
    "one column of dice": lambda x: replace_column(x, torch.randint(6, (len(x),))),
    "coin flips": torch.sign,
    "cube": torch.special.ndtr,
    "sphere": torch.nn.functional.normalize,
    "t(30)": make_student,
}


def make_generator() -> torch.Generator:
    return torch.Generator().manual_seed(int(torch.randint(1 << 62, ())))


def run_normality_test(batch: Tensor, statistic: str) -> list[float]:
    result = cwkernels.normality_test(batch, statistic=statistic, generator=make_generator(), progress=False)
    return result.pvalue.double().round(decimals=6).tolist()


def run_henze_zirkler(batch: Tensor) -> list[float]:
    import pingouin

    with np.errstate(all="ignore"):
        return [pingouin.multivariate_normality(x).pval for x in batch.double().numpy()]


def run_shapiro_holm(batch: Tensor) -> list[float]:
    """Returns the least Holm-adjusted p-value over the columns, which is D times the least p-value."""
    import scipy.stats

    pvalues = scipy.stats.shapiro(batch.double().numpy(), axis=1).pvalue
    return np.minimum(1, batch.shape[2] * pvalues.min(1)).tolist()


NORMALITY_TESTS: dict[str, Callable[[Tensor], list[float]]] = {
    "combined": functools.partial(run_normality_test, statistic="combined"),
    "cw": functools.partial(run_normality_test, statistic="cw"),
    "henze_zirkler": run_henze_zirkler,
    "shapiro_holm": run_shapiro_holm,
}


def measure_normality_power(quick: bool) -> Iterator[Row]:
    cases = [(name, 300, 40, 500 if name in NORMAL_DATA else 100) for name in NORMAL_DATA | OTHER_DATA]
    cases += [("correlated normal", 4096, 3, 200)]
    for name, row_count, dim, repetitions in [("cube", 30, 2, 1)] if quick else cases:
        make_data, counts = (NORMAL_DATA | OTHER_DATA)[name], dict.fromkeys(NORMALITY_TESTS, 0)
        # At large N the combined test simulates anew for each sample, and the other tests are slow.
        tests = NORMALITY_TESTS if row_count < 1000 else {"combined": NORMALITY_TESTS["combined"]}
        batch_size = min(repetitions, BATCH_SIZE if row_count < 1000 else 1)
        for _ in range(repetitions // batch_size):
            batch = torch.stack([make_data(torch.randn(row_count, dim)) for _ in range(batch_size)])
            for test_name, run_test in tests.items():
                counts[test_name] += sum(pvalue <= LEVEL for pvalue in run_test(batch))
        rates = {test: count / repetitions if test in tests else None for test, count in counts.items()}
        measure = "level" if name in NORMAL_DATA else "power"
        yield {
            "measure": measure,
            "data": name,
            "n": row_count,
            "d": dim,
            "repetitions": repetitions,
            **rates,
        }


def shift_column(x: Tensor, amount: float) -> Tensor:
    return replace_column(x, x[:, 0] + amount)


UNITS = torch.logspace(0, 4, 10)
# Each maps standard normal samples of 200 and 50 rows in 10 columns to the named pair.
SAMPLE_PAIRS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "same normal": lambda x, y: (x, y),
    "same two flags": lambda x, y: (x[:, :2].gt(1).float(), y[:, :2].gt(1).float()),
    "one column shifted": lambda x, y: (x, shift_column(y, 0.7)),
    "the same, mixed units": lambda x, y: (x * UNITS, shift_column(y, 0.7) * UNITS),
    "the same, one cell of 1e9": lambda x, y: (
        replace_column(x.flip(1), x[:, -1].index_fill(0, torch.tensor(0), 1e9)).flip(1),
        shift_column(y, 0.7),
    ),
    "scaled by 1.2": lambda x, y: (x, 1.2 * y),
}


def measure_two_sample_power(quick: bool) -> Iterator[Row]:
    options = {"default": {}, "energy": {"kernel": "energy"}, "unstandardized": {"standardize": False}}
    for name, make_pair in SAMPLE_PAIRS.items():
        repetitions, counts = (
            1 if quick else 2000 if name.startswith("same") else 400,
            dict.fromkeys(options, 0),
        )
        for _ in range(repetitions):
            x, y = make_pair(torch.randn(200, 10), torch.randn(50, 10))
            for key, settings in options.items():
                counts[key] += (
                    cwkernels.two_sample_test(x, y, generator=make_generator(), **settings).pvalue <= LEVEL
                )
        yield {
            "data": name,
            "repetitions": repetitions,
            **{key: n / repetitions for key, n in counts.items()},
        }


def measure_seconds(call: Callable[[], object], budget_seconds: float) -> float:
    """Returns the least time of up to 5 calls, which stop once they have used the budget."""
    times: list[float] = []
    while not times or (len(times) < 5 and sum(times) < budget_seconds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_normality_times(quick: bool) -> Iterator[Row]:
    for run_test in NORMALITY_TESTS.values():
        run_test(torch.randn(1, 20, 2))  # imports its library
    for row_count, dim in [(30, 2)] if quick else [(300, 40), (2000, 128), (150_000, 96)]:
        batch = torch.randn(1, row_count, dim)
        row = {"measure": "seconds", "data": "normal", "n": row_count, "d": dim, "repetitions": None}
        for name, run_test in NORMALITY_TESTS.items():
            is_feasible = row_count <= MAX_QUADRATIC_ROW_COUNT or name in ("combined", "shapiro_holm")
            call = functools.partial(run_test, batch)
            row[name] = measure_seconds(call, 0 if quick else 4) if is_feasible else None
        yield row


def run_dense_test(x: Tensor, y: Tensor, draws: int = DRAWS) -> tuple[float, float]:
    """Returns the statistic and p-value of `two_sample_test(standardize=False)`, from the whole matrix.

    It takes one exponential for the five bandwidths, works in place, and makes one matrix product for all
    the permutations.
    """
    rows = torch.cat([x, y])
    rows -= rows.mean(0)
    row_count, norms = len(rows), rows.square().sum(1)
    rate = (row_count - 1) / (8 * norms.sum().item())
    term = (
        torch.addmm(norms, rows, rows.T, beta=-rate, alpha=2 * rate).sub_(norms[:, None], alpha=rate).exp_()
    )
    matrix = term.clone()
    for _ in range(4):
        matrix += term.mul_(term)
    weights = torch.cat([x.new_full((len(x),), 1 / len(x)), y.new_full((len(y),), -1 / len(y))])
    assignments = torch.stack([weights, *(weights[torch.randperm(row_count)] for _ in range(draws))])
    statistics = (assignments @ matrix).mul_(assignments).sum(1)
    return statistics[0].item(), (statistics >= statistics[0]).sum().item() / (1 + draws)


def measure_dcor_seconds(x: Tensor, y: Tensor) -> float:
    """dcor forms an N × N × D array of differences, so it serves only small inputs."""
    import dcor

    return measure_seconds(
        functools.partial(dcor.homogeneity.energy_test, x.numpy(), y.numpy(), num_resamples=DRAWS), 2
    )


def measure_two_sample_times(quick: bool) -> Iterator[Row]:
    shapes = [(20, 10, 2)] if quick else [(500, 500, 10), (4500, 4500, 100), (9000, 9000, 100)]
    for x_row_count, y_row_count, dim in shapes:
        x, y = torch.randn(x_row_count, dim), torch.randn(y_row_count, dim)
        calls = {
            "default_s": functools.partial(cwkernels.two_sample_test, x, y, progress=False),
            "energy_s": functools.partial(cwkernels.two_sample_test, x, y, kernel="energy", progress=False),
            "dense_s": functools.partial(run_dense_test, x, y),
        }
        seconds = {name: measure_seconds(call, 0 if quick else 8) for name, call in calls.items()}
        yield {
            "x_rows": x_row_count,
            "y_rows": y_row_count,
            "d": dim,
            **seconds,
            "dcor_s": None
            if quick or x_row_count > 1000 or not find_spec("dcor")
            else measure_dcor_seconds(x, y),
        }


MEASUREMENTS = {
    "power": {"normality_power": measure_normality_power, "two_sample_power": measure_two_sample_power},
    "time": {"normality_time": measure_normality_times, "two_sample_time": measure_two_sample_times},
}

if __name__ == "__main__":
    parser = create_option_parser(__doc__)
    parser.add_argument("--only", choices=MEASUREMENTS, help="measure only level and power, or only time")
    arguments = parser.parse_args()
    for kind in [arguments.only] if arguments.only else MEASUREMENTS:
        for table_name, measure in MEASUREMENTS[kind].items():
            torch.manual_seed(0)
            report_rows(measure(arguments.quick), arguments.out / f"{table_name}.csv")
