"""Fills the compiler caches of `bench.gpu` in parallel processes: `python -m bench.gpu_precompile`."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from .baselines import dense
from .comparison import NI_CW
from .gpu_setup import BASELINES, INTERFACE_SHAPES, REHEARSAL_SHAPES, SHAPES, configure_environment
from .timing import compute_gradient

# The name of a baseline or "cwkernels", and a shape.
Task = tuple[str, tuple[int, int]]


def list_tasks(shapes: list[tuple[int, int]], interface_shapes: list[tuple[int, int]]) -> list[Task]:
    # Triton's kernels do not depend on N. Those for the largest D compile slowest, so they start first.
    shape_by_dim = {shape[1]: shape for shape in sorted(shapes, reverse=True)}
    return [
        *(("triton", shape_by_dim[dim]) for dim in sorted(shape_by_dim, reverse=True)),
        *(("cwkernels", shape) for shape in interface_shapes),
        *((name, shape) for name in ("compiled", "compiled_manual") for shape in shapes),
    ]


def compile_task(task: Task, device: str, memory_fraction: float) -> str:
    """Runs forward and backward once. After an exception, `bench.gpu` compiles the rest or reports it."""
    name, shape = task
    start = time.monotonic()
    if device == "cuda":
        torch.cuda.set_per_process_memory_fraction(memory_fraction)
    torch.compiler.reset()
    try:
        x = torch.randn(shape, device=device)
        if loss := dense.compile_static(NI_CW.loss) if name == "cwkernels" else BASELINES[name](x):
            compute_gradient(loss, x)
        status = "compiled" if loss else "not applicable"
    except Exception as error:
        status = f"{type(error).__name__}: {error}"[:200]
    torch.cuda.empty_cache()
    return f"{name} {shape} in {time.monotonic() - start:.0f} s: {status}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes on the CPU, to test this script")
    options = parser.parse_args()
    configure_environment(options.rehearse)
    if options.rehearse:
        device, tasks = "cpu", list_tasks(REHEARSAL_SHAPES, REHEARSAL_SHAPES)
    elif torch.cuda.is_available():
        device, tasks = "cuda", list_tasks(SHAPES, INTERFACE_SHAPES)
    else:
        parser.error("torch sees no GPU")
    worker_count = max(1, min(8, (os.cpu_count() or 1) // 2))
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as pool:
        # The workers together leave half of the GPU's memory to the tests that run concurrently.
        for future in [pool.submit(compile_task, task, device, 0.5 / worker_count) for task in tasks]:
            print(future.result(), flush=True)


if __name__ == "__main__":
    main()
