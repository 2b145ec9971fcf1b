"""Times several implementations in interleaved rounds."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch
from torch import Tensor

Call = Callable[[], object]
Loss = Callable[..., Tensor]


def create_training_step(loss: Loss, *inputs: Tensor) -> Call:
    """Returns a call that runs the forward and backward pass of `loss`."""
    leaves = [x.detach().requires_grad_() for x in inputs]

    def run_step() -> None:
        for leaf in leaves:
            leaf.grad = None
        value = loss(*leaves)
        (value.sum() if value.ndim else value).backward()

    return run_step


def compute_value_and_gradient(loss: Loss, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the value and the concatenated gradients.

    The leaves are new, which ties no autograd node to an earlier call's CUDA stream.
    """
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = loss(*leaves)
    gradients = torch.autograd.grad(value, leaves)
    return value.detach(), gradients[0] if len(inputs) == 1 else torch.cat(gradients)


def compute_gradient(loss: Loss, *inputs: Tensor) -> Tensor:
    return compute_value_and_gradient(loss, *inputs)[1]


def compute_gradient_error(expected: Tensor, loss: Loss, *inputs: Tensor) -> float:
    """Returns the norm of the gradient's error over the norm of `expected`."""
    return ((compute_gradient(loss, *inputs) - expected).norm() / expected.norm()).item()


def measure_seconds_per_call(call: Call, call_count: int, synchronize: Call = lambda: None) -> float:
    synchronize()
    start = time.perf_counter()
    for _ in range(call_count):
        call()
    synchronize()
    return (time.perf_counter() - start) / call_count


def measure_rounds[Name](
    timers: Mapping[Name, Callable[[int], float]], seconds_each: float, max_round_count: int = 20
) -> dict[Name, list[float]]:
    """Returns the seconds per call in each round. A timer maps a number of calls to the seconds per call.

    The timers alternate, so that they see the same noise, until each has run for `seconds_each`.
    """
    # The first of these two calls may compile or allocate.
    rounds = {name: [min(timer(1), timer(1))] for name, timer in timers.items()}
    elapsed = {name: seconds for name, (seconds,) in rounds.items()}
    for _ in range(max_round_count):
        for name, timer in timers.items():
            if elapsed[name] < seconds_each:
                call_count = max(1, int(seconds_each / max_round_count / min(rounds[name])))
                rounds[name].append(timer(call_count))
                elapsed[name] += rounds[name][-1] * call_count
    return rounds


def _create_timers[Name](calls: Mapping[Name, Call], device: str) -> dict[Name, Callable[[int], float]]:
    synchronize = torch.cuda.synchronize if device.startswith("cuda") else lambda: None
    return {
        name: lambda call_count, call=call: measure_seconds_per_call(call, call_count, synchronize)
        for name, call in calls.items()
    }


def measure_interleaved[Name](
    calls: Mapping[Name, Call], seconds_each: float = 0.4, device: str = "cpu"
) -> dict[Name, float]:
    """Returns the seconds per call, as the minimum over interleaved rounds."""
    rounds = measure_rounds(_create_timers(calls, device), seconds_each)
    return {name: min(seconds) for name, seconds in rounds.items()}


def measure_median_seconds[Name](
    calls: Mapping[Name, Call], seconds_each: float, device: str
) -> dict[Name, float]:
    """Returns the median instead, because on a GPU the minimum reflects boost clocks."""
    rounds = measure_rounds(_create_timers(calls, device), seconds_each)
    return {name: median(seconds) for name, seconds in rounds.items()}
