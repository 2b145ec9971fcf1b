"""The accuracy contract of docs/accuracy.md, against float64 direct differences of the same rounded input."""

import functools
import itertools
import math
from typing import NamedTuple

import torch

import cwkernels
from cwkernels.reference import hypergeometric

LOSSES = {
    "ni_cw": functools.partial(cwkernels.ni_cw, profile="asymptotic"),
    "ni_cw_exact": functools.partial(cwkernels.ni_cw, profile="exact"),
    "cw_exact": cwkernels.cw_distance,
    "cw_asymptotic": functools.partial(cwkernels.cw_distance, profile="asymptotic"),
    "sigreg": cwkernels.sigreg,
    "bhep": cwkernels.bhep,
    "bowman_foster": cwkernels.bowman_foster,
}
TWO_SAMPLE_LOSSES = {
    **{
        f"mmd_{name}": functools.partial(cwkernels.mmd, kernel=name)
        for name in ("gaussian", "laplacian", "imq")
    },
    "energy": cwkernels.energy_distance,
}


class ReferenceResult(NamedTuple):
    value: float
    gradient: torch.Tensor  # of x and y concatenated
    value_magnitude: float  # S: the sum of the terms' magnitudes
    gradient_magnitude: float  # G: the sum of the norms of the terms' gradients


def _make_exponential(compute_exponent, amplitude=1.0):
    """A kernel maps r² to its value and its exponent, which is 0 unless it is an exponential."""
    return lambda r2: (amplitude * torch.exp(-compute_exponent(r2)), compute_exponent(r2))


def _make_normality_kernels(statistic, row_count, d, gamma, beta):
    """Returns the kernel of a pair, that of a row and the origin, and the constant term."""
    if statistic in ("bhep", "bowman_foster"):
        b = beta**2 if statistic == "bhep" else (row_count * (d + 2) / 4) ** (2 / (d + 4)) / 2
        origin = _make_exponential(lambda r2: b / (2 + 2 * b) * r2, (1 + b) ** (-d / 2))
        return _make_exponential(lambda r2: b / 2 * r2), origin, (1 + 2 * b) ** (-d / 2)
    gamma = 0.5 if statistic == "sigreg" else (4 / (3 * row_count)) ** 0.4 if gamma is None else gamma
    tau, factor = (1, 1) if statistic.startswith("ni_cw") else (1 + gamma, (2 * math.pi) ** -0.5)
    factor *= 2 * math.pi * row_count if statistic == "sigreg" else 1

    def kernel(variance, r2):
        if statistic in ("ni_cw", "cw_asymptotic"):
            return factor * (variance + r2 / (d if statistic == "ni_cw" else d - 1.5)).rsqrt(), 0
        s = r2 / (2 * variance)
        return factor * variance**-0.5 * hypergeometric(s, d), s if d == 1 else 0

    pair, origin = functools.partial(kernel, 2 * gamma), functools.partial(kernel, gamma + tau)
    return pair, origin, factor * (2 * tau) ** -0.5


def _compute_distance(r2):
    return torch.where(r2 > 0, r2, 1).sqrt() * (r2 > 0)


def _make_distance_kernels(statistic, z, counts, bandwidth):
    """Returns the kernels to add up. `counts` says how many rows each row of `z` stands for."""
    if statistic == "energy":
        return [lambda r2: (-_compute_distance(r2), 0)]
    if bandwidth is None:
        squares = torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist").square()
        mean = (counts @ squares @ counts / (counts.sum() * (counts.sum() - 1))).item()
        bandwidth = [math.sqrt(factor * (mean or 1)) for factor in (1 / 8, 1 / 4, 1 / 2, 1, 2)]
    make_kernel = {
        "mmd_gaussian": lambda s: _make_exponential(lambda r2: r2 / (2 * s**2)),
        "mmd_laplacian": lambda s: _make_exponential(lambda r2: _compute_distance(r2) / s),
        "mmd_imq": lambda s: lambda r2: (s**2 / (s**2 + r2), 0),
    }[statistic]
    return [make_kernel(s) for s in (bandwidth if isinstance(bandwidth, list | tuple) else [bandwidth])]


def compute_reference(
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
    """For one batch element [N, D]. An exponential's magnitudes are scaled by 1 + its exponent."""
    inputs = [(x, weights)] if y is None else [(x, weights), (y, y_weights)]
    fractions = [torch.ones(len(rows)).double() if w is None else w.cpu().double() for rows, w in inputs]
    fractions = [fraction / fraction.sum() for fraction in fractions]
    counts = [1 / fraction.square().sum().item() for fraction in fractions]
    a = torch.cat(fractions)
    z = torch.cat([rows for rows, _ in inputs]).detach().cpu().double().masked_fill(a[:, None] == 0, 0)
    if statistic in TWO_SAMPLE_LOSSES:
        row_counts = torch.cat([fraction * count for fraction, count in zip(fractions, counts, strict=True)])
        pairs = _make_distance_kernels(statistic, z, row_counts, bandwidth)
    else:
        *pairs, origin, constant = _make_normality_kernels(statistic, min(counts), z.shape[1], gamma, beta)
    xs, ys = slice(0, len(x)), slice(len(x), None)
    if y is None:
        terms = [(pairs, xs, xs, 1), ([origin], xs, None, -2)]
    else:
        xx, yy = (1 / (1 - 1 / count) if unbiased else 1 for count in counts)
        constant, terms = 0.0, [(pairs, xs, xs, xx), (pairs, ys, ys, yy), (pairs, xs, ys, -2)]

    value, gradient, value_magnitude, gradient_magnitude = constant, torch.zeros_like(z), constant, 0.0
    for kernels, rows, columns, coefficient in terms:
        others, other_fractions = (
            (torch.zeros_like(z[:1]), 1) if columns is None else (z[columns], a[columns])
        )
        plain, scaled = torch.zeros_like(z), torch.zeros_like(z)
        for offset, kernel in itertools.product(range(0, len(z[rows]), 16), kernels):
            block = slice(offset, offset + 16)
            differences = z[rows][block, None] - others
            pair_weights = coefficient * a[rows][block, None] * other_fractions
            if unbiased and rows == columns:
                pair_weights.diagonal(offset).zero_()
            r2 = differences.square().sum(-1).requires_grad_()
            with torch.enable_grad():
                values, exponents = kernel(r2)
                (derivatives,) = torch.autograd.grad((pair_weights * values).sum(), r2)
            values, growth = pair_weights * values.detach(), 1 + torch.as_tensor(exponents).detach()
            value += values.sum().item()
            value_magnitude += (values * growth).abs().sum().item()
            for total, factors in (plain, 2 * derivatives), (scaled, 2 * derivatives * growth):
                total[rows][block] += torch.einsum("ij,ijk->ik", factors, differences)
                if columns is not None:
                    total[columns] -= torch.einsum("ij,ijk->jk", factors, differences)
        gradient += plain
        gradient_magnitude += max(plain.norm().item(), scaled.norm().item())
    return ReferenceResult(value, gradient, value_magnitude, gradient_magnitude)


def compute_error_fractions(expected, value, gradient, dtype):
    """Returns the errors of a value and of a gradient (or None) as fractions of their tolerances."""
    value_tolerance, gradient_tolerance = (1e-12, 1e-11) if dtype is torch.float64 else (1e-6, 2e-5)
    floor = 1e-300 if dtype is torch.float64 else 1e-30
    value_error = abs(float(value) - expected.value) / (value_tolerance * expected.value_magnitude + floor)
    if gradient is None:
        return value_error, 0.0
    allowed = gradient_tolerance * expected.gradient_magnitude + floor
    if gradient.dtype in (torch.float16, torch.bfloat16):
        info = torch.finfo(gradient.dtype)
        allowed += (info.eps / 2 * (expected.gradient.abs() + info.smallest_normal)).norm().item()
    return value_error, (gradient.cpu().double() - expected.gradient).norm().item() / allowed


def compute_value_and_grad(loss, *samples, **options):
    leaves = [sample.detach().requires_grad_() for sample in samples]
    value = loss(*leaves, **options)
    return value.detach(), torch.cat(torch.autograd.grad(value.sum(), leaves), -2)


def assert_accurate(statistic, *samples, **options):
    """Checks the public function with and without a gradient, and returns its value and gradient."""
    loss = (LOSSES | TWO_SAMPLE_LOSSES)[statistic]
    expected, dtype = compute_reference(statistic, *samples, **options), samples[0].dtype
    value, gradient = compute_value_and_grad(loss, *samples, **options)
    assert value.dtype is (torch.float64 if dtype is torch.float64 else torch.float32)
    assert gradient.dtype is dtype
    with torch.no_grad():
        value_alone = loss(*samples, **options)
    fractions = (
        *compute_error_fractions(expected, value, gradient, dtype),
        compute_error_fractions(expected, value_alone, None, dtype)[0],
    )
    assert all(fraction <= 1 for fraction in fractions), f"{fractions} of the tolerances"
    return value, gradient
