"""The axes along which the combined test looks, and how far a projection is from normal."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_POWER_ITERATION_COUNT = 8
# Royston's corrections to the two outermost Shapiro–Wilk weights, as polynomials in N^(-1/2).
_ROYSTON_POLYNOMIALS = (
    (-2.706056, 4.434685, -2.071190, -0.147981, 0.221157, 0.0),
    (-3.582633, 5.682633, -1.752461, -0.293762, 0.042981, 0.0),
)


class Whitening(NamedTuple):
    """x = mean + (rows * singular_values) @ loadings.mT * std, in float64 on the CPU."""

    rows: Tensor  # [..., N, D]: the principal components of the correlation matrix, with unit variance
    singular_values: Tensor  # [..., 1, D]
    loadings: Tensor  # [..., D, D], orthogonal
    std: Tensor  # [..., 1, D]

    def make_column_axes(self) -> Tensor:
        """Returns [2 D, D]: the unit vectors that map `rows` to the columns and to the whitened columns."""
        return torch.cat([self.loadings * self.singular_values, self.loadings], -2)

    def convert_axis(self, axis: Tensor) -> Tensor:
        """Returns the unit vector v for which x @ v is an increasing linear function of rows @ axis."""
        direction = self.loadings @ (axis / self.singular_values[0].clamp(min=1e-150))
        direction = direction * (self.std.min() / self.std[0])
        direction = direction / direction.abs().max()
        return direction / direction.norm()


def factorize_sample(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns whitened rows, a triangular factor and std, such that x = mean + rows @ factor * std.

    It takes finite rows and uses QR, which unlike the covariance matrix survives an outlier of 1e9.
    """
    x = x.cpu().double()
    magnitude = torch.frexp(x.abs().amax(-2, keepdim=True)).exponent.sub(1).double().exp2()
    x = x / magnitude
    x -= x.mean(-2, keepdim=True)
    norms, scale = x.norm(dim=-2, keepdim=True), math.sqrt(x.shape[-2])
    orthonormal, triangular = torch.linalg.qr(x.div_(norms))
    return orthonormal.mul_(scale), triangular, norms / scale * magnitude


def whiten_sample(x: Tensor) -> Whitening:
    rows, triangular, std = factorize_sample(x)
    left, singular_values, right = torch.linalg.svd(triangular)
    # Fixed signs make the result independent of the columns' order.
    signs = right.mT.take_along_dim(right.mT.abs().argmax(-2, keepdim=True), -2).sign()
    return Whitening(rows @ (left * signs), singular_values.unsqueeze(-2), right.mT * signs, std)


def find_leading_axis(x: Tensor) -> Tensor:
    """Returns [..., 1, D]: about the direction of the largest second moment, by power iteration."""
    x = x / x.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)
    axis = x.take_along_dim(x.norm(dim=-1, keepdim=True).argmax(-2, keepdim=True), -2)
    for _ in range(_POWER_ITERATION_COUNT):
        axis = torch.nn.functional.normalize(axis @ x.mT @ x, dim=-1)
    return axis


def sort_projections(projections: Tensor) -> Tensor:
    """Sorts the last dimension, and may overwrite `projections`."""
    if not projections.is_cpu:
        return projections.sort().values
    # NumPy's vectorized sort is over ten times as fast as torch's.
    projections.numpy().sort()
    return projections


def compute_normal_quantiles(count: int) -> Tensor:
    """Returns Blom's approximation to the expected order statistics of N(0, 1)."""
    ranks = torch.arange(1, count + 1, dtype=torch.float64, device="cpu")
    return torch.special.ndtri((ranks - 0.375) / (count + 0.25))


@functools.lru_cache(maxsize=8)
def make_target_quantiles(count: int, is_standardized: bool, device: torch.device) -> Tensor:
    """Returns what a sorted normal projection is compared with.

    For standardized values it is sqrt(N) times the Shapiro–Wilk weights, so that the mean squared difference
    is 2 - 2 sqrt(W).
    """
    quantiles = compute_normal_quantiles(count)
    if is_standardized:
        quantiles /= quantiles.norm()
        outer_count = 0 if count < 4 else 1 if count < 6 else 2
        for index, polynomial in enumerate(_ROYSTON_POLYNOMIALS[:outer_count]):
            quantiles[-1 - index] += float(np.polyval(polynomial, count**-0.5))
            quantiles[index] = -quantiles[-1 - index]
        inner = quantiles[outer_count : count - outer_count]
        inner *= (1 - 2 * quantiles[:outer_count].square().sum()).sqrt() / inner.norm()
        quantiles *= math.sqrt(count)
    return quantiles.to(device, torch.float32)


def compute_quantile_distance(sorted_projections: Tensor, is_standardized: bool) -> Tensor:
    """Returns the distance of each projection from the target quantiles, and overwrites the projections."""
    target = make_target_quantiles(sorted_projections.shape[-1], is_standardized, sorted_projections.device)
    return torch.linalg.vector_norm(sorted_projections.sub_(target), dim=-1)
