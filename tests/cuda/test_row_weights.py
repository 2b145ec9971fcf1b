"""Row weights and masks on every path, against float64."""

import math

import pytest
import torch

from ..accuracy import TWO_SAMPLE_LOSSES
from ..samples import SAMPLES
from .assertions import assert_accurate, create_reduction
from .backends import DIMS, DIRECT_PATHS, TENSOR_CORE_PATHS, EmulatedBackend

every_path = pytest.mark.parametrize("path", DIMS)


def mask_random_rows(rows):
    """Returns random weights of which a third are 0, and writes NaN or infinity to those rows."""
    weights = torch.rand(rows.shape[:-1]) * (torch.rand(rows.shape[:-1]) < 2 / 3)
    rows[weights == 0] = math.nan
    rows[(weights == 0) & (torch.arange(rows.shape[-2]) % 2 == 0)] = -math.inf
    return weights


def assert_weighted_accurate(backend, path, statistic, x, y=None, has_weights=(True, True)):
    weights = mask_random_rows(x) if has_weights[0] else None
    y_weights = mask_random_rows(y) if has_weights[1] and y is not None else None
    outputs = assert_accurate(backend, path, statistic, x, y, weights=weights, y_weights=y_weights)
    for gradient, row_weights in zip(outputs[1:3], (weights, y_weights), strict=True):
        assert row_weights is None or not gradient[row_weights == 0].any()


@every_path
def test_weights_of_one_input_in_a_batch(cuda_backend, path):
    """The batch elements have different coefficients, and the second has fallback columns."""
    x = torch.stack([SAMPLES[kind](70, DIMS[path]) for kind in ("shifted", "wide_duplicates")]).float()
    for statistic in "ni_cw", "cw_exact":
        assert_weighted_accurate(cuda_backend, path, statistic, x.clone())


@every_path
@pytest.mark.parametrize("statistic", TWO_SAMPLE_LOSSES)
def test_weights_of_two_inputs(cuda_backend, path, statistic):
    x, y = SAMPLES["duplicates"](60, DIMS[path]).float()[None].split([40, 20], 1)
    cases, index = [(True, True), (True, False), (False, True)], list(TWO_SAMPLE_LOSSES).index(statistic)
    for has_weights in cuda_backend.select_cases(cases, index):
        assert_weighted_accurate(cuda_backend, path, statistic, x.clone(), y.clone(), has_weights)


@pytest.mark.parametrize(
    ("path", "shape", "dtype"),
    [
        *((path, (130, DIMS[path]), torch.float64) for path in DIRECT_PATHS),
        ("simt_tiled", (30, 9), torch.float16),  # one block, which combines its own results
        ("fused", (140, 128), torch.bfloat16),  # two stages per tile with mma.sync
        ("unfused", (140, 129), torch.float16),
        ("unfused", (40, 513), torch.float32),  # the center kernel and split-K
    ],
    ids=str,
)
def test_weights_with_other_dtypes_and_tilings(cuda_backend, path, shape, dtype):
    assert_weighted_accurate(
        cuda_backend, path, "ni_cw", SAMPLES["duplicates"](*shape).mul(9).to(dtype)[None]
    )


@every_path
def test_invalid_weights_affect_only_their_batch_element(cuda_backend, path):
    """Element 0 has all-zero weights and so NaN coefficients. Element 2 has NaN in an unmasked row."""
    x, weights = torch.randn(3, 40, DIMS[path]), torch.ones(3, 40)
    weights[:, -1], x[2, 0, 0] = 0, math.nan
    reduction = create_reduction("ni_cw", x, weights=weights)
    reduction.x_weights[0], reduction.coefficients.constant[0] = 0, math.nan
    value, gradient = cuda_backend.run_reduction(path, reduction, x)[:2]
    assert value.isnan().tolist() == [True, False, True]
    assert gradient[1].isfinite().all() and not gradient[:, -1].any()


@pytest.mark.native
@pytest.mark.parametrize("path", TENSOR_CORE_PATHS)
@pytest.mark.parametrize("has_center_kernel", [False, True])
def test_masked_rows_cause_no_fallback(emulator, path, has_center_kernel):
    """The rows are far from the origin, so they pass the cancellation check only with a center among them."""
    x = torch.full((2, 300 if path == "fused" else 100, DIMS[path]), math.nan)
    weights = torch.zeros(x.shape[:2], dtype=torch.bool)
    weights[0, :9] = weights[1, -40:-20] = True
    x[weights] = torch.randn(29, DIMS[path]) + 1e4
    backend = EmulatedBackend(emulator, max_pack_scan_row_count=0 if has_center_kernel else 1000)
    result = assert_accurate(backend, path, "ni_cw", x, needs_grad=(False, False), weights=weights)
    assert result.fallback_count == 0
    assert ("compute_centers" in result.launch_counts) == has_center_kernel
