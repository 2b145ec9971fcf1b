"""Values and gradients against float64, on hard data and at every edge of the kernels."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwkernels

from ..accuracy import (
    LOSSES,
    assert_accurate,
    compute_error_fractions,
    compute_reference,
    compute_value_and_grad,
)
from ..samples import SAMPLES

FLOATS = [torch.float32, torch.float64]
ONE_PER_RADIAL_FUNCTION = ["ni_cw", "cw_exact", "bhep"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_hard_data(backend, kind, dtype):
    for n, d in (150, 3), (131, 20), (70, 129):
        assert_accurate("ni_cw", SAMPLES[kind](n, d).to(backend, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("statistic", ["cw_exact", "cw_asymptotic", "bhep", "bowman_foster"])
def test_hard_data_for_the_other_statistics(device, statistic, kind, dtype):
    for n, d in (40, 2), (70, 9), (67, 64):
        assert_accurate(statistic, SAMPLES[kind](n, d).to(device, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("statistic", ONE_PER_RADIAL_FUNCTION)
def test_radial_functions_on_every_backend(backend, statistic, dtype):
    for kind in "normal", "near_clusters", "wide":
        for d in 1, 2, 24:
            assert_accurate(statistic, SAMPLES[kind](67, d).to(backend, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_two_samples(device, kind, dtype):
    for statistic, n, m, d in ("cw_exact", 9, 40, 1), ("cw_exact", 66, 5, 16), ("cw_asymptotic", 70, 131, 33):
        x, y = SAMPLES[kind](n + m, d).to(device, dtype).split([n, m])
        assert_accurate(statistic, x, y + 0.25)


@pytest.mark.parametrize("dtype", FLOATS)
def test_row_counts_around_every_tile_boundary(backend, dtype):
    for n in [*range(1, 10), 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 129, 191, 193, 257]:
        for d in 5, 19:
            assert_accurate("ni_cw", torch.randn(n, d, dtype=dtype).to(backend))


@pytest.mark.parametrize("dtype", FLOATS)
def test_column_counts_around_every_tile_boundary(backend, dtype):
    for d in [*range(1, 20), 31, 33, 63, 64, 65, 127, 128, 129, 255, 257, 784, 3072]:
        for kind in "normal", "near_clusters":
            assert_accurate("ni_cw", SAMPLES[kind](35 if d < 200 else 115, d).to(backend, dtype))


@pytest.mark.parametrize(
    ("n", "d"),
    [(1, 20_000), (2, 50_001), (7, 12_288), (17, 12_288), (67, 2000), (112, 2200), (113, 2200), (129, 1500)],
)
def test_large_dim(backend, n, d):
    for kind in "normal", "cancellation_limit":
        assert_accurate("ni_cw", SAMPLES[kind](n, d).to(backend, torch.float32))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", SAMPLES)
def test_hard_data_with_split_k(backend, kind, dtype):
    x = SAMPLES[kind](21, 203).to(backend, dtype)
    assert_accurate("ni_cw", x)
    assert_accurate("bhep", x, beta=0.07)
    assert_accurate("cw_exact", x[:6], x[6:] + 0.25)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_boundary_with_split_k(backend, dtype):
    shapes = [(n, 300) for n in (*range(1, 10), 15, 16, 17, 33)] + [(5, d) for d in (*range(36, 100), 1025)]
    for shape in shapes:
        assert_accurate("ni_cw", torch.randn(shape, dtype=dtype).to(backend))


@pytest.mark.parametrize("threads", [1, 2, 5, 32])
@pytest.mark.parametrize("kind", ["normal", "rank_two"])
def test_any_thread_count(set_threads, threads, kind):
    set_threads(threads)
    for n, d in (64, 700), (50, 4000), (1100, 12):
        assert_accurate("ni_cw", SAMPLES[kind](n, d).float())
    assert_accurate("cw_asymptotic", SAMPLES[kind](700, 12).float(), SAMPLES[kind](90, 12).float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("statistic", ONE_PER_RADIAL_FUNCTION)
def test_half_precision(device, statistic, dtype):
    for kind in "normal", "wide", "tiny", "near_clusters", "rank_two", "duplicates":
        assert_accurate(statistic, SAMPLES[kind](70, 40).to(device, dtype))


def test_bfloat16_where_plain_torch_gives_zero(device):
    value, _ = assert_accurate("ni_cw", torch.randn(1024, 256).to(device, torch.bfloat16))
    assert value > 0


@pytest.mark.parametrize("gamma", [1e-12, 1e-4, 3, 1e12])
@pytest.mark.parametrize("statistic", ["ni_cw", "cw_exact"])
def test_gamma_as_a_number_or_a_tensor(device, statistic, gamma):
    x = SAMPLES["duplicates"](50, 20).to(device, torch.float32)
    expected = compute_reference(statistic, x, gamma=gamma)
    for given_as in gamma, torch.tensor(gamma, dtype=torch.float64, device=device):
        value, gradient = compute_value_and_grad(LOSSES[statistic], x, gamma=given_as)
        assert max(compute_error_fractions(expected, value, gradient, x.dtype)) <= 1


@pytest.mark.parametrize("beta", [1e-3, 0.125, 4.0])
def test_beta(device, beta):
    assert_accurate("bhep", torch.randn(50, 64).to(device), beta=beta)


@pytest.mark.parametrize("row", [0, 4, 65, 129])
@pytest.mark.parametrize("size", [1e6, 1e12, 1e20, 1e30])
def test_outlier_at_any_row_index(backend, row, size):
    for x in torch.randn(130, 20), torch.randn(9, 130):
        x[row % len(x)] = size
        assert_accurate("ni_cw", x.to(backend))


@pytest.mark.parametrize("threads", [1, 3])
def test_few_tiles_fail_the_cancellation_check(backend, set_threads, threads):
    set_threads(threads)
    x = 100 * torch.randn(1100, 10)
    x[[5, 300, 301, 1099]] = x[[700, 64, 900, 0]] + 0.01
    assert_accurate("ni_cw", x.to(backend))


def test_duplicate_rows_get_equal_gradients(backend):
    x = SAMPLES["wide_duplicates"](200, 24).to(backend, torch.float32)
    _, gradient = assert_accurate("ni_cw", x)
    assert (gradient[:100] - gradient[100:]).norm() <= 2e-5 * gradient.norm()


@pytest.mark.parametrize("statistic", ["bhep", "bowman_foster"])
@pytest.mark.parametrize("gap", [0, 1e-4])
def test_close_pairs_keep_exponentials_accurate(backend, statistic, gap):
    for n, d in (4, 16), (6, 24), (8, 48), (40, 33):
        for kind in "duplicates", "cancellation_limit":
            assert_accurate(
                statistic, (SAMPLES[kind](n, d) + gap * torch.randn(n, d)).to(backend, torch.float32)
            )


def test_a_sample_against_itself(device):
    x = (torch.randn(150, 20) + 1e3).to(device)
    value, _ = assert_accurate("cw_exact", x, x)
    assert abs(value) < 1e-6


def test_more_pairs_than_32_bits_count(device):
    gamma = cwkernels.silverman_gamma(65537)
    terms = torch.tensor([(2 * gamma) ** -0.5, 2**-0.5, -2 * (1 + gamma) ** -0.5], dtype=torch.float64)
    value, gradient = compute_value_and_grad(LOSSES["ni_cw"], torch.zeros(65537, 1, device=device))
    assert abs(value.item() - terms.sum()) <= 1e-6 * terms.abs().sum()
    assert not gradient.any()


@pytest.mark.parametrize("d", [2, 12])
def test_sums_of_equal_terms_do_not_drift(device, d):
    """Copies of the rows change neither the index at a fixed gamma nor the total gradient of each row."""
    rows, copies = torch.randn(3, d), 7000
    expected = compute_reference("ni_cw", rows, gamma=0.3)
    x = rows.repeat_interleave(copies, 0).to(device)
    value, gradient = compute_value_and_grad(LOSSES["ni_cw"], x, gamma=0.3)
    for copy in 0, copies // 2, copies - 1:
        assert (
            max(compute_error_fractions(expected, value, gradient[copy::copies].double() * copies, x.dtype))
            <= 1
        )


@pytest.mark.parametrize(("dtype", "d"), [(torch.float32, 50_000), (torch.float64, 400_000)])
@pytest.mark.parametrize("copies", [2, 57])
def test_sums_over_equal_coordinates_do_not_drift(backend, dtype, d, copies):
    for fill in (0.1, 0.3, 0.7, 1.3) if dtype is torch.float32 else (0.1,):
        x, y, gamma = torch.zeros(1, d, dtype=dtype), torch.full((1, d), fill, dtype=dtype), fill**2 / 2
        many = (rows.to(backend).expand(copies, d) for rows in (x, y))
        value = LOSSES["cw_asymptotic"](*many, gamma=gamma)
        expected = compute_reference("cw_asymptotic", x, y, gamma=gamma)
        assert max(compute_error_fractions(expected, value, expected.gradient, dtype)) <= 1


def test_tiny_gradients_do_not_underflow_early(backend):
    assert_accurate("bhep", (torch.eye(40, 400) * 70**0.5 / 1e6).to(backend), beta=1e6)
    for shape in (300, 64), (20, 500):
        assert_accurate("ni_cw", (torch.randn(shape) * 5e11).to(backend), gamma=1e12)


@given(
    statistic=st.sampled_from(["ni_cw", "cw_exact", "bhep", "bowman_foster"]),
    kind=st.sampled_from(list(SAMPLES)),
    dtype=st.sampled_from(FLOATS),
    n=st.integers(1, 140),
    d=st.integers(1, 70),
    seed=st.integers(0, 2**31),
)
def test_agreement_with_float64(device, statistic, kind, dtype, n, d, seed):
    torch.manual_seed(seed)
    assert_accurate(statistic, SAMPLES[kind](n, d).to(device, dtype))
