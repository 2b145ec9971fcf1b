"""A signal handler that raises, as Python's does on Ctrl-C, stops a long CPU kernel."""

import signal

import pytest
import torch

import cwkernels
from cwkernels.backends import native

from ..accuracy import assert_accurate


def multiply_hessian(x):
    return torch.autograd.functional.hvp(cwkernels.ni_cw, x, x)


# Each call takes many seconds unless it is interrupted.
LONG_CALLS = {
    "one_element": (cwkernels.ni_cw, (400_000, 2)),
    "batch": (cwkernels.ni_cw, (100, 20_000, 2)),
    "skewness": (cwkernels.mardia, (100_000, 110)),
    "hessian_product": (multiply_hessian, (200_000, 2)),
}


@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize("name", LONG_CALLS)
def test_signal_handler_stops_a_running_kernel(name, thread_count, set_threads, monkeypatch):
    run_cpu, is_running, handler_calls = native._C.run_cpu, False, []

    def handle_signal(*_):
        # Python merges the signals that arrive during a call, so only a kernel that polls sees a second one.
        handler_calls.append(is_running)
        if handler_calls.count(True) == 2:
            raise KeyboardInterrupt

    def run_with_signals(task, problem, buffers, instruction_set):
        nonlocal is_running
        if name == "hessian_product" and task != native._C.Task.hessian_product:
            return  # the value and the gradient come first, and would take as long
        is_running = True
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
        try:
            run_cpu(task, problem, buffers, instruction_set)
        finally:
            is_running = False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    set_threads(thread_count)
    function, shape = LONG_CALLS[name]
    previous_handler = signal.signal(signal.SIGVTALRM, handle_signal)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(native._C, "run_cpu", run_with_signals)
            function(torch.randn(shape))
    finally:
        signal.signal(signal.SIGVTALRM, previous_handler)
    assert_accurate("ni_cw", torch.randn(300, 20))
