"""Times forward and backward on a GPU, beside the baselines: `python -m bench.gpu`."""

import argparse
import faulthandler
import hashlib
import json
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import cwkernels

from . import gpu_setup
from .baselines.tiled import create_tiled_loss
from .comparison import BASELINES, NI_CW, Statistic
from .device_time import measure_device_seconds
from .gpu_interfaces import EmptyFunction, create_interface_calls
from .gpu_tables import Results, Row, format_tables, list_rows
from .timing import (
    Loss,
    compute_gradient,
    compute_gradient_error,
    create_training_step,
    measure_interleaved,
    measure_median_seconds,
)
from .two_sample import KERNELS

ROOT = Path(__file__).parents[1]
SECONDS_EACH = 0.1  # per implementation, shape and kind of time


def hash_cuda_sources() -> str:
    """Hashes everything that nvcc compiles, so that a result can be matched to its kernels."""
    files = sorted([*ROOT.glob("csrc/cuda/**/*.*"), *ROOT.glob("csrc/*.h")])
    return hashlib.sha256(b"".join(file.name.encode() + file.read_bytes() for file in files)).hexdigest()[:16]


def compute_reference_gradient(x: Tensor, block_elements: int = 1 << 25) -> Tensor:
    """Autograd through the definition in float64, in blocks of rows. It takes no constant from cwkernels."""
    row_count, dim = x.shape
    gamma = (4 / (3 * row_count)) ** 0.4
    leaf = x.detach().double().requires_grad_()
    (-2 * (1 + gamma + leaf.square().mean(1)).rsqrt().mean()).backward()
    block_rows = max(1, block_elements // row_count)
    for row_offset in range(0, row_count, block_rows):
        rows = leaf[row_offset : row_offset + block_rows]
        distances = rows.square().sum(1, keepdim=True) + leaf.square().sum(1) - 2 * rows @ leaf.T
        ((2 * gamma + distances / dim).rsqrt().sum() / row_count**2).backward()
    return leaf.grad


def describe_exception(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def measure_peak_flops(device: str) -> float:
    """The flop/s of a large float16 matrix product. On zeros it would be higher than real data can reach."""
    size = 8192 if device == "cuda" else 64
    a, b = torch.randn(2, size, size, dtype=torch.float16, device=device)
    return 2 * size**3 / measure_interleaved({"product": lambda: a @ b}, 2 * SECONDS_EACH, device)["product"]


def measure_times(cases: dict[str, tuple[Loss, *tuple[Tensor, ...]]], device: str) -> Row:
    """Interleaved wall times, then interleaved device times, of each loss on its inputs."""
    calls = {name: create_training_step(*case) for name, case in cases.items()}
    wall_seconds = measure_median_seconds(calls, SECONDS_EACH, device)
    device_seconds, not_captured = {}, {}
    if device == "cuda":
        calls = {name: partial(compute_gradient, *case) for name, case in cases.items()}
        device_seconds, not_captured = measure_device_seconds(calls, wall_seconds, SECONDS_EACH)
    return {"wall_seconds": wall_seconds, "device_seconds": device_seconds, "not_captured": not_captured}


def measure_cwkernels(x: Tensor) -> Iterator[Row]:
    # Two tight clusters send half of the pairs to direct differences.
    centers = 3 * (torch.arange(len(x), device=x.device) % 2 * 2 - 1)[:, None]
    inputs = {"float32": x, "bfloat16": x.bfloat16(), "clustered": 0.1 * x + centers}
    errors = {
        name: compute_gradient_error(compute_reference_gradient(rows), NI_CW.loss, rows)
        for name, rows in inputs.items()
    }
    times = measure_times({name: (NI_CW.loss, rows) for name, rows in inputs.items()}, x.device.type)
    empty_call = {"empty_function": create_training_step(EmptyFunction.apply, x)}
    times["wall_seconds"] |= measure_median_seconds(empty_call, SECONDS_EACH / 2, x.device.type)
    # cwkernels supports graph capture, so an exception there is a defect.
    failures = times.pop("not_captured")
    yield {**times, "gradient_errors": errors, "failures": failures}


def measure_interfaces(x: Tensor) -> Iterator[Row]:
    torch.compiler.reset()
    calls, failures = {}, {}
    for name, call in create_interface_calls(x).items():
        try:
            call()
            calls[name] = call
        except Exception as error:
            failures[name] = describe_exception(error)
    yield {"wall_seconds": measure_median_seconds(calls, SECONDS_EACH, x.device.type), "failures": failures}


def measure_implementations(
    factories: dict[str, Callable[[], Loss | None]], inputs: list[Tensor], expected: Tensor
) -> Row:
    """Returns the gradient errors and times of the losses that `factories` create, and their exceptions."""
    cases, errors, skipped, failures = {}, {}, {}, {}
    for name, create_loss in factories.items():
        try:
            if loss := create_loss():
                errors[name] = compute_gradient_error(expected, loss, *inputs)
                cases[name] = loss, *inputs
        except torch.OutOfMemoryError:
            skipped[name] = "out of memory"
        except Exception as error:
            failures[name] = describe_exception(error)
    errors.pop("cw_torch", None)  # Its constants differ.
    row = {"gradient_errors": errors, "skipped": skipped, "failures": failures}
    try:
        return row | measure_times(cases, expected.device.type)
    except RuntimeError as error:
        failures["timing"] = describe_exception(error)
        return row | {"wall_seconds": {}, "device_seconds": {}}


def measure_statistics(x: Tensor) -> Iterator[Row]:
    """Compares the other statistics with the baselines that need no compilation."""
    y = torch.randn_like(x) + 0.1
    cases = {
        "ni_cw, exact": (Statistic("ni_cw", profile="exact"), [x]),
        "sigreg": (Statistic("sigreg"), [x]),
        "mmd, one bandwidth": (Statistic("mmd", kernel="gaussian", bandwidth=x.shape[1] ** 0.5), [x, y]),
        **{f"mmd, {kernel}": (Statistic("mmd", kernel=kernel), [x, y]) for kernel in KERNELS},
        "energy_distance": (Statistic("energy_distance"), [x, y]),
    }
    for label, (statistic, inputs) in cases.items():
        inputs_float64 = [rows.double() for rows in inputs]
        reference = create_tiled_loss(statistic.create_formula(*inputs_float64), inputs_float64, 2048)
        factories = {"cwkernels": lambda statistic=statistic: statistic.loss} | {
            name: partial(BASELINES[name], statistic, inputs) for name in ("eager_gram", "manual", "tiled")
        }
        expected = compute_gradient(reference, *inputs_float64)
        yield {"statistic": label} | measure_implementations(factories, inputs, expected)


def measure_comparison(x: Tensor) -> Iterator[Row]:
    # Dynamo would otherwise treat the constants that differ between shapes as dynamic.
    torch.compiler.reset()
    factories = {"cwkernels": lambda: NI_CW.loss} | {
        name: partial(create_loss, x) for name, create_loss in gpu_setup.BASELINES.items()
    }
    yield measure_implementations(factories, [x], compute_reference_gradient(x))


def save_results(results: Results, path: Path) -> None:
    """Replaces the file atomically, so that a crash leaves the previous results."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.partial")
    partial_path.write_text(json.dumps(results, indent=1) + "\n")
    partial_path.replace(path)


def run_benchmark(path: Path, rehearse: bool, deadline: float) -> Results:
    """Saves after each shape, and runs no baseline until every figure of cwkernels alone is saved."""
    device = "cpu" if rehearse else "cuda"
    shapes = gpu_setup.REHEARSAL_SHAPES if rehearse else gpu_setup.SHAPES
    sections = {
        "cwkernels": (measure_cwkernels, shapes),
        "interfaces": (measure_interfaces, shapes if rehearse else gpu_setup.INTERFACE_SHAPES),
        "statistics": (measure_statistics, shapes[:1] if rehearse else gpu_setup.STATISTIC_SHAPES),
        "comparisons": (measure_comparison, shapes),
    }
    results: dict[str, Any] = {
        "gpu": "none: a rehearsal on the CPU" if rehearse else torch.cuda.get_device_name(),
        "cuda_sources_sha256": hash_cuda_sources(),
        "torch": torch.__version__,
        "cuda_architectures": cwkernels.build_info()["cuda_architectures"],
        "peak_flops": measure_peak_flops(device),
        "not_measured": list(shapes),
        **{section: [] for section in sections},
    }
    for section, (measure_rows, section_shapes) in sections.items():
        for shape in section_shapes:
            start = time.monotonic()
            if section in ("statistics", "comparisons") and start > deadline:
                break
            torch.manual_seed(0)
            for row in measure_rows(torch.randn(shape, device=device)):
                results[section].append({"n": shape[0], "d": shape[1], **row})
            if section == "comparisons":
                results["not_measured"].remove(shape)
            save_results(results, path)
            print(f"{section} {shape}: {time.monotonic() - start:.1f} s", flush=True)
            torch.cuda.empty_cache()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=ROOT / "runs" / "gpu" / "gpu.json", help="default: runs/gpu/gpu.json"
    )
    parser.add_argument("--seconds", type=float, default=900, help="start no comparison after this long")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU, to test this script")
    options = parser.parse_args()
    gpu_setup.configure_environment(options.rehearse)
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # scripts/gpu-check sends it on a timeout
    gpu_setup.delete_autotuning_results()
    results = run_benchmark(options.output, options.rehearse, time.monotonic() + options.seconds)
    print(format_tables(results))
    if results["not_measured"] or any(row["failures"] for row in list_rows(results)):
        raise SystemExit("The results are incomplete: see the notes under the tables.")


if __name__ == "__main__":
    main()
