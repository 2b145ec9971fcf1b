"""Times calls with row weights and with a mask, relative to the same call without them."""

import functools
from collections.abc import Iterator

import torch

from .comparison import NI_CW, Statistic, measure_losses
from .report import Row, create_option_parser, report_rows

SHAPES = [(128, 8), (256, 64), (1024, 64), (4096, 16), (3000, 200)]
# Each has a statistic and the names of its weight arguments, one for each input.
CASES = {
    "ni_cw": (NI_CW, ["weights"]),
    "sigreg": (Statistic("sigreg"), ["weights"]),
    "mmd": (Statistic("mmd", kernel="gaussian"), ["weights", "y_weights"]),
}


def measure_weights(quick: bool) -> Iterator[Row]:
    for name, (statistic, argument_names) in CASES.items():
        for row_count, dim in [(50, 8)] if quick else SHAPES:
            # The mask drops one row in 16, so that it saves little work.
            variants = {"weights": torch.rand(row_count) + 0.5, "mask": torch.arange(row_count) % 16 != 15}
            losses = {"unweighted": statistic.loss} | {
                variant: functools.partial(statistic.loss, **dict.fromkeys(argument_names, weights))
                for variant, weights in variants.items()
            }
            seconds = measure_losses(losses, [torch.randn(row_count, dim) for _ in argument_names], quick)
            yield {
                "statistic": name,
                "n": row_count,
                "d": dim,
                "unweighted_ms": 1e3 * seconds["unweighted"],
                **{f"{variant}_time_ratio": seconds[variant] / seconds["unweighted"] for variant in variants},
            }


if __name__ == "__main__":
    options = create_option_parser(__doc__).parse_args()
    torch.manual_seed(0)
    report_rows(measure_weights(options.quick), options.out / "weights.csv")
