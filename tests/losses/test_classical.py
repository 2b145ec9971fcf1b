"""Mardia's statistics, and whitening."""

import pytest
import torch

import cwkernels
from cwkernels import reference

from ..accuracy import compute_value_and_grad
from ..samples import SAMPLES

WHITENABLE = {
    "bhep": lambda package, x: package.bhep(x, whiten=True),
    "bowman_foster": lambda package, x: package.bowman_foster(x, whiten=True),
    "skewness": lambda package, x: package.mardia(x, whiten=True)[0],
    "kurtosis": lambda package, x: package.mardia(x, whiten=True)[1],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(1, 1), (30, 9), (700, 30), (900, 3), (2, 1500, 20), (3, 20, 5), (2, 3000, 15)]
)
def test_mardia(device, shape, dtype):
    x = (torch.randn(shape) + 0.5).to(device, dtype)
    tolerance = 1e-12 if dtype is torch.float64 else 1e-6
    for part in 0, 1:
        value, gradient = compute_value_and_grad(lambda x, part=part: cwkernels.mardia(x)[part], x)
        expected, expected_gradient = compute_value_and_grad(
            lambda x, part=part: reference.mardia(x)[part], x.double()
        )
        assert value.dtype is (torch.float64 if dtype is torch.float64 else torch.float32)
        torch.testing.assert_close(value.double(), expected, rtol=tolerance, atol=0)
        assert (gradient - expected_gradient).norm() <= max(
            tolerance, torch.finfo(dtype).eps
        ) * expected_gradient.norm()


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("shape", [(131, 70), (600, 3)])
def test_the_skewness_kernel_on_hard_data(backend, kind, shape):
    x = SAMPLES[kind](*shape).to(backend, torch.float32)
    value, gradient = compute_value_and_grad(lambda x: cwkernels.mardia(x).skewness, x)
    expected, expected_gradient = compute_value_and_grad(lambda x: reference.mardia(x)[0], x.double())
    magnitude, gradient_magnitude = compute_value_and_grad(
        lambda x: (x @ x.T).abs().pow(3).mean(), x.double()
    )
    assert abs(value - expected) <= 1e-5 * magnitude
    assert (gradient - expected_gradient).norm() <= 1e-5 * max(
        gradient_magnitude.norm(), expected_gradient.norm()
    )
    assert cwkernels.mardia(x).skewness.item() == pytest.approx(value.item(), abs=1e-6 * magnitude.item())


@pytest.mark.parametrize("shape", [(2, 900, 25), (2, 900, 35)], ids=["moments", "pairs"])
def test_skewness_without_the_kernel(without_kernels, shape):
    x = torch.randn(shape, dtype=torch.float64)
    expected = compute_value_and_grad(lambda x: reference.mardia(x)[0], x)
    torch.testing.assert_close(compute_value_and_grad(lambda x: cwkernels.mardia(x)[0], x), expected)
    torch.testing.assert_close(cwkernels.mardia(x)[0], expected[0])


def test_two_points_pass_both_of_mardias_statistics():
    x = torch.zeros(2, 8, dtype=torch.float64)
    x[:, 0] = 80**0.25 * x.new_tensor([1, -1])
    result = cwkernels.mardia(x)
    assert (result.skewness.item(), result.kurtosis.item()) == pytest.approx((0, 80))
    assert cwkernels.cw_distance(x.repeat(50, 1)) > 10 * cwkernels.cw_null_mean(100)


@pytest.mark.parametrize("kind", ["normal", "shifted", "tiny", "huge", "near_clusters", "outlier"])
@pytest.mark.parametrize("name", WHITENABLE)
def test_whitened_float32_matches_float64(device, name, kind):
    x = SAMPLES[kind](120, 5).to(device, torch.float32)
    value, gradient = compute_value_and_grad(lambda x: WHITENABLE[name](cwkernels, x), x)
    expected, expected_gradient = compute_value_and_grad(lambda x: WHITENABLE[name](reference, x), x.double())
    assert value.item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)
    assert (gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("name", WHITENABLE)
def test_whitening_removes_any_affine_map(device, name):
    x = torch.randn(2, 60, 4, dtype=torch.float64, device=device).exp()
    units = x.new_tensor([1e-9, 1, 1e3, 1e9])
    mapped = (x @ torch.randn(4, 4).to(x) + 7) * units
    torch.testing.assert_close(
        WHITENABLE[name](cwkernels, mapped), WHITENABLE[name](cwkernels, x), rtol=1e-8, atol=0
    )


def test_a_variance_that_overflows_gives_nan(device):
    assert cwkernels.bhep(1e160 * torch.randn(50, 1, dtype=torch.float64, device=device), whiten=True).isnan()


def make_singular_inputs(dtype):
    x = torch.randn(200, 3, dtype=torch.float64)
    last_columns = [x[:, 0], torch.full((200,), 0.1), torch.zeros(200), 0.3 * x[:, 0] - 1.7 * x[:, 2] + 100]
    return [torch.cat([x, column[:, None]], 1).to(dtype) for column in last_columns]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", WHITENABLE)
def test_singular_covariance_raises(name, dtype):
    for x in make_singular_inputs(dtype):
        with pytest.raises(ValueError, match="singular"):
            WHITENABLE[name](cwkernels, x)


@pytest.mark.parametrize("name", WHITENABLE)
def test_a_singular_covariance_gives_nan_where_values_cannot_be_read(device, name):
    batch = torch.stack([*make_singular_inputs(torch.float32), torch.randn(200, 4)]).to(device)
    values = torch.vmap(lambda x: WHITENABLE[name](cwkernels, x))(batch)
    assert values.isnan().tolist() == [True] * 4 + [False]


def test_skewness_of_long_rows_with_two_values(device):
    x = (0.1 * torch.randn(4, 150_528).sign()).to(device)
    expected = reference.mardia(x.double())[0]
    assert abs(cwkernels.mardia(x).skewness / expected - 1) <= 1e-5
