"""Compares the results of a backend of backends.py with the float64 reference."""

import math

import torch

from cwkernels.formulas.arguments import Arguments, Options
from cwkernels.formulas.radial_functions import INVERSE_SQRT
from cwkernels.formulas.reduction import Coefficients, Reduction, make_reduction

from ..accuracy import ReferenceResult, compute_error_fractions, compute_reference


def create_reduction(
    statistic,
    x,
    y=None,
    *,
    gamma=None,
    beta=0.5,
    bandwidth=None,
    unbiased=False,
    weights=None,
    y_weights=None,
):
    """Takes the keyword arguments of compute_reference. `bandwidth` is an ascending list."""
    if bandwidth is None:
        options = Options(statistic, beta if statistic == "bhep" else gamma, (), unbiased)
    else:
        options = Options(statistic, bandwidth[0], tuple(s / bandwidth[0] for s in bandwidth), unbiased)
    return make_reduction(Arguments(x, y, None, weights, y_weights, options), x.dtype is torch.float64)


def draw_cluster_at_threshold(statistic, dim, scaled_squared_norm, relative_std):
    """Returns the worst case for truncation errors: close rows at `scaled_squared_norm` from the center."""
    noise = torch.randn(100, dim)
    pair_scale = create_reduction(statistic, noise).coefficients.pair_scale
    offset = math.sqrt(scaled_squared_norm / pair_scale / dim)
    return offset * ((torch.arange(100) % 5 < 2)[:, None] + relative_std * noise)


def assert_within_tolerance(expected, outputs, batch_index, x_row_count, dtype):
    """A gradient that is None in `outputs` is left out of the comparison."""
    value, grad_x, grad_y = outputs[:3]
    gradient = expected.gradient.clone()
    for target, computed in (gradient[:x_row_count], grad_x), (gradient[x_row_count:], grad_y):
        if computed is not None:
            target.copy_(computed[batch_index])
    fractions = compute_error_fractions(expected, value[batch_index], gradient, dtype)
    assert all(fraction <= 1 for fraction in fractions), f"{fractions} of the tolerances"


def assert_accurate(backend, path, statistic, x, y=None, needs_grad=(True, True), **options):
    """Takes inputs and weights with or without a batch dimension. Returns the backend's outputs."""
    tensors = {"x": x, "y": y, **{name: options.pop(name, None) for name in ("weights", "y_weights")}}
    tensors = {name: t if x.ndim == 3 else t[None] for name, t in tensors.items() if t is not None}
    reduction = create_reduction(statistic, **tensors, **options)
    outputs = backend.run_reduction(path, reduction, tensors["x"], tensors.get("y"), needs_grad)
    for batch_index in range(len(tensors["x"])):
        element = {name: tensor[batch_index] for name, tensor in tensors.items()}
        expected = compute_reference(statistic, **element, **options)
        assert_within_tolerance(expected, outputs, batch_index, x.shape[-2], x.dtype)
    return outputs


def assert_cross_term_accurate(backend, path, x, y, needs_grad, y_weights=None):
    """Checks the mean of v_j (1 + |x_i - y_j|² / D)^(-1/2), whose cost is linear if one input is short."""
    z = torch.cat([x, y]).double().requires_grad_()
    terms = (1 + (z[: len(x), None] - z[len(x) :]).square().mean(-1)).rsqrt()
    value = (terms if y_weights is None else terms * y_weights).mean()
    (gradient,) = torch.autograd.grad(value, z)
    is_compared = torch.tensor(needs_grad).repeat_interleave(torch.tensor([len(x), len(y)]))
    expected = ReferenceResult(value.item(), gradient, value.item(), gradient[is_compared].norm().item())
    coefficients = Coefficients(pair_scale=1 / x.shape[1], xy=1 / (len(x) * len(y)))
    reduction = Reduction("cross_only", INVERSE_SQRT, coefficients)
    if y_weights is not None:
        reduction = reduction._replace(is_dynamic=True, y_weights=y_weights[None])
    outputs = backend.run_reduction(path, reduction, x[None], y[None], needs_grad)
    assert_within_tolerance(expected, outputs, 0, len(x), x.dtype)
