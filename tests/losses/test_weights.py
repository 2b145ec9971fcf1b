"""Row weights and masks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cwkernels
from cwkernels import reference
from cwkernels.formulas.arguments import make_arguments
from cwkernels.formulas.reduction import make_reduction

from ..accuracy import (
    LOSSES,
    TWO_SAMPLE_LOSSES,
    assert_accurate,
    compute_error_fractions,
    compute_reference,
    compute_value_and_grad,
)
from ..samples import SAMPLES

WEIGHTED_LOSSES = {
    name: LOSSES[name] for name in ("ni_cw", "ni_cw_exact", "sigreg", "cw_exact")
} | TWO_SAMPLE_LOSSES
ONE_SAMPLE = ("ni_cw", "ni_cw_exact", "sigreg")
X = torch.ones(6, 3)


def make_mask(row_count, layout):
    indices = torch.arange(row_count)
    return {"random": torch.rand(row_count) < 0.6, "padded": indices < row_count // 5, "last": indices < 0}[
        layout
    ] | (indices == (0 if layout == "padded" else row_count - 1))


@pytest.mark.parametrize("layout", ["random", "padded", "last"])
@pytest.mark.parametrize("statistic", WEIGHTED_LOSSES)
def test_mask_gives_the_result_of_the_kept_rows(backend, statistic, layout):
    for n, d in (9, 2), (12, 130), (200, 24):
        row_counts = [n] if statistic in ONE_SAMPLE else [n, n // 2 + 1]
        inputs = [torch.randn(count, d) + 0.3 * index for index, count in enumerate(row_counts)]
        masks = [make_mask(count, layout) for count in row_counts]
        expected = compute_reference(
            statistic, *(rows[mask] for rows, mask in zip(inputs, masks, strict=True))
        )
        for rows, mask in zip(inputs, masks, strict=True):
            rows[~mask] = torch.tensor([torch.nan, torch.inf, 1e38]).repeat(n)[: int((~mask).sum()), None]
        options = dict(zip(("weights", "y_weights"), (mask.to(backend) for mask in masks), strict=False))
        value, grad = compute_value_and_grad(
            WEIGHTED_LOSSES[statistic], *(z.to(backend) for z in inputs), **options
        )
        is_kept = torch.cat(masks)
        assert max(compute_error_fractions(expected, value, grad.cpu()[is_kept], torch.float32)) <= 1
        assert not grad.cpu()[~is_kept].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", SAMPLES)
def test_hard_data(device, kind, dtype):
    for statistic, d in ("ni_cw", 33), ("sigreg", 3):
        weights = (torch.rand(90) ** 4 * (torch.rand(90) < 0.8)).to(device)
        assert_accurate(statistic, SAMPLES[kind](90, d).to(device, dtype), weights=weights)


@given(
    statistic=st.sampled_from(list(WEIGHTED_LOSSES)),
    n=st.integers(2, 80),
    d=st.integers(1, 30),
    seed=st.integers(0, 999),
)
def test_random_weights(device, statistic, n, d, seed):
    torch.manual_seed(seed)
    scale = 10.0 ** torch.randint(-25, 25, ()).item()
    inputs = torch.randn(1 if statistic in ONE_SAMPLE else 2, n, d).to(device)
    names = (
        ["weights"]
        if statistic in ONE_SAMPLE
        else [["weights"], ["y_weights"], ["weights", "y_weights"]][seed % 3]
    )
    assert_accurate(statistic, *inputs, **{name: scale * torch.rand(n).to(device) for name in names})


def test_integer_weights_repeat_rows(device):
    x, y = torch.randn(2, 20, 5, dtype=torch.float64, device=device)
    counts = torch.randint(4, (20,), device=device)
    for loss, options in (cwkernels.cw_distance, {"gamma": 0.3}), (cwkernels.energy_distance, {}):
        torch.testing.assert_close(
            loss(x, y, weights=counts, **options), loss(x.repeat_interleave(counts, 0), y, **options)
        )


@pytest.mark.parametrize("name", ["ni_cw", "sigreg", "cw_distance", "mmd", "energy_distance"])
def test_each_batch_element_has_its_own_weights(device, name):
    inputs = torch.randn(1 if name in ONE_SAMPLE else 2, 4, 70, 6, dtype=torch.float64, device=device)
    padding_mask = torch.arange(70, device=device) < torch.tensor([[70], [3], [40], [65]], device=device)
    for weights in padding_mask, padding_mask.long(), torch.rand(70, 4, device=device).T, padding_mask[2]:
        actual, expected = (
            compute_value_and_grad(getattr(package, name), *inputs, weights=weights)
            for package in (cwkernels, reference)
        )
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)


def test_masked_nan_reaches_no_derivative(device):
    x, tangent = torch.randn(2, 9, 3, dtype=torch.float64, device=device)
    mask = torch.arange(9, device=device) % 3 > 0
    x[~mask] = tangent[~mask] = torch.nan

    def differentiate_along(function):
        return lambda x: torch.func.jvp(function, (x,), (tangent,))[1]

    def compute_loss(x):
        return cwkernels.ni_cw(x, weights=mask)

    def compute_expected_loss(x):
        return reference.ni_cw(x[mask])

    for transform in (
        differentiate_along,
        lambda loss: differentiate_along(torch.func.grad(loss)),
        lambda loss: differentiate_along(differentiate_along(torch.func.grad(loss))),
    ):
        torch.testing.assert_close(transform(compute_loss)(x), transform(compute_expected_loss)(x))


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (torch.tensor([1.0, 1, 1, 1, 1, -1e-9]), ValueError, "not negative"),
        (-torch.ones(6), ValueError, "not negative"),
        (torch.zeros(6), ValueError, "not all zero"),
        (torch.zeros(6, dtype=torch.bool), ValueError, "all False"),
        (torch.tensor([1, 1, 1, 1, 1, torch.nan]), ValueError, "finite"),
        (torch.tensor([1, 1, 1, 1, 1, torch.inf]), ValueError, "finite"),
        (torch.ones(5), ValueError, r"shape \[6\].*got shape \[5\]"),
        (torch.ones(6, 1), ValueError, r"got shape \[6, 1\]"),
        (torch.ones(6, device="meta"), ValueError, "on meta"),
        (torch.ones(6, requires_grad=True), ValueError, "requires grad"),
        (torch.ones(6, dtype=torch.cfloat), TypeError, "complex"),
        ([1] * 6, TypeError, "got list"),
    ],
)
def test_invalid_weights(weights, error, message):
    with pytest.raises(error, match=message):
        cwkernels.ni_cw(X, weights=weights)
    with pytest.raises(error, match=message):
        cwkernels.mmd(X, X, y_weights=weights)


def test_invalid_weights_in_a_batch(device):
    x, mask = (
        torch.randn(3, 6, 2, device=device),
        torch.tensor([[True], [False], [True]], device=device).expand(3, 6),
    )
    if device == "cpu":
        with pytest.raises(ValueError, match="batch element 1"):
            cwkernels.ni_cw(x, weights=mask)
    else:
        assert cwkernels.ni_cw(x, weights=mask).isnan().tolist() == [False, True, False]


def test_unbiased_needs_two_rows_where_weights_cannot_be_read():
    x = X.to("meta")
    arguments = make_arguments("mmd_imq", x, x[:1], 1.0, x[:, 0], unbiased=True)
    with pytest.raises(ValueError, match="at least 2 rows"):
        make_reduction(arguments, is_float64=False)


def test_y_weights_need_y():
    with pytest.raises(ValueError, match="y_weights was given without y"):
        cwkernels.cw_distance(X, y_weights=X[:, 0])


DERIVATIVES = {
    "jvp": lambda loss, constant: torch.func.jvp(lambda c: loss(X, c), (constant,), (constant,)),
    "backward_through_vmap": lambda loss, constant: (
        torch.vmap(loss, (None, 0))(X, constant[None].requires_grad_()).sum().backward()
    ),
    # An operation inside the inner transform hides that its result requires grad in the outer one.
    "grad_of_grad": lambda loss, constant: torch.func.grad(
        lambda c: torch.func.grad(lambda x: loss(x, c * 1))(X).sum()
    )(constant),
    "grad_of_jvp": lambda loss, constant: torch.func.grad(
        lambda c: torch.func.jvp(lambda x: loss(x, c * 1), (X,), (X,))[1]
    )(constant),
}


@pytest.mark.parametrize("differentiate", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize(
    ("name", "shape"), [("weights", (6,)), ("y_weights", (6,)), ("bandwidth", ()), ("bandwidth", (2,))]
)
def test_derivative_of_a_constant_raises(differentiate, name, shape):
    with pytest.raises((TypeError, ValueError), match=name.removeprefix("y_")):
        differentiate(lambda x, constant: cwkernels.mmd(x, X, **{name: constant}), torch.ones(shape))
