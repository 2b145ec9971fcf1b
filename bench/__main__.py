"""Times ni_cw, forward and backward, beside its baselines.

The other benchmarks are this package's modules statistics, two_sample, sigreg, weights, paths, ranks, builds,
hypothesis_tests, tables, training, trainer_paths and gpu. doc_tables copies their results into the manual.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import torch
from torch import Tensor

from . import inputs
from .baselines.external import create_cw_torch_loss
from .comparison import (
    NI_CW,
    TILED_BASELINES,
    Statistic,
    create_checked_baselines,
    measure_losses,
    summarize_times,
)
from .machine import describe_machine, measure_peak_gflops
from .memory import measure_peak_bytes
from .report import SPEEDUP_COLUMNS, Row, create_option_parser, parse_shape, report_rows
from .timing import create_training_step

# Past this, each call of a baseline with N x N matrices takes seconds and gigabytes.
MAX_DENSE_ROW_COUNT = 10_000
DENSE_BASELINES = ["eager_gram", "eager_cdist", "compiled", "compiled_manual"]
BASELINE_NAMES = ["cw_torch", *DENSE_BASELINES, *TILED_BASELINES]
SMALL_DIM_SHAPES = [(128, 8), (1024, 8), (1500, 3)]


def measure_shape(row_count: int, dim: int, peak_gflops: float, quick: bool) -> Row:
    x = torch.randn(row_count, dim)
    has_dense_baselines = row_count <= MAX_DENSE_ROW_COUNT
    names = [*DENSE_BASELINES, *TILED_BASELINES] if has_dense_baselines else TILED_BASELINES
    losses = {"cwkernels": NI_CW.loss, **create_checked_baselines(NI_CW, [x], names, quick)}
    if has_dense_baselines and (cw_torch_loss := create_cw_torch_loss(x)):
        losses["cw_torch"] = cw_torch_loss
    seconds = measure_losses(losses, [x], quick)
    gflops = 3e-9 * row_count**2 * dim / seconds["cwkernels"]
    megabytes = {
        name: measure_peak_bytes(create_training_step(losses[name], x)) / 1e6 if name in losses else None
        for name in ("cwkernels", "eager_gram")
    }
    return {
        "n": row_count,
        "d": dim,
        **summarize_times(seconds, BASELINE_NAMES),
        "gflops": gflops,
        "peak_gflops": peak_gflops,
        "peak_percent": 100 * gflops / peak_gflops,
        "cwkernels_mb": megabytes["cwkernels"],
        "eager_mb": megabytes["eager_gram"],
    }


def measure_statistic(statistic: Statistic, x: Tensor, names: list[str], quick: bool) -> Row:
    losses = {"cwkernels": statistic.loss, **create_checked_baselines(statistic, [x], names, quick)}
    return {"n": len(x), "d": x.shape[1], **summarize_times(measure_losses(losses, [x], quick), names)}


def measure_profiles(quick: bool) -> Iterator[Row]:
    for shape in [(64, 2)] if quick else SMALL_DIM_SHAPES:
        x = torch.randn(shape)
        for profile in "asymptotic", "exact":
            statistic = Statistic("ni_cw", profile=profile)
            yield {"profile": profile} | measure_statistic(
                statistic, x, ["compiled_manual", *TILED_BASELINES], quick
            )


def create_hard_inputs(quick: bool) -> Iterator[tuple[str, Tensor]]:
    for shape in [(200, 16)] if quick else [(256, 64), (2000, 20), (4096, 64), (3000, 300)]:
        yield "clustered", inputs.draw_clusters(*shape)
        yield "rank 2", inputs.draw_low_rank(*shape)
    for name, loss_weight in ("AE latents", 0.0), ("CWAE latents", 1.0):
        latents = inputs.train_digit_latents(32, loss_weight, 10 if quick else 1500)
        yield from ((name, latents[:row_count]) for row_count in ((128,) if quick else (128, 1797)))


def save_plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    labels = [f"{row['n']} × {row['d']}" for row in rows]
    for name, marker in zip(BASELINE_NAMES, "Dos^vP*", strict=True):
        speedups = [(row[f"{name}_ms"] or float("nan")) / row["cwkernels_ms"] for row in rows]
        axes.plot(labels, speedups, marker, label=name.replace("_", " "))
    axes.axhline(1, color="black", linewidth=1)
    axes.set(yscale="log", xlabel="N × D", ylabel="speedup of ni_cw, forward + backward")
    axes.set_title(describe_machine(), fontsize="medium")
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.tick_params("x", rotation=90)
    axes.grid(axis="y", which="both", alpha=0.3)
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = create_option_parser(__doc__)
    parser.add_argument(
        "--shapes", type=parse_shape, nargs="+", metavar="NxD", help="time only these, into shapes.csv"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    peak_gflops = measure_peak_gflops()
    print(f"FMA peak: {peak_gflops:.0f} GFLOP/s")
    shapes = options.shapes or ([(64, 2), (100, 20)] if options.quick else inputs.SHAPES)
    printed_columns = ["n", "d", *SPEEDUP_COLUMNS]
    rows = report_rows(
        (measure_shape(*shape, peak_gflops, options.quick) for shape in shapes),
        options.out / ("shapes.csv" if options.shapes else "ni_cw.csv"),
        [*printed_columns, "peak_percent", "cwkernels_mb", "eager_mb"],
    )
    for column in "speedup", "public_speedup":
        speedups = [row[column] for row in rows]
        print(f"{column}: minimum {min(speedups):.2f}, geometric mean {geometric_mean(speedups):.2f}")
    if options.shapes:
        return
    save_plot(rows, options.out / "ni_cw.png")
    report_rows(measure_profiles(options.quick), options.out / "profiles.csv", ["profile", *printed_columns])
    hard_rows = (
        {"data": name} | measure_statistic(NI_CW, x, TILED_BASELINES, options.quick)
        for name, x in create_hard_inputs(options.quick)
    )
    report_rows(hard_rows, options.out / "hard_data.csv", ["data", *printed_columns])


if __name__ == "__main__":
    main()
