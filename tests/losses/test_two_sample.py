"""The MMD and the energy distance, against float64 and against other packages."""

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwkernels
from cwkernels import reference

from ..accuracy import TWO_SAMPLE_LOSSES, assert_accurate, compute_value_and_grad
from ..samples import SAMPLES


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("statistic", TWO_SAMPLE_LOSSES)
def test_hard_data(device, statistic, kind):
    for n, m, d, dtype in (
        (40, 9, 2, torch.float32),
        (70, 67, 40, torch.float32),
        (6, 9, 150, torch.float32),
        (40, 33, 12, torch.float64),
    ):
        assert_accurate(statistic, *SAMPLES[kind](n + m, d).to(device, dtype).split([n, m]))


@pytest.mark.parametrize("statistic", TWO_SAMPLE_LOSSES)
def test_every_backend_and_dtype(backend, statistic):
    for dtype in torch.float32, torch.float64, torch.bfloat16, torch.float16:
        x, y = SAMPLES["duplicates"](140, 20).to(backend, dtype).split([73, 67])
        assert_accurate(statistic, x, y, unbiased=dtype.itemsize == 4)


@given(
    kernel=st.sampled_from(["gaussian", "laplacian", "imq"]),
    bandwidth=st.lists(
        st.sampled_from([0.01, 0.5, 2**-0.5, 1, 2**0.5, 2, 3, 4, 8, 16, 32, 1000]), min_size=1, max_size=9
    ),
    kind=st.sampled_from(["normal", "duplicates", "near_clusters", "rank_two"]),
    d=st.integers(1, 40),
    seed=st.integers(0, 999),
)
def test_any_bandwidths(device, kernel, bandwidth, kind, d, seed):
    torch.manual_seed(seed)
    assert_accurate(
        f"mmd_{kernel}", *SAMPLES[kind](60, d).to(device, torch.float32).split([35, 25]), bandwidth=bandwidth
    )


def test_bandwidths_in_every_container(device):
    x, y = torch.randn(2, 20, 3, device=device)
    for bandwidth in [2], (2.0,), x.new_tensor(2.0), torch.tensor([2.0]), np.array([2.0]), np.float32(2):
        torch.testing.assert_close(
            cwkernels.mmd(x, y, bandwidth=bandwidth), cwkernels.mmd(x, y, bandwidth=2.0)
        )
    module = cwkernels.MMDLoss(bandwidth=x.new_tensor([2.0, 3.0]))
    torch.testing.assert_close(torch.vmap(module)(x[None], y[None])[0], cwkernels.mmd(x, y, bandwidth=[2, 3]))


@pytest.mark.parametrize("scale", [1e-11, 1e-3, 1e11])
@pytest.mark.parametrize("statistic", TWO_SAMPLE_LOSSES)
def test_default_bandwidth_follows_the_scale(device, statistic, scale):
    x, y = torch.randn(2, 70, 10, device=device)
    value, _ = assert_accurate(statistic, scale * x, scale * (y + 1))
    expected = TWO_SAMPLE_LOSSES[statistic](x, y + 1) * (scale if statistic == "energy" else 1)
    assert value.item() == pytest.approx(expected.item(), rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("statistic", TWO_SAMPLE_LOSSES)
def test_equal_rows_give_zero(device, statistic, dtype):
    x = torch.full((21, 3), 0.1, dtype=dtype, device=device)
    for options in {}, {"weights": torch.rand(21, device=device)}, {"unbiased": True}:
        value, grad = compute_value_and_grad(TWO_SAMPLE_LOSSES[statistic], x, x[:7], **options)
        assert value == 0
        assert not grad.any()


def test_distances_are_never_negative(device):
    x = torch.randn(40, 150, 20, device=device)
    for loss in cwkernels.cw_distance, *TWO_SAMPLE_LOSSES.values():
        assert (loss(x, x.flip(1)) >= 0).all()
    assert (cwkernels.bhep(x[..., :2], beta=0.01, whiten=True) >= 0).all()


@pytest.mark.parametrize("statistic", TWO_SAMPLE_LOSSES)
def test_unbiased_estimate_has_mean_zero_for_equal_distributions(device, statistic):
    x, y = torch.randn(3000, 13, 2, device=device).split([5, 8], 1)
    values = TWO_SAMPLE_LOSSES[statistic](x, y, unbiased=True).cpu().numpy()
    assert abs(values.mean()) < 4 * scipy.stats.sem(values)
    assert values.min() < 0


@pytest.mark.parametrize("package", [cwkernels, reference])
@pytest.mark.parametrize("kernel", ["gaussian", "laplacian", "energy"])
def test_agreement_with_geomloss(package, kernel):
    geomloss = pytest.importorskip("geomloss")
    x, y = torch.randn(50, 4, dtype=torch.float64), torch.rand(31, 4, dtype=torch.float64)
    a, b = (w / w.sum() for w in torch.rand(81, dtype=torch.float64).split([50, 31]))
    baseline = geomloss.SamplesLoss(kernel, blur=1.5, backend="tensorized")
    expected = compute_value_and_grad(lambda x, y: 2 * baseline(a, x, b, y), x, y)
    options = {"weights": a, "y_weights": b} | (
        {} if kernel == "energy" else {"kernel": kernel, "bandwidth": 1.5}
    )
    actual = compute_value_and_grad(
        package.energy_distance if kernel == "energy" else package.mmd, x, y, **options
    )
    # geomloss raises each distance to at least 1e-4, the diagonal's too.
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-12 if kernel == "gaussian" else 1e-5)
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("package", [cwkernels, reference])
@pytest.mark.parametrize(("unbiased", "expected"), [(False, 1.289858512147998), (True, 1.1831173385501164)])
def test_agreement_with_dcor(package, unbiased, expected):
    """The values are dcor 0.7's V- and U-statistics. It needs numba, which excludes NumPy 2.6."""
    z = torch.arange(324, dtype=torch.float64).square().sin().view(81, 4)
    actual = package.energy_distance(2 * z[:50], z[50:].square(), unbiased=unbiased)
    assert actual.item() == pytest.approx(expected, rel=1e-11)


def test_one_column_agrees_with_scipy(device):
    x, y, a, b = torch.rand(4, 60, dtype=torch.float64)
    actual = cwkernels.energy_distance(
        *(z[:, None].to(device) for z in (x, y)), weights=a.to(device), y_weights=b.to(device)
    )
    assert actual.item() == pytest.approx(scipy.stats.energy_distance(x, y, a, b) ** 2, rel=1e-10)
