"""Hessian products, on every kernel path and in blocked torch, against autograd of the reference."""

import pytest
import torch

import cwkernels
from cwkernels import reference
from cwkernels.backends.blocked import make_blocked
from cwkernels.formulas.arguments import Options
from cwkernels.formulas.reduction import make_static_reduction

from ..samples import SAMPLES
from .test_torch_features import FORMULAS

HESSIAN_OPERATOR = torch.ops.cwkernels._hessian_product


def multiply_blocked(statistic, z, v, x_row_count, can_read):
    reduction = make_static_reduction(Options(statistic), x_row_count, len(z) - x_row_count, z.shape[1], True)
    blocked = make_blocked(reduction, z, x_row_count, can_read)
    return torch.cat(
        [blocked.multiply_hessian_rows(z.double(), v.double(), rows) for rows in blocked.blocks]
    ).to(v)


def multiply_hessian(name, package, x, v):
    return torch.autograd.functional.vhp(lambda x: FORMULAS[name](package, x).sum(), x, v)[1]


def assert_matches_reference(name, x, v):
    expected = multiply_hessian(name, reference, x.double(), v.double())
    error = (multiply_hessian(name, cwkernels, x, v) - expected).norm()
    assert error <= (1e-8 if x.dtype is torch.float64 else 2e-5) * expected.norm()


@pytest.mark.parametrize(("kind", "d"), [("duplicates", 1), ("duplicates", 12), ("near_clusters", 12)])
def test_gradcheck_on_every_kernel_path(backend, kind, d):
    x = SAMPLES[kind](70, d).to(backend).requires_grad_()
    for loss in cwkernels.ni_cw, cwkernels.cw_distance:
        assert torch.autograd.gradcheck(loss, x, fast_mode=True, atol=1e-8)
        assert torch.autograd.gradgradcheck(loss, x, fast_mode=True, atol=1e-8)


@pytest.mark.parametrize(
    ("kind", "scale"), [*((kind, 1) for kind in SAMPLES), ("normal", 1e7), ("duplicates", 1e6)]
)
@pytest.mark.parametrize("name", ["ni_cw", "two_sample"])
def test_float32_second_derivatives_on_hard_data(device, name, kind, scale):
    x = (scale * SAMPLES[kind](1100 if name == "ni_cw" else 40, 3)).to(device, torch.float32)
    assert_matches_reference(name, x, torch.randn_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", SAMPLES)
def test_gram_products_on_hard_data(device, kind, dtype):
    x = SAMPLES[kind](150, 19).to(device, dtype)
    for name in "ni_cw", "bhep", "masked", "mmd_imq":
        assert_matches_reference(name, x, torch.randn_like(x) + 1e4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(1, 9), (3, 3000), (33, 8), (131, 70), (3, 45, 11)])
def test_shapes_with_partial_tiles(backend, set_threads, shape, threads):
    set_threads(threads)
    x = torch.randn(shape, dtype=torch.float64, device=backend)
    for name in (
        "ni_cw",
        "tensor_gamma",
        *(["two_sample", "fixed_first_sample"] if 2 < shape[-2] < 99 else []),
    ):
        assert_matches_reference(name, x, torch.randn(x.mT.shape).to(x).mT)


def test_many_panels(set_threads):
    """Enough for the gradient to be flushed more than once."""
    set_threads(2)
    x, v = torch.randn(2, 2300, 10)
    torch.testing.assert_close(
        multiply_hessian("ni_cw", cwkernels, x, v),
        multiply_blocked("ni_cw", x, v, len(x), True),
        rtol=1e-6,
        atol=1e-12,
    )


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize(("statistic", "x_rows"), [("ni_cw", 60), ("cw_exact", 45), ("bowman_foster", 60)])
def test_the_path_for_other_devices_agrees_with_the_kernel(kind, statistic, x_rows):
    z, v = SAMPLES[kind](60, 10).float(), torch.randn(60, 10)
    expected = HESSIAN_OPERATOR(z, v, None, x_rows, None, statistic)
    for can_read in False, True:
        actual = multiply_blocked(statistic, z, v, x_rows, can_read)
        assert (actual - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("dim", [3, 20])
def test_nonfinite_input_affects_only_its_batch_element(device, dim, bad):
    for poisoned in 0, 1:
        inputs = torch.randn(2, 2, 40, dim, device=device)
        inputs[poisoned, 0, 7, 1] = bad
        actual = HESSIAN_OPERATOR(*inputs, None, 40, None, "ni_cw")
        assert actual.isfinite().all(2).all(1).tolist() == [False, True]


@pytest.mark.parametrize(("v_rows", "x_rows"), [(4, 5), (5, 6), (5, 0)])
def test_a_replayed_graph_cannot_make_the_kernel_read_past_its_input(v_rows, x_rows):
    with pytest.raises(ValueError, match="tangent of shape"):
        HESSIAN_OPERATOR(torch.ones(5, 2), torch.ones(v_rows, 2), None, x_rows, None, "ni_cw")
