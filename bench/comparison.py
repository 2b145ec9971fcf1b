"""Checks the baselines of a statistic, and then times them beside cwkernels."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

import cwkernels

from .baselines import dense, external, tiled
from .baselines.formulas import get_formula_factory
from .report import Row
from .timing import Loss, compute_value_and_gradient, create_training_step, measure_interleaved

# The checks look for a wrong formula. They allow the rounding errors of a float32 Gram matrix.
MAX_RELATIVE_ERROR = 1e-2
# cwkernels.reference needs N² D memory, so it sees only the first rows.
REFERENCE_ROW_COUNT = 48
SECONDS_EACH = 0.2


class Statistic:
    """A function of cwkernels with fixed options, and the same in cwkernels.reference and as a Formula."""

    def __init__(self, name: str, **options: Any) -> None:
        self.options = options
        self.loss = functools.partial(getattr(cwkernels, name), **options)
        self.reference = functools.partial(getattr(cwkernels.reference, name), **options)
        self.create_formula = get_formula_factory(name, **options)


# The default profile depends on D. The eager formula, cw-torch and the Triton kernel compute this one.
NI_CW = Statistic("ni_cw", profile="asymptotic")

# Creates a loss for inputs of the given shapes, or returns None if it is not available for them.
BaselineFactory = Callable[[Statistic, list[Tensor]], Loss | None]


def _create_eager_loss(statistic: Statistic, inputs: list[Tensor], use_cdist: bool = False) -> Loss:
    if statistic is NI_CW:
        return dense.compute_ni_cw_by_cdist if use_cdist else dense.compute_ni_cw_by_gram
    return dense.create_eager_loss(statistic.create_formula(*inputs), use_cdist)


def _create_manual_loss(statistic: Statistic, inputs: list[Tensor], use_compile: bool = False) -> Loss:
    return dense.create_manual_loss(statistic.create_formula(*inputs), use_compile)


def _create_tiled_loss(statistic: Statistic, inputs: list[Tensor], use_onednn: bool = False) -> Loss | None:
    if use_onednn and not torch.backends.mkldnn.is_available():
        return None
    return tiled.create_tuned_tiled_loss(statistic.create_formula(*inputs), inputs, use_onednn)


BASELINES: dict[str, BaselineFactory] = {
    "eager_gram": _create_eager_loss,
    "eager_cdist": functools.partial(_create_eager_loss, use_cdist=True),
    "compiled": lambda statistic, inputs: dense.compile_static(_create_eager_loss(statistic, inputs)),
    "manual": _create_manual_loss,
    "compiled_manual": functools.partial(_create_manual_loss, use_compile=True),
    "tiled": _create_tiled_loss,
    "tiled_onednn": functools.partial(_create_tiled_loss, use_onednn=True),
    "geomloss": lambda statistic, inputs: external.create_geomloss_loss(
        statistic.create_formula(*inputs), **statistic.options
    ),
}
TILED_BASELINES = ["tiled", "tiled_onednn"]


def check_losses(
    losses: Mapping[str, Loss], expected_name: str, expected_loss: Loss, *inputs: Tensor
) -> None:
    """Raises unless every loss has the value and gradient of `expected_loss`."""
    expected = compute_value_and_gradient(expected_loss, *inputs)
    # The rounding error of a row's pair with itself. At large D it exceeds the gradient of `bhep`.
    absolute_tolerance = 1e-5 * inputs[0].norm() / len(inputs[0]) ** 2
    for name, loss in losses.items():
        results = compute_value_and_gradient(loss, *inputs)
        for label, result, expected_result in zip(("value", "gradient"), results, expected, strict=True):
            error, norm = (result - expected_result).norm(), expected_result.norm()
            if not error <= MAX_RELATIVE_ERROR * norm + absolute_tolerance:
                raise RuntimeError(
                    f"the {label} of {name} differs from that of {expected_name} by a relative error of "
                    f"{error / norm:.1e} at shape {list(inputs[0].shape)}"
                )


def check_against_reference(statistic: Statistic, inputs: list[Tensor], names: Iterable[str] = ()) -> None:
    """Checks cwkernels and the baselines in `names` on the first rows of `inputs`, without compiling."""
    head_rows = [x[:REFERENCE_ROW_COUNT] for x in inputs]
    losses = {name: loss for name in names if (loss := BASELINES[name](statistic, head_rows))}
    check = functools.partial(
        check_losses,
        {"cwkernels": statistic.loss, **losses},
        "the reference",
        lambda *inputs: statistic.reference(*(x.double() for x in inputs)),
    )
    if any(name.startswith("compiled") for name in losses):
        check = torch.compiler.set_stance("force_eager")(check)
    check(*head_rows)


def create_checked_baselines(
    statistic: Statistic, inputs: list[Tensor], names: Iterable[str], quick: bool
) -> dict[str, Loss]:
    """Returns the baselines in `names`, checked against the reference and, on all rows, against cwkernels."""
    names = [name for name in names if not (quick and name.startswith("compiled"))]
    check_against_reference(statistic, inputs, names)
    losses = {name: loss for name in names if (loss := BASELINES[name](statistic, inputs))}
    check_losses(losses, "cwkernels", statistic.loss, *inputs)
    return losses


def measure_losses(losses: Mapping[str, Loss], inputs: list[Tensor], quick: bool) -> dict[str, float]:
    """Returns the seconds per forward and backward pass."""
    calls = {name: create_training_step(loss, *inputs) for name, loss in losses.items()}
    return measure_interleaved(calls, 0 if quick else SECONDS_EACH)


def summarize_times(seconds: Mapping[str, float], baseline_names: Iterable[str]) -> Row:
    """Returns the times, and the speedups over the fastest baseline and over the fastest without oneDNN."""
    names = list(baseline_names)
    times = {name: seconds[name] for name in names if name in seconds}
    fastest = min(times, key=times.__getitem__)
    public_seconds = min(time for name, time in times.items() if name != "tiled_onednn")
    return {
        "cwkernels_ms": 1e3 * seconds["cwkernels"],
        "fastest_baseline": fastest,
        "speedup": times[fastest] / seconds["cwkernels"],
        "public_speedup": public_seconds / seconds["cwkernels"],
        **{f"{name}_ms": 1e3 * times[name] if name in times else None for name in names},
    }
