"""The networks' features for a table's columns.

The features are, in this order: a standardized value for each column that is numeric or has at most two
categories; a one-hot block for each other categorical column; an indicator for each column with missing
cells. A table of numbers with no missing cell therefore has one feature per column.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .columns import Column

LINEAR_LIMIT = 8  # Standard deviations. Beyond it, a feature grows logarithmically.


def _is_in_linear_range(z: Tensor) -> bool:
    """False if `z` has a NaN, and under torch.compile or torch.export, which cannot branch on values."""
    if torch.compiler.is_compiling():
        return False
    return not z.numel() or all(bound.abs() <= LINEAR_LIMIT for bound in z.detach().aminmax())


def compress_tails(z: Tensor) -> Tensor:
    """Bound an outlier's squared error and gradient, invertibly. A missing cell becomes 0, the mean."""
    if _is_in_linear_range(z):
        return z
    z = z.nan_to_num()
    linear = z.clamp(-LINEAR_LIMIT, LINEAR_LIMIT)
    return linear + z.sign() * (z - linear).abs().log1p()


def expand_tails(z: Tensor) -> Tensor:
    """The inverse of `compress_tails`. It stays finite, so that a constant column's 0 cancels it."""
    if _is_in_linear_range(z):
        return z
    linear = z.clamp(-LINEAR_LIMIT, LINEAR_LIMIT)
    return linear + z.sign() * (z - linear).abs().expm1().nan_to_num(torch.nan)


class FeatureLayout:
    def __init__(
        self, schema: Sequence[Column] | None, missing_rates: Tensor, indicator_value: float
    ) -> None:
        self.column_count, self.indicator_value = len(missing_rates), indicator_value
        self.category_counts = {
            index: len(column.categories) for index, column in enumerate(schema or ()) if column.categories
        }
        sizes = {index: count for index, count in self.category_counts.items() if count > 2}
        self.scalar_columns = [index for index in range(self.column_count) if index not in sizes]
        offset = len(self.scalar_columns)
        self.one_hot_blocks: dict[int, slice] = {}
        for index, size in sizes.items():
            self.one_hot_blocks[index] = slice(offset, offset + size)
            offset += size
        self.missing_indicators = {
            index: offset + position for position, index in enumerate(missing_rates.nonzero()[:, 0].tolist())
        }
        self.feature_count = offset + len(self.missing_indicators)
        self.is_identity = self.feature_count == len(self.scalar_columns)

    def check_categories(self, values: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        for index, count in self.category_counts.items():
            cells = values[:, index].nan_to_num()
            if len(invalid := cells[cells != cells.round().clamp(0, count - 1)]):
                raise ValueError(
                    f"column {index + 1} takes category indices from 0 to {count - 1}, not {invalid[0]:g}"
                )

    def expand(self, standardized: Tensor, values: Tensor) -> Tensor:
        """Features [N, feature_count] from the standardized columns and the original ones."""
        if self.is_identity:
            return standardized
        features = standardized.new_zeros(values.shape[0], self.feature_count)
        features[:, : len(self.scalar_columns)] = standardized[:, self.scalar_columns]
        for index, block in self.one_hot_blocks.items():
            categories = torch.arange(block.stop - block.start, device=values.device)
            features[:, block] = self.indicator_value * (values[:, index, None] == categories)
        for index, position in self.missing_indicators.items():
            features[:, position] = self.indicator_value * values[:, index].isnan()
        return features

    def select_scalars(self, features: Tensor) -> Tensor:
        """The standardized columns [N, column_count], with 0 for the one-hot columns."""
        if self.is_identity:
            return features
        standardized = features.new_zeros(features.shape[0], self.column_count)
        standardized[:, self.scalar_columns] = features[:, : len(self.scalar_columns)]
        return standardized

    def split_by_column(self, features: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Each column's scalar feature or one-hot block, and its missing indicator if it has one."""
        scalars = iter(features.T)
        for index in range(self.column_count):
            block, position = self.one_hot_blocks.get(index), self.missing_indicators.get(index)
            indicator = None if position is None else features[:, position]
            yield (next(scalars) if block is None else features[:, block]), indicator
