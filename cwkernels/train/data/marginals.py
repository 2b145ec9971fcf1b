"""The marginal distribution of each column of a table, and samples that follow it."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .column_statistics import UNROUNDED, ColumnValues, count_decimals, round_to_decimals, subsample_rows

MAX_SUPPORT_SIZE = 1024
MAX_NUMERIC_COLUMN_COUNT = 256  # A wider array of numbers is taken for embeddings or flattened images.
MAX_COARSE_DECIMALS = 3
MIN_POINT_MASS = 0.05


@dataclass(frozen=True)
class Marginals:
    """Statistics of the training rows, with one entry per column."""

    low: Tensor
    high: Tensor
    decimals: Tensor
    missing_rates: Tensor
    # For a mixed table: [columns, K] ascending values and their counts. Zero counts pad a row.
    support: Tensor | None = None
    counts: Tensor | None = None
    # A list, because torch.export cannot trace an index that depends on a tensor's values.
    rounded_columns: list[int] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.rounded_columns.extend((self.decimals != UNROUNDED).nonzero()[:, 0].tolist())

    @classmethod
    def from_values(
        cls, column_values: ColumnValues, missing_rates: Tensor, has_categories: bool
    ) -> "Marginals":
        values, low, high = column_values
        decimals = count_decimals(values)
        is_mixed = has_categories or bool(missing_rates.any())
        if not is_mixed and values.shape[1] <= MAX_NUMERIC_COLUMN_COUNT:
            is_mixed = _has_discrete_column(values[:, low < high], decimals[low < high])
        if not is_mixed:
            return cls(low, high, decimals, missing_rates)
        support, counts = (
            torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
            for rows in zip(*map(_compute_support, values.T), strict=True)
        )
        return cls(low, high, decimals, missing_rates, support, counts)

    def constrain(self, values: Tensor) -> Tensor:
        """Round to each column's decimals and clamp to its range, in place."""
        if indices := self.rounded_columns:
            # Adding 0 turns -0 into 0.
            values[:, indices] = round_to_decimals(values[:, indices], self.decimals[indices]) + 0
        return values.clamp_(self.low, self.high)

    def assign_by_rank(self, index: int, scores: Tensor, generator: torch.Generator) -> Tensor:
        """Values of column `index` in the order of `scores`: [N], or [N, categories] for one-hot features."""
        assert self.support is not None and self.counts is not None
        is_used = self.counts[index] > 0
        support, counts = self.support[index, is_used], self.counts[index, is_used]
        # Stratified sampling: the draws are ascending, and each value's count is within 2 of its expectation.
        levels = (torch.arange(len(scores)) + _draw_uniform(len(scores), generator)) / len(scores)
        value_indices = torch.searchsorted(counts.cumsum(0)[:-1].double(), levels * counts.sum(), right=True)
        if scores.ndim == 2:
            sizes = value_indices.bincount(minlength=len(support))
            return support[_assign_categories(scores[:, support.long()], sizes, generator)]
        # A value that occurs once stands for the interval around it, so that cells are not copies.
        step = _draw_uniform(len(scores), generator) - 0.5
        neighbor = (value_indices + step.sign().long()).clamp(0, len(support) - 1)
        weight = step.abs() * ((counts[value_indices] == 1) & (counts[neighbor] == 1))
        values = torch.empty(len(scores), dtype=support.dtype)
        values[_argsort(scores, generator)] = support[value_indices].lerp(
            support[neighbor], weight.to(support.dtype)
        )
        return values

    def select_missing(self, index: int, scores: Tensor, generator: torch.Generator) -> Tensor:
        """A mask of the highest scores, at the rate of missing cells in column `index`."""
        count = int(float(self.missing_rates[index]) * len(scores) + float(_draw_uniform(1, generator)))
        is_missing = torch.zeros(len(scores), dtype=torch.bool)
        is_missing[_argsort(-scores, generator)[:count]] = True
        return is_missing


def _has_discrete_column(values: Tensor, decimals: Tensor) -> bool:
    """Whether a column is coarsely rounded, or has a point mass such as the zeros of an amount."""
    if ((decimals != UNROUNDED) & (decimals <= MAX_COARSE_DECIMALS)).any():
        return True
    ordered = subsample_rows(values, MAX_SUPPORT_SIZE).sort(0).values
    offset = max(1, round(MIN_POINT_MASS * len(ordered)))
    return bool((ordered[offset:] == ordered[:-offset]).any())


def _compute_support(column: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values and their counts; those of evenly spaced quantiles if there are too many."""
    present = column[~column.isnan()]
    support, counts = (present if len(present) else column.new_zeros(1)).unique(return_counts=True)
    if len(support) <= MAX_SUPPORT_SIZE:
        return support, counts
    ranks = (2 * torch.arange(MAX_SUPPORT_SIZE) + 1) * len(present) // (2 * MAX_SUPPORT_SIZE)
    return support[torch.searchsorted(counts.cumsum(0), ranks, right=True)].unique(return_counts=True)


def _draw_uniform(count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float64)


def _argsort(scores: Tensor, generator: torch.Generator) -> Tensor:
    """Ascending order, with ties broken at random so that they do not correlate the columns."""
    shuffled = torch.randperm(len(scores), generator=generator)
    return shuffled[scores[shuffled].argsort(stable=True)]


def _assign_categories(scores: Tensor, sizes: Tensor, generator: torch.Generator) -> Tensor:
    """Give category k to `sizes[k]` rows: the rarest first, to the rows that prefer it by the most."""
    order = sizes.argsort(stable=True)
    scores = scores[:, order]
    best_later_scores = scores.flip(1).cummax(1).values.flip(1)
    categories = order[-1].repeat(len(scores))
    rows = torch.arange(len(scores))
    for position, category in enumerate(order[:-1].tolist()):
        rows = rows[_argsort(best_later_scores[rows, position + 1] - scores[rows, position], generator)]
        categories[rows[: sizes[category]]] = category
        rows = rows[sizes[category] :]
    return categories
