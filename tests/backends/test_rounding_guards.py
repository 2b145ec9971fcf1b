"""The CPU's guards keep the tolerances on data whose rounding errors would not average out.

The shapes are large enough for int16 tiles. tests/native checks that those are used.
"""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cwkernels.backends import native

from ..accuracy import (
    LOSSES,
    TWO_SAMPLE_LOSSES,
    compute_error_fractions,
    compute_reference,
    compute_value_and_grad,
)
from ..conftest import INSTRUCTION_SETS

ALL_LOSSES = LOSSES | TWO_SAMPLE_LOSSES
ONE_PER_RADIAL_FUNCTION = ["ni_cw", "cw_exact", "bhep", *TWO_SAMPLE_LOSSES]


def draw_repeated(n, d, point_count, noise=0.0):
    """The rows are sorted by the point that they repeat."""
    return torch.randn(point_count, d)[torch.arange(n) * point_count // n] + noise * torch.randn(n, d)


def draw_low_rank(n, d, rank):
    factors = torch.randn(n, rank)
    return factors[factors[:, 0].argsort()] @ torch.randn(rank, d)


def draw_row_scales(n, log_std):
    return (log_std * torch.randn(n, 1)).exp().sort(0).values


# Each maps (n, d) to rows in an order that puts similar rows together.
SORTED_SAMPLES = {
    "repeated": lambda n, d: draw_repeated(n, d, 4),
    "low_rank": lambda n, d: draw_low_rank(n, d, 3),
    "discrete": lambda n, d: draw_repeated(n, d, 3, noise=2).sign(),
    "heavy_tails": lambda n, d: torch.randn(n, d) * draw_row_scales(n, 1),
    "mixed_scales": lambda n, d: draw_repeated(n, d, 2, noise=1) * torch.logspace(1, -3, d),
}


def assert_accurate_on_instruction_sets(statistic, z, x_row_count=None, *, orders=(slice(None),), **options):
    """Each of `orders` permutes the rows within x and within y, so they share one reference."""

    def split_inputs(rows):
        return [rows] if x_row_count is None else rows.tensor_split([x_row_count])

    expected = compute_reference(statistic, *split_inputs(z), **options)
    for order, (index, name) in itertools.product(orders, enumerate(INSTRUCTION_SETS)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(native, "instruction_set", index)
            results = compute_value_and_grad(ALL_LOSSES[statistic], *split_inputs(z[order]), **options)
        permuted = expected._replace(gradient=expected.gradient[order])
        fractions = compute_error_fractions(permuted, *results, torch.float32)
        assert all(fraction <= 1 for fraction in fractions), f"{fractions} of the tolerances with {name}"


@pytest.mark.parametrize("kind", SORTED_SAMPLES)
@pytest.mark.parametrize("statistic", ONE_PER_RADIAL_FUNCTION)
def test_hard_data_sorted_and_shuffled(statistic, kind):
    z = SORTED_SAMPLES[kind](301, 80)
    x_row_count = 140 if statistic in TWO_SAMPLE_LOSSES else None
    shuffled = (
        torch.cat([torch.randperm(140), 140 + torch.randperm(161)]) if x_row_count else torch.randperm(301)
    )
    options = {"bandwidth": 10.0} if statistic.startswith("mmd") else {}
    assert_accurate_on_instruction_sets(statistic, z, x_row_count, orders=[slice(None), shuffled], **options)


@settings(max_examples=25)
@given(
    statistic=st.sampled_from(sorted(ALL_LOSSES)),
    seed=st.integers(0, 2**31),
    d=st.integers(64, 140),
    point_count=st.sampled_from([2, 4, 16, 100]),
    noise=st.sampled_from([0, 0.5, 1, 2, 8]),
    log_std=st.sampled_from([0, 0.2, 0.5]),
    decay=st.floats(0, 2),
    log_scale=st.floats(-2, 2),
    is_shuffled=st.booleans(),
    has_weights=st.booleans(),
)
def test_data_between_normal_and_hard(
    statistic, seed, d, point_count, noise, log_std, decay, log_scale, is_shuffled, has_weights
):
    """Near the guard's limits, where it accepts some tiles and declines others."""
    torch.manual_seed(seed)
    n = max(210, 25_000 // d)
    z = draw_repeated(n, d, point_count, noise) * draw_row_scales(n, log_std) * torch.logspace(0, -decay, d)
    z = z[torch.randperm(n)] if is_shuffled else z
    z *= 10**log_scale / z.std()
    x_row_count = n // 2 if statistic in TWO_SAMPLE_LOSSES else None
    options = {"bandwidth": 10**log_scale * d**0.5} if statistic.startswith("mmd") else {}
    if has_weights and statistic not in ("bhep", "bowman_foster"):
        options["weights"] = 0.5 + torch.rand(x_row_count or n)
    assert_accurate_on_instruction_sets(statistic, z, x_row_count, **options)


@pytest.mark.parametrize("statistic", ["cw_asymptotic", *TWO_SAMPLE_LOSSES])
def test_discrete_data_far_from_the_center(statistic):
    """Each float32 dot product of two rows of y adds equal terms, which all round the same way."""
    options = {"bandwidth": 13.0} if statistic.startswith("mmd") else {}
    for shift in torch.linspace(1, 4, 24):
        z = (torch.randn(40, 64) > 1.5).float()
        z[21:] += shift
        assert_accurate_on_instruction_sets(statistic, z, 21, **options)
