"""The scores of the combined test's parts, for the observed rows and for each draw from the null.

Given the mean and covariance of normal data, its whitened rows are uniformly distributed over all whitened
samples. So simulated samples that are projected on the observed axes are exchangeable with the observed one.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends.blocks import split_range
from ..losses.classical import compute_kurtosis
from .axes import compute_normal_quantiles, compute_quantile_distance, find_leading_axis, sort_projections
from .progress import ProgressCallback
from .single_statistic import ELEMENTS_PER_CHUNK, compute_scores, simulate_samples

OVERALL_PARTS = ("cw", "heavy_tails", "light_tails")
# Without whitening there are no whitened columns, and one principal axis.
AXIS_PARTS = ("column", "whitened_column", "principal_axis")

_MIN_BLOCK_ROW_COUNT = 1024
_MIN_BLOCK_ROWS_PER_COLUMN = 8
_MAX_POLYNOMIAL_DEGREE = 5
# A block of normal data has covariance eigenvalues above 0.4, relative to the whole sample's.
_MIN_BLOCK_EIGENVALUE = 1e-4


class Sample(NamedTuple):
    rows: Tensor  # [N, D] in float32; principal components if the test whitens
    column_axes: Tensor | None  # as in Whitening.make_column_axes; None without whitening


class PartScores(NamedTuple):
    """Larger scores are less normal."""

    scores: Tensor  # [1 + draws, parts] with the observed sample first, in float64 on the CPU
    worst_axes: list[int]  # the observed sample's worst axis within each axis part


def _project_on_columns(rows: Tensor, column_axes: Tensor | None) -> list[Tensor]:
    """Returns the sorted projections [..., axes, N] of each part before the principal axes."""
    if column_axes is None:
        return [sort_projections(rows.mT.clone(memory_format=torch.contiguous_format))]
    return [sort_projections(axes @ rows.mT) for axes in column_axes.chunk(2)]


def _project_on_principal_axes(rows: Tensor, whiten: bool) -> Tensor:
    if whiten:
        return sort_projections(rows.mT.clone(memory_format=torch.contiguous_format))
    return sort_projections(find_leading_axis(rows) @ rows.mT)


def _compute_overall_scores(rows: Tensor) -> Tensor:
    kurtosis = compute_kurtosis(rows).cpu().double().log()
    return torch.stack([compute_scores(rows, "cw")[0], kurtosis, -kurtosis], -1)


def compute_direct_scores(
    samples: Sequence[Sample], draws: int, generator: torch.Generator, progress: ProgressCallback
) -> list[PartScores]:
    """Simulates whole samples, which all batch elements share."""
    (row_count, dim), whiten = samples[0].rows.shape, samples[0].column_axes is not None
    first_axis_part = len(OVERALL_PARTS)
    shape = len(samples), 1 + draws, first_axis_part + 2 + whiten
    scores = torch.empty(shape, dtype=torch.float64, device="cpu")

    def score_rows(rows: Tensor, indices: range, target: slice) -> list[Tensor]:
        """Fills scores[indices, target], and returns the last element's distances along each part's axes."""
        elements = slice(indices.start, indices.stop)
        principal = compute_quantile_distance(_project_on_principal_axes(rows, whiten), whiten)
        scores[elements, target, :first_axis_part] = _compute_overall_scores(rows)
        scores[elements, target, -1] = principal.amax(-1).cpu()
        for index in indices if whiten else indices[:1]:
            projections = _project_on_columns(rows, samples[index].column_axes)
            distances = [compute_quantile_distance(part, whiten) for part in projections]
            worst = torch.stack([part.amax(-1) for part in distances], -1).cpu()
            scores[index if whiten else elements, target, first_axis_part:-1] = worst
        return [*distances, principal]

    for chunk, rows in simulate_samples((draws, row_count, dim), whiten, generator, progress):
        score_rows(rows, range(len(samples)), slice(chunk.start + 1, chunk.stop + 1))
    results = []
    for index, sample in enumerate(samples):
        distances = score_rows(sample.rows[None], range(index, index + 1), slice(1))
        results.append(PartScores(scores[index], [int(part.argmax()) for part in distances]))
    return results


def count_blocks(row_count: int, dim: int) -> int:
    return max(1, row_count // max(_MIN_BLOCK_ROW_COUNT, _MIN_BLOCK_ROWS_PER_COLUMN * dim))


def count_simulated_blocks(block_count: int, draws: int) -> int:
    return max(min(draws, 999), 2 * block_count)


def _whiten_blocks(blocks: Tensor) -> Tensor:
    """Whitens each block symmetrically, which moves the axes least."""
    centered = blocks.cpu().double()
    centered = centered - centered.mean(-2, keepdim=True)
    eigenvalues, eigenvectors = torch.linalg.eigh(centered.mT @ centered / blocks.shape[-2])
    inverse_root = eigenvectors * eigenvalues.clamp(min=_MIN_BLOCK_EIGENVALUE).rsqrt().unsqueeze(-2)
    return (centered @ (inverse_root @ eigenvectors.mT)).to(blocks)


@functools.lru_cache(maxsize=8)
def _make_polynomial_basis(row_count: int, whiten: bool, device: torch.device) -> Tensor:
    """Returns orthonormal polynomials of the normal quantiles. Whitening fixes degrees 0 and 1."""
    powers = torch.linalg.vander(compute_normal_quantiles(row_count), N=_MAX_POLYNOMIAL_DEGREE + 1)
    return torch.linalg.qr(powers)[0][:, 2 * whiten :].to(device, torch.float32)


def _compute_block_features(blocks: Tensor, column_axes: Tensor | None) -> Tensor:
    """Returns each block's overall scores, then each axis's Q-Q curve as coefficients and a distance.

    The coefficients have signs, so their sum over blocks is as sensitive as one curve of all the rows.
    """
    whiten = column_axes is not None
    parts = [*_project_on_columns(blocks, column_axes), _project_on_principal_axes(blocks, whiten)]
    projections = torch.cat(parts, -2)
    coefficients = projections @ _make_polynomial_basis(blocks.shape[-2], whiten, blocks.device)
    distances = compute_quantile_distance(projections, whiten).unsqueeze(-1)
    axis_features = torch.cat([coefficients, distances], -1).flatten(1).cpu().double()
    return torch.cat([_compute_overall_scores(blocks), axis_features], -1)


def compute_block_scores(
    sample: Sample, draws: int, generator: torch.Generator, progress: ProgressCallback
) -> PartScores:
    """Shuffles the rows into K blocks and pools those with simulated ones. A draw is any K of the pool."""
    (row_count, dim), column_axes, device = sample.rows.shape, sample.column_axes, sample.rows.device
    whiten, block_count = column_axes is not None, count_blocks(row_count, dim)
    block_row_count, simulated_count = row_count // block_count, count_simulated_blocks(block_count, draws)
    pool_size, axis_counts = block_count + simulated_count, [dim] * 3 if whiten else [dim, 1]
    features_per_axis = _MAX_POLYNOMIAL_DEGREE + 2 - 2 * whiten
    feature_count = len(OVERALL_PARTS) + sum(axis_counts) * features_per_axis
    features = torch.empty(pool_size, feature_count, dtype=torch.float64, device="cpu")

    order = torch.randperm(row_count, generator=generator, device=device)
    indices = order[: block_count * block_row_count].view(block_count, -1)
    for chunk in split_range(0, block_count, max(1, ELEMENTS_PER_CHUNK // (block_row_count * dim))):
        blocks = sample.rows[indices[chunk]]
        features[chunk] = _compute_block_features(_whiten_blocks(blocks) if whiten else blocks, column_axes)
        progress(chunk.stop / pool_size)
    for chunk, blocks in simulate_samples(
        (simulated_count, block_row_count, dim),
        whiten,
        generator,
        lambda fraction: progress((block_count + fraction * simulated_count) / pool_size),
    ):
        features[block_count:][chunk] = _compute_block_features(blocks, column_axes)
    features = (features - features.mean(0)) / features.std(0)

    def score_subsets(sums: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        overall, axis_features = sums.tensor_split([len(OVERALL_PARTS)], -1)
        distances = axis_features.unflatten(-1, (-1, features_per_axis)).norm(dim=-1).split(axis_counts, -1)
        return torch.cat([overall, *(part.amax(-1, keepdim=True) for part in distances)], -1), distances

    observed, distances = score_subsets(features[:block_count].sum(0, keepdim=True))
    scores = observed.repeat(1 + draws, 1)
    for chunk in split_range(1, 1 + draws, max(1, ELEMENTS_PER_CHUNK // max(pool_size, feature_count))):
        keys = torch.rand(chunk.stop - chunk.start, pool_size, generator=generator, device=device)
        subsets = keys.topk(block_count, sorted=False).indices.cpu()
        scores[chunk] = score_subsets(torch.nn.functional.embedding_bag(subsets, features, mode="sum"))[0]
    return PartScores(scores, [int(part.argmax()) for part in distances])
