"""Device time: the replay of a CUDA graph, which runs a call's kernels with no Python or autograd code."""

import gc
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .timing import measure_median_seconds

# A graph holds this many seconds of calls by wall time, so that its launch is a negligible part of a replay.
GRAPH_SECONDS = 0.01
MAX_CALLS_PER_GRAPH = 32


def _warm_up(call: Callable[[], Tensor]) -> Tensor:
    """Returns the result on the CPU. Raises if `call` synchronizes, which would invalidate a capture."""
    expected = call().cpu()  # The first call on a stream allocates cuBLAS's workspace.
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return expected


def _check_replay(graph: torch.cuda.CUDAGraph, output: Tensor, expected: Tensor) -> None:
    """A kernel that was launched on another stream is missing from the graph, and so from its time."""
    output.fill_(torch.nan)
    graph.replay()
    error = (output.cpu().double() - expected.double()).norm() / expected.double().norm()
    if not error < 1e-3:
        raise RuntimeError(f"graph replay differs from a direct call by a relative error of {error:.1e}")


def measure_device_seconds(
    calls: Mapping[str, Callable[[], Tensor]], wall_seconds: Mapping[str, float], seconds_each: float
) -> tuple[dict[str, float], dict[str, str]]:
    """Returns the seconds per call, and the exception message of each call that could not be captured."""
    # Destroying a graph frees its stream's cuBLAS workspace, and is illegal during a capture. So earlier
    # graphs are collected now, and those in `graphs` live until the end even if their capture fails.
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graphs = {name: torch.cuda.CUDAGraph() for name in calls}
    # The graphs run one at a time and read nothing from each other, so they can share their memory.
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    expected, call_counts, messages = {}, {}, {}

    def capture_graph(name: str) -> int:
        call_count = max(1, min(MAX_CALLS_PER_GRAPH, int(GRAPH_SECONDS / wall_seconds[name])))
        with torch.cuda.graph(graphs[name], pool=pool, stream=stream):
            for _ in range(call_count):
                output = calls[name]()
        _check_replay(graphs[name], output, expected[name])
        return call_count

    with torch.cuda.stream(stream):
        # Every warm-up precedes every capture, since memory in the pool is unavailable to direct calls.
        for name, call in calls.items():
            try:
                expected[name] = _warm_up(call)
            except RuntimeError as error:
                messages[name] = f"{type(error).__name__}: {error}"[:500]
        for name in expected:
            try:
                call_counts[name] = capture_graph(name)
            except RuntimeError as error:
                messages[name] = f"{type(error).__name__}: {error}"[:500]
        replays = {name: graphs[name].replay for name in call_counts}
        seconds = measure_median_seconds(replays, seconds_each, "cuda")
    return {name: seconds[name] / call_count for name, call_count in call_counts.items()}, messages
