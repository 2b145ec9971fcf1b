"""Compares sigreg with LeJEPA's sliced estimator, in time and in gradient error."""

from collections.abc import Iterator

import torch

from .baselines.external import create_sliced_sigreg
from .comparison import Statistic, check_against_reference, measure_losses
from .report import Row, create_option_parser, report_rows
from .timing import compute_gradient, compute_gradient_error

SIGREG = Statistic("sigreg")
SHAPES = [(128, 16), (256, 128), (512, 1024), (2048, 64), (4096, 1024), (24_000, 32)]
SLICE_COUNTS = (256, 1024)
# The eager estimator holds several tensors of N x slice_count x 17 floats.
MAX_EAGER_PROJECTION_COUNT = 1 << 22


def measure_shape(row_count: int, dim: int, quick: bool) -> Iterator[Row]:
    x = torch.randn(row_count, dim)
    check_against_reference(SIGREG, [x])
    expected = compute_gradient(SIGREG.loss, x.double())
    cwkernels_error = compute_gradient_error(expected, SIGREG.loss, x)

    losses = {"cwkernels": SIGREG.loss}
    for slice_count in SLICE_COUNTS:
        if row_count * slice_count <= MAX_EAGER_PROJECTION_COUNT:
            losses[f"eager {slice_count}"] = create_sliced_sigreg(slice_count)
        if not quick:
            losses[f"compiled {slice_count}"] = create_sliced_sigreg(slice_count, use_compile=True)
    seconds = measure_losses(losses, [x], quick)

    for slice_count in SLICE_COUNTS:
        names = {form: f"{form} {slice_count}" for form in ("eager", "compiled")}
        fastest = min((name for name in names.values() if name in seconds), key=seconds.__getitem__)
        yield {
            "n": row_count,
            "d": dim,
            "slices": slice_count,
            "cwkernels_ms": 1e3 * seconds["cwkernels"],
            **{
                f"{form}_ms": 1e3 * seconds[name] if name in seconds else None for form, name in names.items()
            },
            "speedup": seconds[fastest] / seconds["cwkernels"],
            "cwkernels_error": cwkernels_error,
            "sliced_error": compute_gradient_error(expected, losses[fastest], x),
        }


if __name__ == "__main__":
    options = create_option_parser(__doc__).parse_args()
    torch.manual_seed(0)
    shapes = [(50, 8)] if options.quick else SHAPES
    rows = (row for shape in shapes for row in measure_shape(*shape, options.quick))
    report_rows(rows, options.out / "sigreg.csv")
