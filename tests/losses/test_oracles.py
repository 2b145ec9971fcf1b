"""Agreement with published values, with other packages and with the definitions."""

import functools
import math

import mpmath
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
import torch

import cwkernels
from cwkernels import reference
from cwkernels.formulas.exact_profile import EXACT_SHIFT, fit_exact_profile
from cwkernels.formulas.radial_functions import make_exact_function

from ..accuracy import compute_reference, compute_value_and_grad

X = torch.tensor([[0, 0], [1, 0], [0, 2]], dtype=torch.float64)
Y = torch.tensor([[1, 1], [-1, 0]], dtype=torch.float64)


@pytest.mark.parametrize("package", [cwkernels, reference])
@pytest.mark.parametrize(
    ("name", "options", "value", "first_row"),
    [
        ("ni_cw", {"profile": "asymptotic"}, 0.074654727229, [0.0409313281, 0.0347393503]),
        ("cw_distance", {}, 0.024836271557, [0.0197456019, 0.0193114131]),
        ("cw_distance", {"profile": "asymptotic"}, 0.049823366795, [0.0277179913, 0.0122148525]),
    ],
)
def test_known_values(package, name, options, value, first_row):
    actual, gradient = compute_value_and_grad(getattr(package, name), X, **options)
    assert actual.item() == pytest.approx(value, abs=1e-12)
    assert gradient[0].tolist() == pytest.approx(first_row, abs=1e-10)


@pytest.mark.parametrize("package", [cwkernels, reference])
def test_known_two_sample_value(package):
    assert package.cw_distance(X, Y, gamma=0.5).item() == pytest.approx(0.063581942082, abs=1e-12)


@pytest.mark.parametrize(
    ("statistic", "formula", "sizes"),
    [
        ("ni_cw", functools.partial(reference.ni_cw, profile="asymptotic"), [20]),
        ("ni_cw_exact", reference.ni_cw, [20]),
        ("sigreg", reference.sigreg, [20]),
        ("mmd_gaussian", reference.mmd, [20, 7]),
        ("mmd_laplacian", functools.partial(reference.mmd, kernel="laplacian"), [20, 7]),
        ("mmd_imq", functools.partial(reference.mmd, kernel="imq"), [20, 7]),
        ("energy", reference.energy_distance, [20, 7]),
        ("cw_exact", reference.cw_distance, [20]),
        ("cw_exact", reference.cw_distance, [20, 7]),
        ("bhep", reference.bhep, [20]),
        ("bowman_foster", reference.bowman_foster, [20]),
    ],
)
def test_compute_reference_matches_the_reference_module(statistic, formula, sizes):
    samples = [torch.randn(size, 3, dtype=torch.float64) for size in sizes]
    value, gradient = compute_value_and_grad(formula, *samples)
    expected = compute_reference(statistic, *samples)
    assert expected.value == pytest.approx(value.item(), abs=1e-14)
    torch.testing.assert_close(expected.gradient, gradient, atol=1e-14, rtol=0)


@pytest.mark.parametrize("d", [2, 3, 4, 5, 8, 17, 64, 300, 3072])
def test_exact_profile_against_mpmath(d):
    s = torch.cat([torch.zeros(1), torch.logspace(-3, 14, 35)]).double()
    with mpmath.workdps(30):
        value = s.new_tensor([float(mpmath.hyp1f1(0.5, d / 2, -at, maxterms=10**6)) for at in s.tolist()])
        derivative = s.new_tensor(
            [float(mpmath.hyp1f1(1.5, d / 2 + 1, -at, maxterms=10**6)) / d for at in s.tolist()]
        )
    torch.testing.assert_close(reference.hypergeometric(s, d), value, rtol=1e-14, atol=0)
    for is_float64, value_error, derivative_error in (True, 2e-13, 2e-12), (False, 1e-7, 2e-6):
        t = 1 + 2 * s / (d + EXACT_SHIFT)
        values, derivatives = (make_exact_function(d, is_float64).evaluate(t, order) for order in (0, 1))
        torch.testing.assert_close(values, value, rtol=value_error, atol=0)
        torch.testing.assert_close(derivatives, (d + EXACT_SHIFT) * derivative, rtol=derivative_error, atol=0)


def test_every_dimension_has_a_fit_that_the_kernels_can_hold():
    for d in [*range(2, 130), *(int(1.7**power) for power in range(9, 36))]:
        for dtype in torch.float32, torch.float64:
            assert len(fit_exact_profile(d, dtype is torch.float64)) <= 48


@pytest.mark.parametrize("d", [1, 2, 5, 30])
def test_distance_is_the_mean_over_slices_of_an_l2_distance(d):
    """The definition itself: project, smooth both densities, integrate the squared difference."""
    random, gamma = np.random.default_rng(0), 0.4
    x = random.exponential(size=(12, d))
    directions = random.normal(size=(3000, d))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    grid = np.linspace(-14, 14, 141)
    density = scipy.stats.norm.pdf(grid[:, None, None], x @ directions.T, math.sqrt(gamma)).mean(1)
    target = scipy.stats.norm.pdf(grid[:, None], 0, math.sqrt(1 + gamma))
    slices = scipy.integrate.trapezoid((density - target) ** 2, grid, axis=0)
    actual = cwkernels.cw_distance(torch.tensor(x), gamma=gamma).item()
    assert actual == pytest.approx(slices.mean(), abs=4 * scipy.stats.sem(slices) + 1e-9)


def test_sigreg_with_infinitely_many_slices():
    """SIGReg is N times the Epps–Pulley integral of each slice. One dimension has only one slice."""
    x, t = np.random.default_rng(0).exponential(size=(40, 1)), np.linspace(-9, 9, 721)
    window = np.exp(-(t**2) / 2)
    sigreg = len(x) * scipy.integrate.trapezoid(abs(np.exp(1j * x * t).mean(0) - window) ** 2 * window, t)
    actual = cwkernels.sigreg(torch.tensor(x)).item()
    assert actual == pytest.approx(sigreg, rel=1e-9)


@pytest.mark.parametrize("d", [2, 8, 64])
def test_asymptotic_profile_is_cw_torch(device, d):
    metric = pytest.importorskip("cw_torch.metric")
    x, y = torch.randn(2, 50, d, dtype=torch.float64, device=device)
    gamma = x.new_tensor(0.3)
    for baseline, samples in (metric.cw_normality, [x]), (metric.cw, [x, 2 * y]):
        actual = compute_value_and_grad(cwkernels.cw_distance, *samples, gamma=gamma, profile="asymptotic")
        # Its constants have eleven digits.
        torch.testing.assert_close(
            actual, compute_value_and_grad(baseline, *samples, gamma=gamma), rtol=1e-9, atol=1e-13
        )


@pytest.mark.parametrize(("n", "d"), [(50, 2), (200, 5), (300, 12)])
def test_henze_zirkler_is_pingouins(device, n, d):
    pingouin = pytest.importorskip("pingouin")
    x = torch.randn(n, d, dtype=torch.float64).exp() @ torch.randn(d, d, dtype=torch.float64) + 5
    beta = (n * (2 * d + 1) / 4) ** (1 / (d + 4)) / math.sqrt(2)
    actual = n * cwkernels.bhep(x.to(device), beta=beta, whiten=True).item()
    assert actual == pytest.approx(pingouin.multivariate_normality(x.numpy()).hz, rel=1e-8)


def test_mardia_in_one_dimension_is_scipys_moments(device):
    x = torch.randn(500, 1, dtype=torch.float64).exp()
    skewness, kurtosis = cwkernels.mardia(x.to(device), whiten=True)
    assert skewness.item() == pytest.approx(scipy.stats.skew(x[:, 0].numpy()) ** 2, rel=1e-12)
    assert kurtosis.item() == pytest.approx(scipy.stats.kurtosis(x[:, 0].numpy(), fisher=False), rel=1e-12)


@pytest.mark.parametrize("d", [1, 3, 40])
@pytest.mark.parametrize("gamma", [None, 0.5])
def test_mean_under_the_null(device, d, gamma):
    values = cwkernels.cw_distance(torch.randn(4000, 20, d).to(device), gamma=gamma).cpu().double().numpy()
    assert values.mean() == pytest.approx(
        cwkernels.cw_null_mean(20, gamma=gamma), abs=4 * scipy.stats.sem(values)
    )


@pytest.mark.parametrize("d", [1, 2, 8])
def test_minimizing_the_default_index_ends_near_the_normal(d):
    """The index smooths the sample but not the target, so it prefers a variance of 1 - gamma."""
    x = (2 * torch.rand(512, d) - 1).requires_grad_()
    optimizer = torch.optim.Adam([x], lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        cwkernels.ni_cw(x).log().backward()
        optimizer.step()
    assert x.var().item() == pytest.approx(1 - cwkernels.silverman_gamma(512), abs=0.1)


@pytest.mark.parametrize(("d", "profile"), [(19, "exact"), (20, "asymptotic")])
def test_default_profile(d, profile):
    x = torch.randn(30, d)
    assert cwkernels.ni_cw(x) == cwkernels.NICWLoss()(x) == cwkernels.ni_cw(x, profile=profile)
