"""On the emulator, the result is the same for any division into splits, tile chunks and batch chunks."""

import pytest
import torch

from ..samples import SAMPLES
from .assertions import assert_accurate, assert_cross_term_accurate, create_reduction
from .backends import DIMS, TENSOR_CORE_PATHS, EmulatedBackend
from .emulation import H100, Gpu

pytestmark = pytest.mark.native

NEEDS_GRAD_CASES = [(True, True), (False, True), (False, False)]


@pytest.mark.parametrize("path", DIMS)
def test_result_is_bitwise_independent_of_block_and_thread_order(emulator, path):
    x = SAMPLES["near_clusters"](140, DIMS[path]).float()[None]
    reduction = create_reduction("ni_cw", x)
    first, second = (
        EmulatedBackend(emulator, seed=seed).run_reduction(path, reduction, x, has_float64_value=True)
        for seed in (1, 100)
    )
    assert torch.equal(first.value, second.value) and torch.equal(first.grad_x, second.grad_x)


@pytest.mark.parametrize(
    ("path", "row_count", "dim"),
    [
        *(("simt_small_dim", 300, 8), ("simt_tiled", 200, 64), ("fused", 720, 64)),
        *(("unfused", 360, 257), ("unfused", 130, 1100)),
    ],
)
def test_the_plan_of_an_h100(emulator, path, row_count, dim):
    x = torch.randn(1, row_count, dim)
    default_plan = emulator.run_reduction(create_reduction("ni_cw", x), x.to("meta"), gpu=H100)
    result = assert_accurate(EmulatedBackend(emulator, H100), path, "ni_cw", x)
    assert result.block_counts == default_plan.block_counts


@pytest.mark.parametrize(
    ("path", "dim", "copy_count"),
    [("simt_small_dim", 2, 333_334), ("simt_tiled", 9, 20_000), ("fused", 9, 10_000)],
)
def test_long_sums_of_equal_terms_do_not_drift(emulator, path, dim, copy_count):
    x, y = torch.randn(3, dim), torch.randn(3, dim).repeat_interleave(copy_count, 0)
    backend = EmulatedBackend(emulator, Gpu(sm_count=1, blocks_per_sm=1))
    assert_cross_term_accurate(backend, path, x, y, (True, False))


@pytest.mark.parametrize("needs_grad", NEEDS_GRAD_CASES)
def test_several_tile_chunks_in_both_directions(emulator, needs_grad):
    x, y = torch.randn(5, 129), torch.randn(17 * 128 - 9, 129)
    y[-5:] = x.mul_(3)
    assert_cross_term_accurate(EmulatedBackend(emulator), "unfused", x, y, needs_grad)


@pytest.mark.parametrize("needs_grad", NEEDS_GRAD_CASES)
def test_tile_chunks_across_the_diagonal_and_both_inputs(emulator, needs_grad):
    backend = EmulatedBackend(emulator, max_chunk_width=2, min_chunk_height=2)
    x, y = SAMPLES["wide_duplicates"](390, 129).float().split([260, 130])
    result = assert_accurate(backend, "unfused", "cw_asymptotic", x, y, needs_grad)
    assert result.launch_counts["unfused_derivatives"] > 2


@pytest.mark.parametrize(
    ("path", "batch_size", "extra_bytes"), [("fused", 5, 50_000), ("unfused", 3, 600_000)]
)
def test_several_batch_chunks_with_weights_and_coefficients(emulator, path, batch_size, extra_bytes):
    x, y = (torch.randn(batch_size, row_count, DIMS[path]).bfloat16() for row_count in (34, 3))
    weights, y_weights = torch.rand(x.shape[:2]) ** 4, torch.rand(y.shape[:2])
    backend = EmulatedBackend(emulator, extra_workspace_bytes=extra_bytes)
    result = assert_accurate(backend, path, "cw_exact", x, y, weights=weights, y_weights=y_weights)
    assert result.launch_counts["pack_rows"] > 1


@pytest.mark.parametrize("path", TENSOR_CORE_PATHS)
def test_only_hard_pairs_take_the_fallback(emulator, path):
    """Direct differences would hide a wrong center or threshold from every accuracy test."""
    backend = EmulatedBackend(emulator)
    for kind in "normal", "shifted", "tiny", "huge", "outlier", "all_equal", "wide_duplicates":
        x = SAMPLES[kind](70, DIMS[path]).float()[None]
        result = backend.run_reduction(path, create_reduction("ni_cw", x), x, needs_grad=(False, False))
        assert bool(result.fallback_count) == (kind == "wide_duplicates")
    x, y = SAMPLES["shifted"](40, DIMS[path]).float()[None].split(20, 1)
    assert (
        backend.run_reduction(path, create_reduction("energy", x, y), x, y, (False, False)).fallback_count
        == 0
    )


@pytest.mark.parametrize("path", TENSOR_CORE_PATHS)
def test_16_bit_rows_near_the_origin_take_half_the_mmas(emulator, path):
    x = torch.randn(1, 70, DIMS[path])
    float32_count, near_count, shifted_count = (
        EmulatedBackend(emulator).run_reduction(path, create_reduction("ni_cw", x), rows).mma_count
        for rows in (x, x.bfloat16(), (x + 4).half())
    )
    assert shifted_count == float32_count and near_count == pytest.approx(float32_count / 2, rel=0.05)
