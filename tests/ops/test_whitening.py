"""The CPU's whitening kernel against autograd through plain torch."""

import pytest
import torch

from cwkernels.ops.whitening import whiten_rows


def whiten_in_torch(x):
    centered = x - x.mean(-2, keepdim=True)
    factor = torch.linalg.cholesky(centered.mT @ centered / x.shape[-2])
    return centered @ torch.linalg.inv(factor).mT


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-11)])
@pytest.mark.parametrize("shape", [(3, 1), (49, 7), (5, 40, 17), (2, 700, 33), (3500, 16), (600, 257)])
def test_values_and_gradients_match_float64(backend, set_threads, shape, dtype, tolerance):
    set_threads(3 if shape[-1] < 100 else 1)
    dim = shape[-1]
    x = (torch.randn(shape) @ (torch.eye(dim) + 1) * torch.logspace(-3, 3, dim) + 1).to(backend, dtype)
    x, grad_output = x.mT.contiguous().mT.requires_grad_(), torch.randn(shape).to(x)
    x_float64 = x.detach().double().requires_grad_()
    actual, expected = whiten_rows(x), whiten_in_torch(x_float64)
    (gradient,) = torch.autograd.grad(actual, x, grad_output)
    (expected_gradient,) = torch.autograd.grad(expected, x_float64, grad_output.double())
    assert (actual - expected).norm() <= tolerance * expected.norm()
    assert ((gradient - expected_gradient).norm(dim=-2) <= tolerance * expected_gradient.norm(dim=-2)).all()
    assert torch.equal(whiten_rows(x.detach()), actual)


def test_second_and_batched_derivatives():
    x = torch.randn(2, 7, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(whiten_rows, x, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(whiten_rows, x)
