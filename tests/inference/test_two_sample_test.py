"""The permutation test against SciPy and dense matrices, and its level and power."""

import itertools
import math

import numpy as np
import pytest
import scipy.stats
import torch

from bench.memory import measure_peak_bytes
from cwkernels import reference, two_sample_test
from cwkernels.backends import quadratic_forms
from cwkernels.formulas.radial_functions import KERNELS, NEGATIVE_DISTANCE, make_kernel_function
from cwkernels.inference.two_sample import _draw_assignments

FUNCTIONS = [
    NEGATIVE_DISTANCE,
    *(make_kernel_function(kernel, (1.0, 2.0, 3.0)) for kernel in KERNELS.values()),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)
def test_forms_match_the_dense_matrix(backend, monkeypatch, function):
    monkeypatch.setattr(quadratic_forms, "_OPERATIONS_PER_CALL", 1)
    monkeypatch.setattr(quadratic_forms, "_TILE_SIZE", 50)
    for row_count, dim, count in (2, 1, 1), (32, 3, 8), (33, 17, 19), (200, 5, 37):
        rows = torch.randn(row_count, dim, dtype=torch.float64) / 2
        assignments = torch.rand(count, row_count).argsort() <= row_count // 3
        weights = assignments.double() - assignments[0].double().mean()
        matrix = function.evaluate((rows[:, None] - rows).square().sum(-1), 0).fill_diagonal_(0)
        for sum_forms in quadratic_forms.sum_quadratic_forms, quadratic_forms._sum_in_tiles:
            actual = sum_forms(rows.to(backend), assignments, function, lambda _: None)
            torch.testing.assert_close(actual, (weights @ matrix * weights).sum(1), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": "imq"}, {"kernel": "laplacian", "bandwidth": [0.5, 3]}, {"bandwidth": torch.tensor(0.1)}],
)
def test_the_statistic_is_the_mmd(device, options):
    x, y = 1e3 + torch.randn(2, 70, 3), 1e3 + 1.5 * torch.randn(2, 41, 3)
    result = two_sample_test(x.to(device), y.to(device), standardize=False, draws=9, **options)
    expected = reference.mmd(x.double(), y.double(), **options)
    torch.testing.assert_close(result.statistic.cpu().double(), expected, rtol=2e-5, atol=0)
    assert result.null_distribution.shape == (2, 9)


@pytest.mark.parametrize("has_ties", [False, True])
def test_the_pvalue_matches_all_permutations_in_scipy(device, has_ties):
    rows = torch.randn(11, 1, dtype=torch.float64) + (torch.arange(11) < 4)[:, None]
    x, y = (rows.round() if has_ties else rows).split([4, 7])
    expected = scipy.stats.permutation_test(
        (x.numpy()[:, 0], y.numpy()[:, 0]),
        lambda a, b: round(scipy.stats.energy_distance(a, b) ** 2, 10),
        alternative="greater",
    )
    result = two_sample_test(x.to(device), y.to(device), kernel="energy", standardize=False, draws=20_000)
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-5)
    assert result.pvalue == pytest.approx(expected.pvalue, abs=0.012)


def test_assignments_are_uniform():
    assignments = _draw_assignments(5000, 5, 2, np.random.default_rng(0))
    patterns, counts = np.unique(assignments, axis=0, return_counts=True)
    assert patterns.sum(1).tolist() == [2] * math.comb(5, 2)
    assert scipy.stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("has_ties", [False, True])
def test_the_level_holds_with_unequal_sizes(has_ties):
    generator, count = torch.Generator().manual_seed(0), 400
    samples = torch.randn(count, 60, 2).exp()
    samples = (samples > 2).float() if has_ties else samples
    pvalues = [two_sample_test(z[:8], z[8:], draws=19, generator=generator).pvalue for z in samples]
    for level in 0.05, 0.5:
        rejection_count = sum(pvalue <= level for pvalue in pvalues)
        assert (
            scipy.stats.binomtest(
                rejection_count, count, level, "greater" if has_ties else "two-sided"
            ).pvalue
            > 0.001
        )


@pytest.mark.parametrize("kernel", ["gaussian", "laplacian", "imq", "energy"])
def test_equal_distributions_of_tied_rows_give_one(device, kernel):
    flags = torch.tensor(list(itertools.product([0.0, 1.0], repeat=2)), device=device)
    assert two_sample_test(flags.repeat(300, 1), flags.repeat(100, 1), kernel=kernel, draws=99).pvalue == 1
    assert tuple(two_sample_test(flags[[1, 1]], flags[[1, 1, 1]], kernel=kernel)) == (0, 1)


def test_neither_units_nor_one_cell_hide_a_shift(device):
    x, y = torch.randn(2, 150, 4, dtype=torch.float64, device=device)
    y[:, 0] += 1
    units = x.new_tensor([1e-200, 1, 1e5, 1e200])
    expected = two_sample_test(x, y)
    assert expected.pvalue == 0.001
    assert tuple(two_sample_test(x * units, y * units)) == pytest.approx(tuple(expected))
    x[0, 0] = 1e12
    assert two_sample_test(x, y).pvalue == 0.001


def test_a_rare_flag_is_seen():
    x, y = torch.zeros(100, 1), torch.zeros(2000, 1)
    x[:6] = 1e-9
    assert two_sample_test(x, y, draws=99).pvalue == 0.01


def test_a_narrow_bandwidth_keeps_its_power():
    x, y = 0.5 * torch.randn(20, 30), torch.randn(400, 30)
    assert two_sample_test(x, y, bandwidth=0.5, draws=99).pvalue == 0.01


def test_results_repeat_on_any_number_of_threads(set_threads):
    x, y = torch.randn(2, 150, 3)
    state, results = torch.get_rng_state(), []
    for thread_count in 1, 3:
        set_threads(thread_count)
        results.append(two_sample_test(x, y).null_distribution)
    assert torch.equal(*results) and torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(two_sample_test(x, y, generator=torch.Generator()).null_distribution, results[0])


def test_a_bad_value_affects_only_its_batch_element(device):
    x, y = torch.randn(2, 2, 10, 2, device=device)
    y[0, 3, 1] = math.nan
    assert two_sample_test(x, y).pvalue.isnan().tolist() == [True, False]


def test_memory_is_linear():
    x, y = torch.randn(2, 6000, 2)
    assert measure_peak_bytes(lambda: two_sample_test(x, y, draws=19)) < 20e6


@pytest.mark.parametrize(
    ("y_shape", "options", "message"),
    [
        ((5, 3), {}, "same number of columns"),
        ((0, 2), {}, "y is empty"),
        ((5, 2), {"kernel": "linear"}, "imq, energy"),
        ((5, 2), {"kernel": "energy", "bandwidth": 1}, "no bandwidth"),
        ((5, 2), {"bandwidth": -1}, "positive"),
        ((5, 2), {"draws": 0}, "draws"),
        ((1_500_000, 2), {}, "at most draws=.*subset"),
    ],
)
def test_invalid_arguments_raise(y_shape, options, message):
    with pytest.raises(ValueError, match=message):
        two_sample_test(torch.zeros(5, 2), torch.zeros(y_shape), **options)
