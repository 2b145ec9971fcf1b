"""Times every other way of calling ni_cw, relative to a float32 forward and backward on the same shape."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

import cwkernels

from .baselines.dense import compile_static, compute_ni_cw_by_gram
from .comparison import (
    NI_CW,
    SECONDS_EACH,
    TILED_BASELINES,
    Statistic,
    create_checked_baselines,
    measure_losses,
    summarize_times,
)
from .memory import measure_peak_bytes
from .report import SPEEDUP_COLUMNS, Row, create_option_parser, report_rows
from .timing import Call, Loss, create_training_step, measure_interleaved

BATCH_SIZE = 6
SHAPES = [(128, 8), (1024, 32), (1900, 90), (3000, 400)]
BATCH_SHAPES = [(70_000, 2, 2), (2000, 16, 4), (500, 50, 10), (3000, 5, 200), (8, 256, 128)]
TRANSFORM_SHAPES = [(32, 4), (90, 6), (128, 8), (256, 64), (1500, 40)]
MAX_EAGER_ROW_COUNT = 4096


def measure_relative_times(row_count: int, dim: int, quick: bool) -> Row:
    x, ni_cw = torch.randn(row_count, dim), NI_CW.loss
    calls = {
        "float32": create_training_step(ni_cw, x),
        "float64": create_training_step(ni_cw, x.double()),
        "bfloat16": create_training_step(ni_cw, x.bfloat16()),
        "float16": create_training_step(ni_cw, x.half()),
        "transposed": create_training_step(ni_cw, x.T.contiguous().T),
        "value_only": functools.partial(ni_cw, x),
        "batch": create_training_step(ni_cw, torch.randn(BATCH_SIZE, row_count, dim)),
        "module": create_training_step(cwkernels.NICWLoss(**NI_CW.options), x),
        "torch_ops": create_training_step(functools.partial(torch.ops.cwkernels.ni_cw, **NI_CW.options), x),
        "func_grad": functools.partial(torch.func.grad(ni_cw), x),
    }
    if not quick:
        calls["compiled"] = create_training_step(compile_static(ni_cw), x)
    seconds = measure_interleaved(calls, 0 if quick else SECONDS_EACH)
    seconds["batch"] /= BATCH_SIZE
    float32_seconds = seconds.pop("float32")
    ratios = {name: time / float32_seconds for name, time in seconds.items()}
    return {"n": row_count, "d": dim, "float32_ms": 1e3 * float32_seconds, "compiled": None} | ratios


def measure_skewed_shapes(quick: bool) -> Iterator[Row]:
    """Batches of many small inputs, and two inputs of very different sizes."""
    for batch_size, row_count, dim in [(9, 4, 2)] if quick else BATCH_SHAPES:
        baselines = {"vmap_gram": torch.vmap(compute_ni_cw_by_gram), "direct": NI_CW.reference}
        x = torch.randn(batch_size, row_count, dim)
        seconds = measure_losses({"cwkernels": NI_CW.loss, **baselines}, [x], quick)
        yield {"batch_size": batch_size, "n": row_count, "m": None, "d": dim} | summarize_times(
            seconds, baselines
        )
    statistic, dim = Statistic("cw_distance", profile="exact"), 16
    for n, m in [(40, 3)] if quick else [(5000, 10), (10, 5000)]:
        inputs = [torch.randn(n, dim), torch.randn(m, dim)]
        baselines = create_checked_baselines(statistic, inputs, TILED_BASELINES, quick)
        seconds = measure_losses({"cwkernels": statistic.loss, **baselines}, inputs, quick)
        yield {"batch_size": None, "n": n, "m": m, "d": dim} | summarize_times(seconds, baselines)


def measure_transforms(quick: bool) -> Iterator[Row]:
    """Yields the speedups over the eager formula under the same transform."""
    for row_count, dim in [(50, 8)] if quick else TRANSFORM_SHAPES:
        x, batch = torch.randn(row_count, dim), torch.randn(BATCH_SIZE, row_count, dim)
        calls: dict[tuple[str, str], Call] = {}
        for name, loss in ("cwkernels", NI_CW.loss), ("eager", compute_ni_cw_by_gram):
            calls["func_grad", name] = functools.partial(torch.func.grad(loss), x)
            calls["vmap_grad", name] = functools.partial(torch.vmap(torch.func.grad(loss)), batch)
            if not quick:
                calls["compiled", name] = create_training_step(compile_static(loss), x)
        seconds = measure_interleaved(calls, 0 if quick else SECONDS_EACH)
        row: Row = {"n": row_count, "d": dim}
        for transform in "func_grad", "vmap_grad", "compiled":
            time = seconds.get((transform, "cwkernels"))
            row[f"{transform}_speedup"] = time and seconds[transform, "eager"] / time
        yield row


def measure_scaling(quick: bool) -> Iterator[Row]:
    """A typical input, then 10 times its rows and 10 times its columns."""
    row_count, dim = (50, 8) if quick else (2000, 64)
    shapes = [(row_count, dim), (10 * row_count, dim), (row_count, 10 * dim)]
    calls = {shape: create_training_step(NI_CW.loss, torch.randn(shape)) for shape in shapes}
    for shape, seconds in measure_interleaved(calls, 0 if quick else SECONDS_EACH).items():
        yield {
            "n": shape[0],
            "d": shape[1],
            "ms": 1e3 * seconds,
            "mb": measure_peak_bytes(calls[shape]) / 1e6,
        }


def create_gradient_penalty_step(loss: Loss, x: Tensor) -> Call:
    def compute_penalty(x: Tensor) -> Tensor:
        return torch.autograd.grad(loss(x), x, create_graph=True)[0].square().sum()

    return create_training_step(compute_penalty, x)


def measure_second_derivatives(quick: bool) -> Iterator[Row]:
    for row_count, dim in [(50, 8)] if quick else [(128, 8), (1024, 64), (4096, 64), (20_000, 64)]:
        x = torch.randn(row_count, dim)
        calls = {"cwkernels": create_gradient_penalty_step(NI_CW.loss, x)}
        if row_count <= MAX_EAGER_ROW_COUNT:
            calls["eager"] = create_gradient_penalty_step(compute_ni_cw_by_gram, x)
        row: Row = {"n": row_count, "d": dim}
        for name, seconds in measure_interleaved(calls, 0 if quick else SECONDS_EACH).items():
            row |= {f"{name}_ms": 1e3 * seconds, f"{name}_mb": measure_peak_bytes(calls[name]) / 1e6}
        yield row


if __name__ == "__main__":
    options = create_option_parser(__doc__).parse_args()
    quick, output_directory = options.quick, options.out
    torch.manual_seed(0)
    report_rows(measure_transforms(quick), output_directory / "transforms.csv")
    rows = (measure_relative_times(*shape, quick) for shape in ([(50, 8)] if quick else SHAPES))
    report_rows(rows, output_directory / "paths.csv")
    columns = ["batch_size", "n", "m", "d", *SPEEDUP_COLUMNS]
    report_rows(measure_skewed_shapes(quick), output_directory / "skewed_shapes.csv", columns)
    report_rows(measure_scaling(quick), output_directory / "scaling.csv")
    report_rows(measure_second_derivatives(quick), output_directory / "second_derivatives.csv")
