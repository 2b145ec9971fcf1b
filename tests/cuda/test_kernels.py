"""Every kernel against float64, on the emulator and on a GPU if there is one."""

import math

import pytest
import torch

from cwkernels.formulas.reduction import Coefficients

from ..accuracy import compute_reference
from ..samples import SAMPLES
from .assertions import (
    assert_accurate,
    assert_cross_term_accurate,
    assert_within_tolerance,
    create_reduction,
    draw_cluster_at_threshold,
)
from .backends import DIMS, DIRECT_PATHS, TENSOR_CORE_PATHS

every_path = pytest.mark.parametrize("path", DIMS)
tensor_core_paths = pytest.mark.parametrize("path", TENSOR_CORE_PATHS)


@every_path
@pytest.mark.parametrize("kind", SAMPLES)
def test_hard_data(cuda_backend, path, kind):
    for statistic in "ni_cw", "cw_exact", "bhep":
        assert_accurate(cuda_backend, path, statistic, SAMPLES[kind](70, DIMS[path]).float())


@pytest.mark.parametrize("path", DIRECT_PATHS)
@pytest.mark.parametrize("statistic", ["ni_cw", "cw_exact", "cw_asymptotic", "bhep", "bowman_foster"])
def test_float64(cuda_backend, path, statistic):
    for kind in "normal", "far_clusters", "outlier":
        assert_accurate(cuda_backend, path, statistic, SAMPLES[kind](70, DIMS[path]))


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_rows_with_and_without_the_lo_component(cuda_backend, path, dtype):
    x = torch.randn(70, DIMS[path])
    wide_range = x * torch.logspace(-9, 2, DIMS[path])
    batch = torch.stack([x * 40, x + 4, x[:35].repeat(2, 1), wide_range])
    assert_accurate(cuda_backend, path, "ni_cw", batch.to(dtype))


@pytest.mark.parametrize(
    ("path", "row_counts"),
    [
        ("simt_small_dim", [1, 2, 7, 8, 9, 127, 128, 129, 257]),
        ("simt_tiled", [1, 2, 31, 32, 33, 65, 97]),
        ("fused", [33, 48, 49, 63, 64, 65, 129, 193]),
        ("unfused", [33, 64, 65, 127, 128, 129, 257]),
    ],
)
def test_row_counts_around_tile_boundaries(cuda_backend, path, row_counts):
    for row_count in row_counts:
        x = SAMPLES["wide_duplicates" if row_count % 2 else "normal"](row_count, DIMS[path]).float()
        assert_accurate(cuda_backend, path, "ni_cw", x)
        assert_accurate(cuda_backend, path, "ni_cw", x, needs_grad=(False, False))


@pytest.mark.parametrize(
    ("path", "dims"),
    [
        ("simt_small_dim", [1, 2, 3, 4, 5, 8]),
        ("simt_tiled", [9, 32, 33, 63, 64, 65, 129, 256]),
        ("fused", [9, 16, 17, 32, 33, 63, 64, 65, 127, 128]),
        ("unfused", [129, 160, 161, 192, 193, 256, 257, 784]),
    ],
)
def test_dimensions_around_tile_boundaries(cuda_backend, path, dims):
    for dim in dims:
        x = torch.randn(35, dim) * 3
        x[-1] = x[0]
        assert_accurate(cuda_backend, path, "cw_exact", x)


@pytest.mark.parametrize(("kind", "dim"), [("near_clusters", 3072), ("cancellation_limit", 12_288)])
def test_long_rows(cuda_backend, kind, dim):
    assert_accurate(cuda_backend, "unfused", "ni_cw", SAMPLES[kind](10, dim).float())


@every_path
@pytest.mark.parametrize("gradients", ["grad_xy", "grad_x", "grad_y", "grad_none"])
def test_two_inputs(cuda_backend, path, gradients):
    needs_grad = "x" in gradients, "y" in gradients
    x, y = SAMPLES["duplicates"](170, DIMS[path]).float().mul(3).add(1e3).split([131, 39])
    assert_accurate(cuda_backend, path, "cw_exact", *((x, y) if needs_grad[0] else (y, x)), needs_grad)
    assert_cross_term_accurate(cuda_backend, path, x, y, needs_grad)


@tensor_core_paths
@pytest.mark.parametrize("magnitude", [1e12, 1e17, 1e20, 1e30])
def test_outliers_near_and_far_from_each_other(cuda_backend, path, magnitude):
    x = torch.randn(70, DIMS[path])
    x[[0, 2, 69]] = magnitude
    x[69, 0] = x[0, 0] * (1 + 2**-20)
    x[30] = -magnitude / 100
    assert_accurate(cuda_backend, path, "ni_cw", x)


@tensor_core_paths
@pytest.mark.parametrize("scale", [1e-20, 1e-8, 1e8])
def test_scales_far_outside_float16(cuda_backend, path, scale):
    x = torch.randn(70, DIMS[path]) * scale
    x[5] *= 1e12
    assert_accurate(cuda_backend, path, "cw_asymptotic", x[:40], x[40:])
    assert_accurate(cuda_backend, path, "bhep", x)


@tensor_core_paths
@pytest.mark.parametrize("bandwidth", [1e-12, 1e12])
def test_extreme_bandwidths(cuda_backend, path, bandwidth):
    x = SAMPLES["duplicates"](70, DIMS[path]).float()
    assert_accurate(cuda_backend, path, "ni_cw", x, gamma=bandwidth)
    assert_accurate(cuda_backend, path, "bhep", x, beta=bandwidth**0.5)


@tensor_core_paths
@pytest.mark.parametrize(("scaled_squared_norm", "relative_std"), [(1.5, 0.01), (6, 0.3), (40, 0.36)])
def test_cluster_at_the_cancellation_threshold(cuda_backend, path, scaled_squared_norm, relative_std):
    for statistic in "ni_cw", "bhep":
        x = draw_cluster_at_threshold(statistic, DIMS[path], scaled_squared_norm, relative_std)
        assert_accurate(cuda_backend, path, statistic, x)


@pytest.mark.parametrize(("path", "dim"), [("fused", 128), ("unfused", 192)])
def test_both_inputs_are_clusters_at_the_cancellation_threshold(cuda_backend, path, dim):
    """Two rows at the origin keep the center there, so every pair within an input has a truncation bias."""
    radius = math.sqrt(3)
    x, y = radius * (1 + 0.42 * torch.randn(62, dim)), radius * (-1 + 0.42 * torch.randn(62, dim))
    x[-1] = y[0] = 0
    assert_accurate(cuda_backend, path, "cw_asymptotic", x, y, gamma=0.05)


@tensor_core_paths
@pytest.mark.parametrize("gap", [0, 1e-4])
def test_close_pairs_under_a_narrow_gaussian(cuda_backend, path, gap):
    """The rounding error of one close pair could exceed the gradient of all distant ones."""
    for kind in "duplicates", "cancellation_limit":
        x = SAMPLES[kind](40, DIMS[path]) + gap * torch.randn(40, DIMS[path])
        assert_accurate(cuda_backend, path, "bowman_foster", x.float())


@every_path
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nonfinite_input_affects_only_its_batch_element(cuda_backend, path, poison):
    x, y = torch.randn(3, 34, DIMS[path]), torch.randn(3, 3, DIMS[path])
    x[0, 33, -1] = y[2, 0, 0] = poison
    reduction = create_reduction("cw_exact", x, y)
    outputs = cuda_backend.run_reduction(path, reduction, x, y)
    assert outputs[0].isnan().tolist() == [True, False, True]
    assert_within_tolerance(compute_reference("cw_exact", x[1], y[1]), outputs, 1, 34, x.dtype)
    zero_reduction = reduction._replace(pairing="cross_only", coefficients=Coefficients())
    value = cuda_backend.run_reduction(path, zero_reduction, x, y, (False, False))[0]
    assert value.isnan().tolist() == [True, False, True]


@every_path
def test_device_coefficients_and_a_float64_value(cuda_backend, path):
    """The second batch element has the NaN coefficients of an invalid bandwidth."""
    x = torch.randn(1, 40, DIMS[path])
    reduction = create_reduction("ni_cw", x)
    value, gradient = cuda_backend.run_reduction(path, reduction, x)[:2]
    coefficients = Coefficients(
        *(torch.tensor([c, math.nan], dtype=torch.float64) for c in reduction.coefficients)
    )
    reduction = reduction._replace(coefficients=coefficients, is_dynamic=True)
    values, gradients = cuda_backend.run_reduction(
        path, reduction, x.repeat(2, 1, 1), has_float64_value=True
    )[:2]
    assert values.dtype is torch.float64 and values[1].isnan()
    assert torch.equal(values[:1].float(), value) and torch.equal(gradients[:1], gradient)


@pytest.mark.parametrize("path", ["simt_small_dim", "fused"])  # without and with the combine_splits kernel
def test_is_nonnegative_clamps_the_value(cuda_backend, path):
    x = torch.randn(1, 40, DIMS[path])
    reduction = create_reduction("ni_cw", x)._replace(coefficients=Coefficients(constant=-0.5))
    for is_nonnegative, expected in (True, 0), (False, -0.5):
        assert (
            cuda_backend.run_reduction(path, reduction._replace(is_nonnegative=is_nonnegative), x)[0]
            == expected
        )


@pytest.mark.parametrize(("path", "dim"), [("unfused", 12_288), ("simt_tiled", 50_000)])
def test_sums_over_equal_coordinates_do_not_drift(cuda_backend, path, dim):
    x, y = torch.zeros(2, dim), torch.full((2, dim), 0.1)
    assert_accurate(cuda_backend, path, "cw_asymptotic", x, y, (False, False), gamma=0.005)


@pytest.mark.parametrize("dim", [513, 2049])
def test_split_k_with_fallback_columns(cuda_backend, dim):
    assert_accurate(cuda_backend, "unfused", "ni_cw", SAMPLES["wide_duplicates"](40, dim).float())


@every_path
def test_small_gradients_do_not_underflow(cuda_backend, path):
    assert_accurate(cuda_backend, path, "ni_cw", torch.randn(70, DIMS[path]) * 5e11, gamma=1e12)


@every_path
def test_origin_gradient_of_a_distant_row_does_not_underflow(cuda_backend, path):
    """The origin factor is about 1e-47, and the gradient about 1e-31."""
    x = torch.randn(1, 40, DIMS[path]) * 1e15
    reduction = create_reduction("ni_cw", x)
    coefficients = reduction.coefficients._replace(xx=0.0)
    gradient = cuda_backend.run_reduction(path, reduction._replace(coefficients=coefficients), x)[1]
    t = 1 + coefficients.origin_scale * x.double().square().sum(-1, keepdim=True)
    expected = -coefficients.origin * coefficients.origin_scale * t**-1.5 * x
    assert (gradient - expected).norm() <= 2e-5 * expected.norm()
