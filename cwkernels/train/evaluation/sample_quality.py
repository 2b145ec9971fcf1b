"""Scores of generated samples against real ones. They take tensors or arrays, and need no model."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import cwkernels

from ..devices import move_to_float64_device

PARZEN_FOLD_COUNT = 3
PARZEN_BLOCK_SIZE = 1 << 17
PARZEN_MAX_PAIR_COUNT = 400_000_000
CHUNK_ROW_COUNT = 500  # rows per matrix product


def _convert_inputs(min_row_count: int, **inputs: Any) -> tuple[Tensor, Tensor]:
    """Two inputs as finite float64 matrices [N, D] and [M, D] on one device. Both are copies."""
    a, b = (
        move_to_float64_device(x.detach()).to(torch.float64, copy=True)
        if isinstance(x, Tensor)
        else torch.from_numpy(np.array(x, np.float64))
        for x in inputs.values()
    )
    # An image matches its flattened form, but [C, H, W] does not match [H, W, C].
    shape_a, shape_b = ([size for size in x.shape[1:] if size != 1] for x in (a, b))
    is_flattened = min(len(shape_a), len(shape_b)) == 1 and math.prod(shape_a) == math.prod(shape_b)
    is_too_small = any(x.ndim == 0 or x.numel() == 0 or len(x) < min_row_count for x in (a, b))
    if is_too_small or not (shape_a == shape_b or is_flattened):
        raise ValueError(
            f"{' and '.join(inputs)} must have shapes [N, ...] and [M, ...] that differ only in the row "
            f"count, which must be at least {min_row_count}; got {list(a.shape)} and {list(b.shape)}"
        )
    for name, x in zip(inputs, (a, b), strict=True):
        if not x.isfinite().all():
            raise ValueError(f"{name} has a NaN or an infinity")
    return a.reshape(len(a), -1), b.reshape(len(b), -1).to(a.device)


def _center_and_rescale(a: Tensor, b: Tensor) -> float:
    """Subtract the mean of `a` from both, divide by the largest magnitude, in place, and return that."""
    mean = a.mean(0)
    scale = max(float(torch.linalg.vector_norm(x.sub_(mean), math.inf)) for x in (a, b)) or 1.0
    a /= scale
    b /= scale
    return scale


class _SquaredDistances(NamedTuple):
    """From some points to every sample."""

    nearest: Tensor  # [points]
    excess: Tensor  # [points, samples], after subtracting `nearest`


def _compute_distances(points: Tensor, samples: Tensor) -> Iterator[_SquaredDistances]:
    """In blocks that fit in the cache, because the bandwidth search reads them about 30 times."""
    sample_norms = torch.linalg.vector_norm(samples, dim=1).square_()
    for chunk in points.split(CHUNK_ROW_COUNT):
        # cdist would copy the samples and take square roots. A point's norm cancels in the excess.
        partial = torch.addmm(sample_norms, chunk, samples.T, alpha=-2)
        minimum = partial.amin(1)
        nearest = (minimum + chunk.square().sum(1)).clamp_(min=0)
        excess, row_count = partial.sub_(minimum[:, None]).float(), max(1, PARZEN_BLOCK_SIZE // len(samples))
        yield from map(_SquaredDistances, nearest.split(row_count), excess.split(row_count))


def parzen_log_likelihood(samples: Any, points: Any) -> tuple[float, float, float]:
    """The points' mean log density under Gaussians on the samples, its standard error, and the bandwidth.

    Each third of the points is scored with the bandwidth that is best for the other two.
    """
    from scipy.optimize import minimize_scalar

    samples, points = _convert_inputs(1, samples=samples, points=points)
    check_parzen_size(len(samples), len(points))
    scale, dimension = _center_and_rescale(samples, points), samples.shape[1]
    folds = [
        list(_compute_distances(points[k::PARZEN_FOLD_COUNT], samples)) for k in range(PARZEN_FOLD_COUNT)
    ]

    def compute_log_density(blocks: list[_SquaredDistances], log_bandwidth: float) -> Tensor:
        factor = -0.5 * math.exp(-2 * log_bandwidth)
        # Terms under e^-60 add nothing, and exp is several times slower where it underflows.
        sums = [(block.excess * factor).clamp_(min=-60).exp_().sum(1) for block in blocks]
        logs = torch.cat(sums).log() + factor * torch.cat([block.nearest for block in blocks])
        return logs - math.log(len(samples)) - dimension * (log_bandwidth + math.log(2 * math.pi) / 2)

    def find_log_bandwidth(blocks: list[_SquaredDistances]) -> float:
        # The optimal bandwidth² is a weighted mean of d²/D, so the nearest and farthest samples bracket it.
        nearest = float(torch.cat([block.nearest for block in blocks]).mean())
        farthest = nearest + float(torch.cat([block.excess.amax(1) for block in blocks]).mean())
        result = minimize_scalar(
            lambda log_bandwidth: -float(compute_log_density(blocks, log_bandwidth).mean()),
            bounds=[math.log(max(bound / dimension, 1e-16)) / 2 for bound in (nearest, farthest)],
            options={"xatol": 3e-3},
        )
        return float(result.x)

    log_bandwidths = [
        find_log_bandwidth([block for other in folds if other is not fold for block in other])
        for fold in folds
    ]
    scores = torch.cat(list(map(compute_log_density, folds, log_bandwidths)))
    return (
        float(scores.mean()) - dimension * math.log(scale),
        float(scores.std()) / len(scores) ** 0.5,
        scale * math.exp(sum(log_bandwidths) / PARZEN_FOLD_COUNT),
    )


def check_parzen_size(sample_count: int, point_count: int) -> None:
    if (
        sample_count < 1
        or point_count < PARZEN_FOLD_COUNT
        or sample_count * point_count > PARZEN_MAX_PAIR_COUNT
    ):
        raise ValueError(
            f"the Parzen score needs samples (--samples) >= 1, points (--points) >= {PARZEN_FOLD_COUNT} "
            f"and at most {PARZEN_MAX_PAIR_COUNT:,} pairs; got {sample_count:,} and {point_count:,}"
        )


def frechet_distance(a: Any, b: Any) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of features, [N, D] and [M, D]."""
    a, b = _convert_inputs(2, a=a, b=b)
    # With covariances RᵀR, the trace of their product's root is a nuclear norm, also when they are singular.
    root_a, root_b = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, "r").R for x in (a, b))
    trace = root_a.square().sum() + root_b.square().sum() - 2 * torch.linalg.svdvals(root_a @ root_b.T).sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + trace.clamp(min=0))


def energy_distance(a: Any, b: Any) -> float:
    """The unbiased estimate of 2 E|A - B| - E|A - A'| - E|B - B'| (Székely and Rizzo).

    Its expectation is 0 if the two distributions are equal and positive otherwise. A single row stands for a
    point mass.
    """
    a, b = _convert_inputs(1, a=a, b=b)
    scale = _center_and_rescale(a, b)

    a, b = (x.expand(max(2, len(x)), -1) for x in (a, b))
    return scale * float(cwkernels.energy_distance(a, b, unbiased=True))
