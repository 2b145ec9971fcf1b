"""What only a real GPU can show: streams, graphs, devices and full-size problems."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

import cwkernels
from cwkernels import _C
from cwkernels.backends import get_plan

from ..accuracy import TWO_SAMPLE_LOSSES, compute_error_fractions, compute_reference, compute_value_and_grad
from ..conftest import DEVICES
from ..samples import SAMPLES
from .assertions import create_reduction

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU, and a build with CUDA")

# Both direct kernels; a single launch; the fused path; several tile chunks; split-K.
SHAPES = [(200, 8), (100, 64), (70_000, 2, 2), (3000, 64), (3000, 200), (200, 3000)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def run_ni_cw(x, **options):
    return compute_value_and_grad(cwkernels.ni_cw, x, **options)


def assert_same_bits(first, second):
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(first, second, strict=True))


@every_shape
def test_the_same_bits_for_any_initial_workspace(shape):
    x = torch.randn(shape, device="cuda")
    expected = run_ni_cw(x)
    for byte in 0, 255, 1:
        freed_blocks = [
            torch.full([4**power], byte, dtype=torch.uint8, device="cuda") for power in range(5, 15)
        ]
        del freed_blocks
        assert_same_bits(run_ni_cw(x), expected)


@every_shape
def test_a_side_stream_behind_a_slow_producer(shape):
    source = torch.randn(shape, device="cuda")
    expected, x, stream = run_ni_cw(source), torch.zeros_like(source), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run_ni_cw(x)  # fills the allocator's cache for this stream, as a new allocation may wait
        torch.cuda._sleep(1_000_000_000)
        result = run_ni_cw(x.copy_(source))
        assert not stream.query(), "the call waited for the GPU"
    stream.synchronize()
    assert_same_bits(result, expected)


@every_shape
@pytest.mark.parametrize("tensor_gamma", [False, True])
def test_graph_replay_on_new_data(shape, tensor_gamma):
    x = torch.randn(shape, device="cuda")
    gamma = torch.tensor(0.3, device="cuda") if tensor_gamma else None
    run_ni_cw(x, gamma=gamma)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run_ni_cw(x, gamma=gamma)
    for kind in "far_clusters", "normal":
        x.copy_(SAMPLES[kind](x.numel() // shape[-1], shape[-1]).view(shape))
        if tensor_gamma:
            gamma.mul_(0.5)
        graph.replay()
        assert_same_bits(result, run_ni_cw(x, gamma=gamma))


@pytest.mark.parametrize("shape", [(200, 8), (3000, 64)], ids=str)
def test_compiled_into_cuda_graphs(shape):
    """Inductor warms up in the graph's memory pool, and raises if a call leaves anything allocated there."""

    def compute_loss(x):
        return cwkernels.ni_cw(2 * x, gamma=0.321)  # No other test has cached a plan for this gamma.

    compiled = torch.compile(compute_loss, mode="reduce-overhead", fullgraph=True, dynamic=False)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(shape, device="cuda")
        assert_same_bits(compute_value_and_grad(compiled, x), compute_value_and_grad(compute_loss, x))


@pytest.mark.parametrize("shape", [(200, 8), (5000, 64), (1000, 200)], ids=str)
@pytest.mark.parametrize("statistic", ["mmd_gaussian", "energy"])
def test_graph_replay_with_new_masks(shape, statistic):
    loss = TWO_SAMPLE_LOSSES[statistic]
    x, y, mask = torch.randn(shape), torch.randn(300, shape[1]) + 0.3, torch.ones(shape[0], dtype=torch.bool)
    device_x, device_y, device_mask = x.cuda(), y.cuda(), mask.cuda()
    compute_value_and_grad(loss, device_x, device_y, weights=device_mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        value, gradient = compute_value_and_grad(loss, device_x, device_y, weights=device_mask)
    kept_count = shape[0] // 8
    mask[kept_count:], x[kept_count:] = False, torch.nan
    device_x.copy_(x)
    device_mask.copy_(mask)
    graph.replay()
    assert not gradient[kept_count : shape[0]].any()
    kept_gradient = torch.cat([gradient[:kept_count], gradient[shape[0] :]])
    expected = compute_reference(statistic, x[:kept_count], y)
    assert max(compute_error_fractions(expected, value, kept_gradient, x.dtype)) <= 1


def test_plan_options_are_validated():
    x = torch.randn(64, 64, device="cuda")
    problem = get_plan(create_reduction("ni_cw", x), x, None).problem
    with pytest.raises(ValueError, match="unknown plan option max_splits"):
        _C.CudaPlan(problem, True, False, x.device.index, max_splits=1)


def test_a_shape_is_planned_once(monkeypatch):
    plan_constructor = Mock(wraps=_C.CudaPlan)
    monkeypatch.setattr(_C, "CudaPlan", plan_constructor)
    for _ in range(3):
        run_ni_cw(torch.randn(777, 55, device="cuda"))
    assert plan_constructor.call_count == 1


def test_new_threads_on_their_own_streams():
    inputs = [torch.randn(shape, device="cuda") for shape in SHAPES]
    expected = [run_ni_cw(x) for x in inputs]
    torch.cuda.synchronize()

    def run_repeatedly(x, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                assert_same_bits(run_ni_cw(x), expected)

    with ThreadPoolExecutor(len(inputs)) as pool:
        list(pool.map(run_repeatedly, inputs, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_shape
def test_a_second_gpu_while_the_first_is_current(shape):
    x = torch.randn(shape)
    with torch.cuda.device(0):
        result = run_ni_cw(x.to("cuda:1"))
        assert torch.cuda.current_device() == 0
    assert result[0].device == result[1].device == torch.device("cuda:1")
    with torch.cuda.device(1):
        assert_same_bits(result, run_ni_cw(x.to("cuda:1")))


def assert_close_to(result, expected):
    """The tolerances, with S taken as 2 and G as the gradient's norm."""
    assert (result[0].double().cpu() - expected[0].cpu()).abs() <= 1e-6 * 2
    assert (result[1].double().cpu() - expected[1].cpu()).norm() <= 2e-5 * expected[1].norm().cpu()


@pytest.mark.parametrize("kind", ["shifted", "near_clusters", "rank_two", "wide_duplicates"])
@pytest.mark.parametrize(
    "shape", [(20_001, 5), (20_001, 16), (9001, 100), (9001, 300), (1501, 3072)], ids=str
)
def test_many_waves_and_tile_chunks_against_the_cpu_in_float64(shape, kind):
    x = SAMPLES[kind](*shape).float()
    expected = run_ni_cw(x.double())
    for dtype in torch.float32, torch.float64:
        assert_close_to(run_ni_cw(x.to("cuda", dtype)), expected)


def test_a_million_rows_in_three_gigabytes_without_drift():
    """Copies of the rows change neither the index at a fixed gamma nor the total gradient of each row."""
    rows, copy_count = 3 * torch.randn(1000, 64), 1000
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value, gradient = run_ni_cw(rows.cuda().repeat_interleave(copy_count, 0), gamma=0.3)
    assert torch.cuda.max_memory_allocated() - before < 3e9
    assert_close_to(
        (value, gradient[::copy_count].double() * copy_count), run_ni_cw(rows.double(), gamma=0.3)
    )
