"""The combined test keeps its level, finds one bad direction among many, and says where."""

import math

import numpy as np
import pytest
import scipy.stats
import torch

from cwkernels import normality_test
from cwkernels.inference import axes, combined, parts


def make_rotation(dim):
    return torch.linalg.qr(torch.randn(dim, dim))[0]


def make_clusters(row_count, dim):
    x = torch.randn(row_count, dim)
    x[::2, 5] += 10
    return x


def compute_pvalues(make_sample, count, batch_size, device="cpu", **options):
    """Each batch has its own seed, and 19 draws make the p-values uniform on 20 values."""
    generator = torch.Generator().manual_seed(0)
    batches = (torch.stack([make_sample() for _ in range(batch_size)]) for _ in range(count // batch_size))
    results = [normality_test(x.to(device), draws=19, generator=generator, **options) for x in batches]
    return torch.cat([result.pvalue.cpu() for result in results])


def assert_uniform(pvalues):
    counts = np.bincount((20 * pvalues).round().long() - 1, minlength=20)
    assert scipy.stats.chisquare(counts).pvalue > 0.001
    assert scipy.stats.binomtest(int(counts[0]), len(pvalues), 0.05).pvalue > 0.001
    assert scipy.stats.binomtest(int(counts[:10].sum()), len(pvalues), 0.5).pvalue > 0.001


# Strong correlation makes the columns' scores nearly equal, which a null from N(0, I) alone would miss.
MIXING = torch.ones(6, 6) + 0.02 * torch.eye(6)


@pytest.mark.parametrize("whiten", [True, False])
def test_pvalues_of_normal_data_are_uniform(device, whiten):
    def make_sample():
        return torch.randn(24, 6) @ MIXING + 3 if whiten else torch.randn(24, 6)

    assert_uniform(compute_pvalues(make_sample, 600, 4, device, whiten=whiten))


@pytest.mark.parametrize("whiten", [True, False])
def test_pvalues_are_uniform_in_blocks(monkeypatch, whiten):
    monkeypatch.setattr(parts, "_MIN_BLOCK_ROW_COUNT", 16)

    def make_sample():
        x = torch.randn(151, 3) @ MIXING[:3, :3] + 3 if whiten else torch.randn(151, 3)
        return x[x[:, 0].argsort()]

    assert parts.count_blocks(151, 3) == 6
    assert_uniform(compute_pvalues(make_sample, 160, 1, whiten=whiten))


def test_the_evidence_names_the_axis(device):
    rotation, skewed, discrete = make_rotation(40), torch.randn(300, 40), torch.randn(300, 40)
    skewed[:, 7], discrete[:, 9] = skewed[:, 7].exp(), torch.randint(4, (300,))
    clusters, sphere = make_clusters(300, 40), torch.nn.functional.normalize(torch.randn(300, 40))
    batch = torch.stack([clusters, clusters @ rotation, skewed, discrete, sphere, torch.rand(300, 40)])
    result = normality_test(batch.to(device), draws=99)
    assert result.pvalue.tolist() == pytest.approx([0.01] * 6)
    assert result.part[:5] == ["column", "principal_axis", "column", "column", "light_tails"]
    assert result.column[:4] == [5, None, 7, 9]
    assert result.direction[0].tolist() == torch.eye(40)[5].tolist()
    projection = batch[1] @ result.direction[1].cpu()
    assert abs(np.corrcoef(projection, clusters[:, 5])[0, 1]) > 0.99


def test_a_skewed_residual_is_found_in_the_whitened_column():
    x = torch.randn(500, 12)
    x[:, 2] = (x[:, 2] > 0).float()
    result = normality_test(x @ (torch.eye(12) + 0.5), draws=99)
    assert (result.pvalue, result.part, result.column) == (0.01, "whitened_column", 2)
    assert np.corrcoef(x @ (torch.eye(12) + 0.5) @ result.direction, x[:, 2])[0, 1] > 0.95


@pytest.mark.parametrize("whiten", [True, False])
def test_clusters_among_many_columns_are_rejected(whiten):
    result = normality_test(make_clusters(2000, 128), draws=19, whiten=whiten)
    assert (result.pvalue, result.part_pvalues["column"]) == (0.05, 0.05)
    assert result.direction.abs().argmax() == 5


def test_blocks_add_up_weak_evidence(device):
    x = torch.randn(30_000, 3)
    x[:, 1] += 0.02 * x[:, 1] ** 2
    assert scipy.stats.shapiro(x[:1024, 1]).pvalue > 0.05
    result = normality_test(x.to(device), draws=99)
    assert (result.pvalue, result.column) == (0.01, 1)


def test_a_flag_that_is_constant_in_most_blocks_is_rejected():
    x = torch.randn(5000, 2)
    x[:, 1] = torch.arange(5000) < 2
    assert normality_test(x, draws=99).pvalue == 0.01


@pytest.mark.parametrize(("row_count", "value"), [(200, 1e9), (200, 1e30), (20_000, 9.0)])
@pytest.mark.parametrize("whiten", [True, False])
def test_one_outlying_row_is_rejected_and_named(row_count, value, whiten):
    x = torch.randn(row_count, 3)
    x[17] = value
    result = normality_test(x, draws=99, whiten=whiten)
    assert (result.pvalue, result.row) == (0.01, 17)


def test_one_outlying_row_is_rejected_by_a_single_statistic():
    x = torch.randn(200, 3)
    x[17] = 1e9
    assert normality_test(x, statistic="cw", draws=99).pvalue == 0.01


@pytest.mark.parametrize(("row_count", "dim"), [(5, 3), (30, 1), (200, 3), (10**5, 96)])
def test_the_outlier_bound_exceeds_the_beta_tail(row_count, dim):
    distribution = scipy.stats.beta(dim / 2, (row_count - 1 - dim) / 2, scale=row_count - 1)
    for probability in 0.5, 1e-3, 1e-12:
        bound = combined._bound_log_tail(distribution.isf(probability), dim, row_count)
        assert math.log(probability) <= bound


@pytest.mark.parametrize("count", [3, 4, 5, 6, 50, 2000])
def test_the_quantile_distance_is_the_shapiro_wilk_statistic(count):
    values = torch.randn(count).exp()
    standardized = (values - values.mean()) / values.std(correction=0)
    distance = axes.compute_quantile_distance(standardized.sort().values, True).item()
    expected = scipy.stats.shapiro(values).statistic
    assert (1 - distance**2 / count / 2) ** 2 == pytest.approx(expected, abs=1e-5)


def test_units_and_order_do_not_matter():
    x = torch.randn(80, 4, dtype=torch.float64) @ torch.randn(4, 4, dtype=torch.float64)
    expected = normality_test(x, draws=199)
    actual = normality_test((x * x.new_tensor([1e-200, 1, 7, 1e200])).flip(0, 1), draws=199)
    assert (actual.pvalue, actual.part_pvalues) == (expected.pvalue, expected.part_pvalues)


def test_a_batch_matches_its_elements(device):
    batch = torch.randn(3, 30, 3, device=device)
    batch[1, 4, 0] = math.inf
    result = normality_test(batch, draws=99)
    assert result.pvalue.isnan().tolist() == [False, True, False]
    for index in 0, 2:
        single = normality_test(batch[index], draws=99)
        assert (result.pvalue[index].item(), result.part[index]) == (
            pytest.approx(single.pvalue),
            single.part,
        )
    assert normality_test(batch[:0]).pvalue.shape == (0,)
