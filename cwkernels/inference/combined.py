"""The combined test of normality: the least p-value of several parts, calibrated by the same draws."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._precision import disable_autocast
from .axes import Whitening, find_leading_axis, whiten_sample
from .parts import (
    AXIS_PARTS,
    OVERALL_PARTS,
    PartScores,
    Sample,
    compute_block_scores,
    compute_direct_scores,
    count_blocks,
    count_simulated_blocks,
)
from .progress import ProgressCallback, map_progress
from .single_statistic import count_operations

# Normal data has an outlier with at most this probability, which is all that the check adds to the level.
_OUTLIER_PROBABILITY = 1e-6
# Without whitening, values are clamped to this, so that their fourth powers fit in float32.
_MAX_MAGNITUDE = 1e6
_NORMAL_INTERQUARTILE_RANGE = 1.349
_SIMILAR_DISTANCE_RATIO = 0.8


class Outcome(NamedTuple):
    """The fields of NormalityResult for one batch element."""

    statistic: float = math.nan
    pvalue: float = math.nan
    null_mean: float = math.nan
    part: str | None = None
    part_pvalues: dict[str, float] | None = None
    column: int | None = None
    direction: Tensor | None = None
    row: int | None = None


def count_combined_operations(x: Tensor, whiten: bool, draws: int) -> float:
    """Returns the cost per draw of testing `x` [B, N, D]."""
    batch_size, row_count, dim = x.shape
    block_count = count_blocks(row_count, dim)
    shared = count_operations(row_count // block_count, dim, "cw", whiten)
    per_element = row_count // block_count * dim * (3000 + 4 * dim * whiten)
    if block_count == 1:
        return shared + (batch_size if whiten else 1) * per_element
    pool_size = block_count + count_simulated_blocks(block_count, draws)
    return batch_size * ((shared + per_element) * pool_size / draws + 3000 * (pool_size + block_count * dim))


def _bound_log_tail(squared_norm: float, dim: int, row_count: float) -> float:
    """Returns Chernoff's bound on log P(|row|² >= squared_norm), for `dim` whitened coordinates.

    |row|² / (N - 1) has the beta distribution with parameters dim / 2 and (N - 1 - dim) / 2.
    """
    mean, value = dim / (row_count - 1), min(squared_norm / (row_count - 1), 1 - 1e-6)
    if value <= mean:
        return 0.0
    divergence = mean * math.log(mean / value) + (1 - mean) * (math.log1p(-mean) - math.log1p(-value))
    return -(row_count - 1) / 2 * divergence


def _find_outlier(sample: Sample) -> int | None:
    """Returns a row whose norm, or one of whose cells, normal data all but never reaches."""
    rows, axes = sample
    row_count, dim = rows.shape
    cells = rows if axes is None else rows @ axes[:dim].mT
    for norms, norm_dim in (cells.abs().amax(1), 1), (rows.norm(dim=1), dim):
        # N(0, I) is the limit of a whitened sample of infinitely many rows.
        bound = _bound_log_tail(float(norms.max()) ** 2, norm_dim, 1e18 if axes is None else row_count)
        if bound + math.log(2 * row_count * dim / norm_dim) < math.log(_OUTLIER_PROBABILITY):
            return int(norms.argmax())
    return None


def _rank_samples(scores: Tensor) -> tuple[Tensor, Tensor, int]:
    """Returns the ranks and z-scores [parts, 1 + draws], and how many samples are as extreme as the first.

    Samples are ordered by their least rank, and then by their largest z-score. Every step treats them all
    alike, so under the null the observed sample's position is uniform.
    """
    scores = scores.mT.contiguous()
    count, ordered = scores.shape[1], scores.sort().values
    ranks = count - torch.searchsorted(ordered, scores)
    # Quartiles, because one extreme score would set the standard deviation.
    lower, median, upper = (ordered[:, round(q * (count - 1)), None] for q in (0.25, 0.5, 0.75))
    z_scores = ((scores - median) * _NORMAL_INTERQUARTILE_RANGE / (upper - lower)).nan_to_num(0.0, 0.0, 0.0)
    least, largest = ranks.amin(0), z_scores.amax(0)
    is_extreme = (least < least[0]) | (least == least[0]) & (largest >= largest[0])
    return ranks, z_scores, int(is_extreme.sum())


def _choose_axis_part(ranks: list[int], distances: list[float]) -> int:
    """Returns the first of the parts of least rank that has nearly their largest distance.

    The parts are in the order of AXIS_PARTS, so a column is preferred to an axis that is close to it.
    """
    tied = [part for part, rank in enumerate(ranks) if rank == min(ranks)]
    largest = max(distances[part] for part in tied)
    return next(part for part in tied if distances[part] >= _SIMILAR_DISTANCE_RATIO * largest)


def _make_direction(sample: Sample, whitening: Whitening | None, part: str, index: int) -> Tensor:
    """Returns axis `index` of an axis part, in the coordinates of the input."""
    axis = torch.zeros(sample.rows.shape[1], dtype=torch.float64, device="cpu")
    axis[index] = 1
    if part == "column":
        return axis
    if whitening is None:
        return find_leading_axis(sample.rows)[0].cpu().double()
    return whitening.convert_axis(axis if part == "principal_axis" else whitening.loadings[index])


def _combine_parts(sample: Sample, whitening: Whitening | None, part_scores: PartScores) -> Outcome:
    scores, worst_axes = part_scores
    all_ranks, z_scores, extreme_count = _rank_samples(scores)
    axis_names = [name for name in AXIS_PARTS if whitening or name != "whitened_column"]
    names, first_axis_part = [*OVERALL_PARTS, *axis_names], len(OVERALL_PARTS)
    ranks, statistics = all_ranks[:, 0].tolist(), z_scores.amax(0)
    axis_part = _choose_axis_part(ranks[first_axis_part:], scores[0, first_axis_part:].tolist())
    axis_name, axis_index, row = axis_names[axis_part], worst_axes[axis_part], _find_outlier(sample)
    if row is not None and extreme_count > 1:
        part, extreme_count = "outlier", 1
    elif ranks[first_axis_part + axis_part] == min(ranks):
        part = axis_name
    else:
        part = names[min(range(first_axis_part), key=lambda i: (ranks[i], -float(z_scores[i, 0])))]
    return Outcome(
        statistic=float(statistics[0]),
        pvalue=extreme_count / len(scores),
        null_mean=float(statistics[1:].mean()),
        part=part,
        part_pvalues={name: rank / len(scores) for name, rank in zip(names, ranks, strict=True)},
        column=None if axis_name == "principal_axis" else axis_index,
        direction=_make_direction(sample, whitening, axis_name, axis_index),
        row=row,
    )


def run_combined_test(
    x: Tensor, whiten: bool, draws: int, seed: int, progress: ProgressCallback
) -> list[Outcome]:
    """Tests each element of `x` [B, N, D], which is finite and, if `whiten`, has independent columns."""
    if len(x) == 0:
        return []
    whitenings: list[Whitening | None] = [None] * len(x)
    if whiten:
        batch = whiten_sample(x)
        whitenings = [Whitening(*fields) for fields in zip(*batch, strict=True)]
        rows, axes = (part.float().to(x.device) for part in (batch.rows, batch.make_column_axes()))
        samples = [Sample(*fields) for fields in zip(rows, axes, strict=True)]
    else:
        clamped = x.to(torch.promote_types(x.dtype, torch.float32)).clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        samples = [Sample(rows, None) for rows in clamped.float()]
    generator = torch.Generator(x.device)
    with disable_autocast(samples[0].rows):
        if count_blocks(*x.shape[1:]) == 1:
            scores = compute_direct_scores(samples, draws, generator.manual_seed(seed), progress)
        else:
            scores = [
                compute_block_scores(
                    sample, draws, generator.manual_seed(seed), map_progress(progress, i, len(x))
                )
                for i, sample in enumerate(samples)
            ]
        return [_combine_parts(*fields) for fields in zip(samples, whitenings, scores, strict=True)]
