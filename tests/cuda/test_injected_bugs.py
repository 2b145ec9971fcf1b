"""The kernels have no data races, and the emulator detects bugs injected into a copy of their source."""

import pytest
import torch

from .assertions import assert_accurate, assert_cross_term_accurate, draw_cluster_at_threshold
from .backends import TENSOR_CORE_PATHS, EmulatedBackend
from .emulation import GPUS_BY_MMA, Bug, EmulationError, StaleBugError

pytestmark = pytest.mark.native

# Row counts of x and y, and the dimension. They give splits, reused pipeline stages and fallback columns.
SHAPES = {
    "simt_small_dim": (3, 390, 3),
    "simt_tiled": (3, 100, 65),
    "fused": (3, 330, 9),
    "unfused": (3, 31, 129),
}


def run_path(emulator, path, mma="warp", has_weights=False):
    x_row_count, y_row_count, dim = SHAPES[path]
    y = 3 * torch.randn(y_row_count, dim)
    y_weights = torch.arange(1, y_row_count + 1) % 7 / 7 if has_weights else None
    backend = EmulatedBackend(emulator, GPUS_BY_MMA[mma]._replace(sm_count=2, blocks_per_sm=1))
    assert_cross_term_accurate(backend, path, y[-x_row_count:], y, (True, False), y_weights)


@pytest.mark.parametrize(
    ("path", "mma"),
    [*((path, "warp") for path in SHAPES), *((path, "warpgroup") for path in TENSOR_CORE_PATHS)],
)
def test_no_races(thread_emulator, path, mma):
    """Weights add accesses to those of a call without them. They also add barriers to the pack kernel."""
    run_path(thread_emulator, path, mma, has_weights=mma == "warp")


def test_no_races_under_split_k(thread_emulator):
    x = 100 * torch.randn(10, 512).repeat(2, 1)
    assert_accurate(EmulatedBackend(thread_emulator), "unfused", "ni_cw", x)


@pytest.mark.parametrize(("path", "shape"), [("simt_small_dim", (100, 2)), ("simt_tiled", (30, 9))])
def test_no_races_in_a_block_that_combines_its_own_results(thread_emulator, path, shape):
    assert_accurate(EmulatedBackend(thread_emulator), path, "ni_cw", torch.randn(2, *shape))


def test_a_bug_ignores_comments_and_whitespace_and_must_match_once():
    bug = Bug("kernel.cu", "wait(); read(x);", "read(x);")
    assert bug.apply("wait();  // for x\n  read(\n x);") == "read(x);"
    for source in "// wait(); read(x);", "wait(); read(y);", "wait(); read(x); wait(); read(x);":
        with pytest.raises(StaleBugError, match=r"once in kernel\.cu"):
            bug.apply(source)


def remove_barrier(file_name, next_code):
    return Bug(file_name, f"__syncthreads(); {next_code}", next_code)


@pytest.mark.parametrize(
    ("path", "bug"),
    [
        ("simt_small_dim", remove_barrier("simt_small_dim.cu", "shared.columns[threadIdx.x]")),
        ("simt_tiled", remove_barrier("simt_tiled.cu", "return value;")),
        ("fused", remove_barrier("fused.cu", "prefetch_stage(index + 1)")),
        ("fused", Bug("pack.cu", "- block_count + block", "- block_count")),
    ],
    ids=["barrier_before_write", "barrier_before_read", "barrier_in_pipeline", "blocks_share_an_output"],
)
def test_an_injected_race_is_detected(thread_emulator, tmp_path, path, bug):
    with pytest.raises(EmulationError, match="ThreadSanitizer: data race"):
        run_path(thread_emulator.inject_bugs(tmp_path, bug), path)


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        ("simt_small_dim", "if (int(threadIdx.x) >= rows.count) return row;", "", "heap-buffer-overflow"),
        ("simt_tiled", "|| coordinate >= params.dim", "", "heap-buffer-overflow"),
        ("simt_tiled", "sizeof(SharedStorage<float>)", "16 << 10", "use-after-poison"),
        ("simt_tiled", "= reduce_lanes_sum(", "= !dim ? 0 : reduce_lanes_sum(", "diverge at a collective"),
    ],
    ids=["row_bound", "column_bound", "shared_size", "divergent_shuffle"],
)
def test_an_invalid_access_or_shuffle_is_detected(emulator, tmp_path, path, old, new, message):
    with pytest.raises(EmulationError, match=message):
        run_path(emulator.inject_bugs(tmp_path, Bug(f"{path}.cu", old, new)), path)


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (
            Bug("unfused.cuh", "copies<kStageCount - 2>", "copies<kStageCount - 1>"),
            "cp.async operations in flight",
        ),
        (Bug("unfused.cuh", "Mma::fence_copies();", ""), "without a proxy fence"),
        (Bug("warpgroup_mma.cuh", "ptx::fence_warpgroup();", ""), "without wgmma.fence"),
        (Bug("warpgroup_mma.cuh", "wait_for_warpgroup<kBuffers - 1>", "wait_for_warpgroup<2>"), "tolerances"),
    ],
    ids=["late_copy_wait", "proxy_fence", "register_fence", "late_wgmma_wait"],
)
def test_a_missing_wait_or_fence_is_detected(emulator, tmp_path, bug, message):
    faulty_emulator = emulator.inject_bugs(tmp_path, bug, rebuilt_file="unfused_gradient.cu")
    with pytest.raises((EmulationError, AssertionError), match=message):
        run_path(faulty_emulator, "unfused", "warpgroup")


def test_accuracy_tests_fail_without_the_cancellation_check(emulator, tmp_path):
    bug = Bug("pack.cu", "? compute_row_threshold(params, n)", "? -INFINITY")
    backend = EmulatedBackend(emulator.inject_bugs(tmp_path, bug))
    with pytest.raises(AssertionError, match="of the tolerances"):
        assert_accurate(backend, "fused", "ni_cw", 100 * torch.randn(20, 40).repeat(2, 1))


def test_accuracy_tests_fail_if_dot_products_accumulate_in_the_tensor_cores(emulator, tmp_path):
    """Shows that the float32 additions after every MMA step are necessary."""
    bugs = [
        Bug(
            "warp_mma.cuh",
            "AccumulatorFragment partial = {};",
            "auto& partial = products[i][fragment + b_index];",
        ),
        Bug("warp_mma.cuh", "products[i][fragment + b_index][e] += partial[e];", ";"),
    ]
    backend = EmulatedBackend(emulator.inject_bugs(tmp_path, *bugs, rebuilt_file="fused.cu"))
    with pytest.raises(AssertionError, match="of the tolerances"):
        assert_accurate(backend, "fused", "bhep", draw_cluster_at_threshold("bhep", 128, 6, 0.3))
