"""The tests of one statistic have the right level and have power, and what all normality tests share."""

import functools
import math

import numpy as np
import pytest
import scipy.stats
import torch

import cwkernels
from cwkernels import normality_test
from cwkernels.inference import single_statistic

STATISTICS = ["cw", "bhep", "bowman_foster", "mardia_skewness", "mardia_kurtosis"]
run_cw_test = functools.partial(normality_test, statistic="cw")


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize(("n", "d"), [(20, 2), (30, 8), (80, 64)])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_size_is_five_percent(device, statistic, n, d, whiten):
    trials = 1000
    x = torch.randn(trials, n, d)
    if whiten:
        x = x @ (torch.eye(d) + torch.randn(d, d) / (4 * math.sqrt(d))) + 3
    pvalues = normality_test(x.to(device), statistic=statistic, whiten=whiten).pvalue.cpu()
    # The trials and the 999 draws each add their own sampling error.
    error = math.sqrt(0.05 * 0.95 * (1 / trials + 1 / 999))
    assert (pvalues <= 0.05).double().mean().item() == pytest.approx(0.05, abs=3.3 * error)
    assert pvalues.mean().item() == pytest.approx(0.5, abs=0.045)


@pytest.mark.parametrize("statistic", STATISTICS)
def test_skewed_data_is_rejected(device, statistic):
    result = normality_test(torch.randn(200, 4, device=device).exp(), statistic=statistic)
    assert result.pvalue == (0.002 if statistic == "mardia_kurtosis" else 0.001)
    assert result.statistic > result.null_mean


def test_kurtosis_is_two_sided():
    result = normality_test(torch.rand(300, 3), statistic="mardia_kurtosis")
    assert result.pvalue == 0.002
    assert result.statistic < result.null_mean


def test_bhep_keeps_its_power_where_its_value_is_all_diagonal():
    x = 0.9 * torch.randn(64, 512)
    result = normality_test(x, statistic="bhep", whiten=False, draws=99)
    assert (result.statistic, result.pvalue) == (1 / 64, 0.01)


def test_the_hypothesis_follows_whitening():
    x = 2 * torch.randn(100, 3) + 1
    anything, standard = run_cw_test(x), run_cw_test(x, whiten=False)
    assert (anything.hypothesis, standard.hypothesis) == ("any normal", "N(0, I)")
    assert anything.pvalue > 0.05 > standard.pvalue
    assert tuple(standard) == (cwkernels.cw_distance(x).item(), 0.001)
    assert standard.null_mean == pytest.approx(cwkernels.cw_null_mean(100), rel=0.05)


def test_pvalues_match_the_classical_approximation_where_that_holds():
    x = torch.randn(20, 400, 2)
    result = normality_test(x, statistic="mardia_skewness", draws=4999)
    expected = scipy.stats.chi2.sf(400 * result.statistic.numpy() / 6, df=4)
    assert result.pvalue.numpy() == pytest.approx(expected, abs=0.04)


def test_the_null_is_reused_and_the_global_generator_untouched():
    x, y = torch.randn(2, 31, 3)
    state = torch.get_rng_state()
    first = run_cw_test(x)
    simulation_count = single_statistic._get_null_distribution.cache_info().misses
    assert run_cw_test(x) == first
    assert run_cw_test(y).null_mean == first.null_mean
    assert single_statistic._get_null_distribution.cache_info().misses == simulation_count
    assert normality_test(x) == normality_test(x)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_generator_decides_the_null():
    x = torch.randn(31, 3)
    first, again, other = (normality_test(x, generator=torch.Generator().manual_seed(s)) for s in (1, 1, 2))
    assert first == again
    assert first[1] == first.pvalue
    with pytest.raises(TypeError, match="manual_seed"):
        normality_test(x, generator=1)
    assert first.null_mean != other.null_mean


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes_and_autocast(device, dtype):
    x = torch.randn(40, 3).to(device, dtype).requires_grad_()
    with torch.autocast(device):
        assert normality_test(x).pvalue == pytest.approx(normality_test(x.float()).pvalue, abs=0.002)


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("statistic", ["combined", *STATISTICS])
def test_a_bad_value_gives_no_pvalue(statistic, bad, whiten):
    x = torch.randn(30, 3)
    x[4, 1] = bad
    assert math.isnan(normality_test(x, statistic=statistic, whiten=whiten, draws=19).pvalue)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((9, 2), {"statistic": "shapiro"}, "one of combined, cw"),
        ((9, 2), {"draws": 0}, "draws"),
        ((9, 2), {"draws": 9.5}, "draws"),
        ((9, 8), {}, r"D \+ 2 rows"),
        ((200_000, 2), {"statistic": "cw"}, "at most draws=.*subset"),
        ((1000, 100), {"draws": 10**7}, "at most draws=.*subset"),
        ((5, 8000), {"statistic": "bhep", "whiten": False, "draws": 9}, "underflows"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        normality_test(torch.randn(shape), **options)


@pytest.mark.parametrize(
    ("whiten", "expected"), [(True, [0.117, 0.605, 0.379, 0.59]), (False, [0.045, 0.293, 0.808, 0.104])]
)
def test_cw_gives_the_released_pvalues(whiten, expected):
    """The expected values are those of release 0.1.0."""
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(4, 50, 3)))
    assert run_cw_test(x, whiten=whiten).pvalue.tolist() == expected
