"""Memory stays linear, and the threads are torch's."""

import os
import threading
from pathlib import Path

import pytest
import torch

import cwkernels
from bench.memory import CAN_MEASURE_MEMORY, measure_peak_bytes

from ..accuracy import LOSSES, compute_value_and_grad

pytestmark = pytest.mark.skipif(not CAN_MEASURE_MEMORY, reason="reads Linux's accounting")


def measure_extra_bytes(call, device):
    if device == "cpu":
        return measure_peak_bytes(call)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("threads", [1, 48])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "shape", [(20_000, 9), (500, 12_288), (2, 2_000_000), (200, 2, 20_000), (70_000, 2, 2)]
)
def test_memory_is_at_most_six_inputs_plus_32_megabytes(device, set_threads, shape, dtype, threads):
    set_threads(threads)
    compute_value_and_grad(cwkernels.ni_cw, torch.randn(2000, 64, device=device))  # starts the threads
    x = torch.randn(shape).to(device, dtype).mT.contiguous().mT
    assert (
        measure_extra_bytes(lambda: compute_value_and_grad(cwkernels.ni_cw, x), device)
        <= 6 * 4 * x.numel() + 32e6
    )


def test_measurement_detects_a_matrix(device):
    assert measure_extra_bytes(lambda: torch.ones(4000, 4000, device=device), device) > 60e6


def apply_gradient_penalty(loss, x):
    (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x, create_graph=True)
    gradient.square().sum().backward()


def apply_nested_grad(loss, x):
    torch.func.grad(lambda x: torch.func.grad(loss)(x).square().sum())(x)


def apply_functional_hvp(loss, x):
    torch.autograd.functional.hvp(loss, x, x)


@pytest.mark.parametrize(
    ("use", "loss", "n"),
    [
        (apply_gradient_penalty, cwkernels.ni_cw, 20_000),
        (apply_gradient_penalty, lambda x: cwkernels.mmd(*x.chunk(2), bandwidth=[1, 2]), 8000),
        (apply_gradient_penalty, lambda x: cwkernels.mardia(x).skewness, 8000),
        (apply_nested_grad, cwkernels.ni_cw, 8000),
        (apply_functional_hvp, cwkernels.ni_cw, 8000),
    ],
)
def test_second_derivatives_stay_below_one_matrix(use, loss, n):
    use(loss, torch.randn(10, 8))
    assert measure_peak_bytes(lambda: use(loss, torch.randn(n, 8))) < 100e6 < 4 * n * n / 2


def test_the_path_for_devices_without_kernels_is_linear_too(without_kernels):
    assert measure_peak_bytes(lambda: compute_value_and_grad(LOSSES["ni_cw"], torch.randn(8000, 8))) < 100e6


def test_a_monte_carlo_null_is_simulated_in_chunks():
    x = torch.randn(1000, 50)
    assert measure_peak_bytes(lambda: cwkernels.normality_test(x, statistic="mardia_kurtosis")) < 100e6


def read_ticks_by_thread():
    fields = {
        task.name: (task / "stat").read_text().rsplit(")")[-1].split()
        for task in Path("/proc/self/task").iterdir()
    }
    return {name: int(values[11]) for name, values in fields.items()}


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
@pytest.mark.parametrize("threads", [1, 2])
def test_set_num_threads_is_obeyed_in_a_new_python_thread(set_threads, threads):
    x, tick_counts = torch.randn(24_000, 128), []

    def count_busy_threads():
        before = read_ticks_by_thread()
        cwkernels.ni_cw(x)
        tick_counts.extend(ticks - before.get(name, 0) for name, ticks in read_ticks_by_thread().items())

    set_threads(threads)
    caller = threading.Thread(target=count_busy_threads)
    caller.start()
    caller.join()
    assert sum(ticks > sum(tick_counts) / 6 for ticks in tick_counts) == threads
