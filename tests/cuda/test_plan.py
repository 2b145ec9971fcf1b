"""The launch plan at full size. Each launch is checked against a GPU's limits, but none is run."""

import pytest
import torch

from .assertions import create_reduction
from .emulation import H100, TURING, EmulationError, Gpu, get_error_code

pytestmark = pytest.mark.native

GPUS = {
    "h100": H100,
    "t4": TURING._replace(sm_count=40),
    "99_kb": Gpu(86, 80, sm_count=82),
}
SHAPES = [
    *((1, n, d) for n in (1, 33, 129, 4096, 20_000) for d in (1, 8, 9, 65, 128, 129, 1024, 12_288)),
    *((1, 1_000_000, d) for d in (1, 9, 17, 64, 65)),
    *((1, 2, 2_000_000), (1, 100_000, 129), (200, 2, 20_000), (8, 640, 1024), (999, 200, 10)),
    *((70_000, 2, 2), (70_000, 33, 9), (3000, 33, 129), (50_000_000, 1, 1)),
]


def plan_launches(
    emulator, gpu, shape, y_row_count=0, dtype=torch.float32, needs_grad=(True, True), **options
):
    x = torch.empty(shape, dtype=dtype, device="meta")
    y = x.new_empty(shape[0], y_row_count, shape[2]) if y_row_count else None
    return emulator.run_reduction(create_reduction("ni_cw", x, y), x, y, needs_grad, gpu=gpu, **options)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(
    ("y_row_count", "dtype", "needs_grad"),
    [
        (0, torch.float32, True),
        (0, torch.bfloat16, False),
        (50, torch.float32, True),
        (0, torch.float64, True),
    ],
)
def test_every_shape_launches_within_the_memory_bound(emulator, gpu, y_row_count, dtype, needs_grad):
    for batch_size, n, d in SHAPES:
        result = plan_launches(
            emulator, GPUS[gpu], (batch_size, n, d), y_row_count, dtype, (needs_grad, needs_grad)
        )
        input_bytes = batch_size * (n + y_row_count) * d * max(4, dtype.itemsize)
        gradient_and_copy_bytes = 2 * input_bytes
        assert result.workspace_bytes + gradient_and_copy_bytes <= 6 * input_bytes + 31e6, (batch_size, n, d)


@pytest.mark.parametrize(
    ("shape", "launch_count"),
    [
        *(((1, 1, 1), 1), ((1, 128, 8), 1), ((5000, 32, 64), 1)),
        *(((1, 1024, 8), 2), ((1, 128, 64), 2)),
        *(((1, 4096, 64), 3), ((1, 16_384, 128), 3), ((1, 4096, 256), 8)),
    ],
)
def test_launch_count(emulator, shape, launch_count):
    result = plan_launches(emulator, H100, shape)
    assert sum(result.launch_counts.values()) == launch_count, result.launch_counts
    assert result.query_count == 0


@pytest.mark.parametrize(("shape", "block_count"), [((1, 512, 1024), 128), ((1, 128, 12_288), 48)])
def test_few_long_rows_split_their_coordinates_among_the_sms(emulator, shape, block_count):
    result = plan_launches(emulator, H100, shape)
    assert result.launch_counts["unfused_derivatives"] == 1
    assert all(
        result.block_counts[name] >= block_count
        for name in ("pack_rows", "unfused_derivatives", "unfused_gradient")
    )


def test_optional_split_k_costs_neither_a_batch_chunk_nor_the_tensor_cores(emulator):
    result = plan_launches(emulator, H100, (64, 16, 512), needs_grad=(False, False))
    assert result.launch_counts["pack_rows"] == 1
    assert "unfused_derivatives" in plan_launches(emulator, H100, (1, 32, 54_000)).launch_counts


@pytest.mark.parametrize("gpu", ["h100", "99_kb"])
def test_large_problems_get_the_tensor_cores(emulator, gpu):
    for batch_size, n, d in SHAPES:
        if batch_size * n >= 4096 and n > 32 and d > 8:
            launch_counts = plan_launches(emulator, GPUS[gpu], (batch_size, n, d)).launch_counts
            assert ("fused" if d <= 128 else "unfused_gradient") in launch_counts, (batch_size, n, d)


def test_a_million_rows_fit_in_three_gigabytes(emulator):
    input_and_gradient_bytes = 3 * 4 * 64 * 10**6
    assert plan_launches(emulator, H100, (1, 10**6, 64)).workspace_bytes + input_and_gradient_bytes < 3e9


def test_a_new_gpu_running_old_ptx_avoids_the_tensor_cores(emulator):
    gpu = H100._replace(code_architecture=75, has_warpgroup_mma=False)
    assert "simt_tiled" in plan_launches(emulator, gpu, (1, 4096, 64)).launch_counts


def test_hopper_running_code_without_wgmma_launches_the_mma_sync_kernels(emulator):
    """The emulator fails on a launch of the other instruction's kernel, which would be empty."""
    for dim, kernel in (64, "fused"), (256, "unfused_gradient"):
        assert (
            kernel
            in plan_launches(emulator, H100._replace(has_warpgroup_mma=False), (1, 4096, dim)).launch_counts
        )


@pytest.mark.parametrize(
    "error",
    [
        *("NoKernelImageForDevice", "SymbolNotFound", "InvalidDeviceFunction", "InvalidKernelImage"),
        *("UnsupportedPtxVersion", "JitCompilationDisabled", "JitCompilerNotFound"),
    ],
)
def test_a_gpu_without_code_raises_with_both_architectures(emulator, error):
    with pytest.raises(
        EmulationError, match=r"invalid_argument: .* is sm_75, .* built for sm_80 sm_90 .*=75"
    ):
        plan_launches(emulator, TURING._replace(load_error=get_error_code(f"cudaError{error}")), (1, 8, 8))


def test_an_old_driver_raises_with_a_hint(emulator):
    with pytest.raises(EmulationError, match=r"invalid_argument: .* built with CUDA 13, .* CUDA_HOME"):
        plan_launches(emulator, H100._replace(has_old_driver=True), (1, 8, 8))


@pytest.mark.parametrize(
    ("shape", "options", "kernel", "count"),
    [
        ((1, 128, 64), {"max_simt_work": 0}, "fused", 4),
        ((1, 128, 64), {"max_simt_dim": 0, "max_split_count": 1}, "fused", 2),
        ((1, 1024, 64), {"max_fused_dim": 32}, "unfused_derivatives", 64),
        ((1, 128, 12_288), {"max_split_k_count": 10}, "unfused_derivatives", 10),
        ((1, 128, 12_288), {"max_split_k_count": 1}, "unfused_derivatives", 6),  # as accuracy requires
    ],
)
def test_options_change_the_block_counts(emulator, shape, options, kernel, count):
    assert plan_launches(emulator, H100, shape).block_counts.get(kernel) != count
    assert plan_launches(emulator, H100, shape, **options).block_counts[kernel] == count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_chunk_width": 17}, "max_chunk_width must be from 1 to 16, got 17"),
        ({"max_splits": 2}, "unknown plan option max_splits; expected one of .*max_split_count"),
    ],
)
def test_an_invalid_option_raises(emulator, options, message):
    with pytest.raises(EmulationError, match=f"invalid_argument: {message}"):
        plan_launches(emulator, H100, (1, 8, 8), **options)


def test_a_cuda_error_becomes_an_exception(emulator):
    with pytest.raises(EmulationError, match="runtime_error: cwkernels could not reserve shared memory"):
        plan_launches(emulator, H100._replace(shared_bytes=48 << 10), (1, 4096, 128))
