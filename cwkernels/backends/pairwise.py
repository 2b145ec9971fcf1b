"""The reduction of csrc/problem.h and its Hessian in plain torch, one tile of pairs at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._precision import disable_autocast, get_accumulation_dtype
from ..formulas.reduction import Coefficients, Reduction
from ..formulas.row_statistics import Scalar, align_with_rows, zero_masked_rows
from .blocks import choose_block_size, split_range, take_rows

# Up to this scaled squared norm, float64 Gram products have more digits than float32 data.
GRAM_LIMIT = 1e7


class _Differences:
    """row_i - column_j for all pairs, formed explicitly."""

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        self.values = rows.unsqueeze(-2) - columns.unsqueeze(-3)

    def dot(self, other: "_Differences") -> Tensor:
        return (self.values * other.values).sum(-1)

    def sum_columns(self, factors: Tensor) -> Tensor:
        """Returns sum_j factors_ij (row_i - column_j)."""
        return (factors.unsqueeze(-1) * self.values).sum(-2)


class _GramDifferences:
    """The same through matrix products, for arithmetic with far more digits than the data."""

    def __init__(self, rows: Tensor, columns: Tensor) -> None:
        self.rows, self.columns = rows, columns

    def dot(self, other: "_GramDifferences") -> Tensor:
        row_dots, column_dots = (self.rows * other.rows).sum(-1), (self.columns * other.columns).sum(-1)
        sums = row_dots.unsqueeze(-1) + column_dots.unsqueeze(-2)
        if other is self:
            return torch.sub(sums, self.rows @ self.columns.mT, alpha=2).clamp(min=0)
        return sums - self.rows @ other.columns.mT - other.rows @ self.columns.mT

    def sum_columns(self, factors: Tensor) -> Tensor:
        return factors.sum(-1, keepdim=True) * self.rows - factors @ self.columns


class _Tile(NamedTuple):
    rows: slice
    columns: slice | None  # None is the origin
    scale: Scalar
    coefficient: Scalar  # of an unordered pair


class BlockedPairwise:
    """A reduction over z, which holds `x_row_count` rows of x and then the rows of y.

    If `can_read`, the values of z decide whether Gram products are accurate. Otherwise they are not used.
    """

    def __init__(self, reduction: Reduction, z: Tensor, x_row_count: int, can_read: bool) -> None:
        self.reduction, self.x_row_count = reduction, x_row_count
        self.dtype = get_accumulation_dtype(z.device)
        self.coefficients = Coefficients(*map(align_with_rows, reduction.coefficients))
        ranges, self.weights = [(0, x_row_count), (x_row_count, z.shape[-2])], None
        if reduction.x_weights is not None or reduction.y_weights is not None:
            parts = (
                z.new_ones((*z.shape[:-2], stop - start), dtype=self.dtype) if w is None else w.to(self.dtype)
                for w, (start, stop) in zip((reduction.x_weights, reduction.y_weights), ranges, strict=True)
            )
            self.weights = torch.cat(list(parts), -1)
        can_use_gram = (
            can_read and reduction.function.is_smooth and z.dtype is not torch.float64 and z.numel()
        )
        self.center = self._find_gram_center(self.prepare_rows(z.detach())) if can_use_gram else None
        width = min(z.shape[-2], 1024 if z.is_cpu else 8192)
        height = choose_block_size(z, width * (z.shape[-1] if self.center is None else 1))
        self.blocks = [rows for start, stop in ranges for rows in split_range(start, stop, height)]
        self.columns_by_input = [split_range(start, stop, width) for start, stop in ranges]

    def prepare_rows(self, z: Tensor) -> Tensor:
        """Returns `z` in the accumulation dtype, with zeros in the rows of weight 0."""
        return zero_masked_rows(z.to(self.dtype), self.weights)

    def _find_gram_center(self, z: Tensor) -> Tensor | None:
        """Returns a center about which Gram products are accurate, if there is one."""
        center = z.median(-2, keepdim=True).values
        scaled_norms = self.coefficients.pair_scale * (z - center).square().sum(-1, keepdim=True)
        return center if scaled_norms.max() < GRAM_LIMIT else None

    def _iterate_tiles(self, rows: slice) -> Iterator[_Tile]:
        pairing, coefficients = self.reduction.pairing, self.coefficients
        is_in_y = rows.start >= self.x_row_count
        if pairing == "one_sample":
            yield _Tile(rows, None, coefficients.origin_scale, coefficients.origin)
        if pairing != "cross_only":
            coefficient = 2 * (coefficients.yy if is_in_y else coefficients.xx)
            for columns in self.columns_by_input[is_in_y]:
                yield _Tile(rows, columns, coefficients.pair_scale, coefficient)
        for columns in self.columns_by_input[not is_in_y]:
            yield _Tile(rows, columns, coefficients.pair_scale, coefficients.xy)

    def _subtract_rows(self, z: Tensor, tile: _Tile, center: Tensor | None) -> Any:
        rows = take_rows(z, tile.rows)
        if tile.columns is None:
            return _Differences(rows, torch.zeros_like(rows.narrow(-2, 0, 1)))
        columns = take_rows(z, tile.columns)
        if center is not None:
            rows, columns = rows - center, columns - center
        return (_Differences if self.center is None else _GramDifferences)(rows, columns)

    def _evaluate_tile(self, tile: _Tile, squared_distances: Tensor, order: int) -> Tensor:
        """Returns a derivative of the radial function times the pairs' weights, with 0 on the diagonal.

        A row's pair with itself is added exactly elsewhere. Its rounding error here could exceed the others.
        """
        function, rows, columns = self.reduction.function, tile.rows, tile.columns
        matrix = function.evaluate(function.offset + tile.scale * squared_distances, order)
        if self.weights is not None:
            matrix = matrix * self.weights[..., rows, None]
            matrix = matrix if columns is None else matrix * self.weights[..., None, columns]
        if columns is None or columns.start >= rows.stop or rows.start >= columns.stop:
            return matrix
        row_indices, column_indices = (
            torch.arange(s.start, s.stop, device=matrix.device) for s in (rows, columns)
        )
        return matrix.masked_fill(row_indices[:, None] == column_indices, 0)

    def compute_value_and_grad(self, z: Tensor, needs_grad: bool) -> tuple[Tensor, Tensor]:
        z = self.prepare_rows(z)
        # Multiplying by zero turns an infinity, which a radial function would map to 0, into NaN.
        row_values, grad = (0 * z).sum(-1, keepdim=True), torch.zeros_like(z)
        with disable_autocast(z):
            for tile in (tile for rows in self.blocks for tile in self._iterate_tiles(rows)):
                differences = self._subtract_rows(z, tile, self.center)
                squared_distances = differences.dot(differences)
                # A pair of rows is visited from both ends.
                coefficient = tile.coefficient if tile.columns is None else tile.coefficient / 2
                values = self._evaluate_tile(tile, squared_distances, 0)
                row_values[..., tile.rows, :] += coefficient * values.sum(-1, keepdim=True)
                if needs_grad:
                    derivatives = self._evaluate_tile(tile, squared_distances, 1)
                    unscaled_grad = differences.sum_columns(derivatives)
                    grad[..., tile.rows, :] -= tile.coefficient * tile.scale * unscaled_grad
        return row_values.sum((-2, -1)) + self.reduction.coefficients.constant, grad

    def multiply_hessian_rows(self, z: Tensor, tangent: Tensor, rows: slice) -> Tensor:
        """Returns those rows of the Hessian at `z` times `tangent`. Both come from `prepare_rows`."""
        total = torch.zeros_like(take_rows(tangent, rows))
        with disable_autocast(z):
            for tile in self._iterate_tiles(rows):
                dz, dv = self._subtract_rows(z, tile, self.center), self._subtract_rows(tangent, tile, None)
                squared_distances = dz.dot(dz)
                first, second = (self._evaluate_tile(tile, squared_distances, order) for order in (1, 2))
                product = tile.scale * dz.sum_columns(second * dz.dot(dv)) - dv.sum_columns(first)
                total = total + tile.coefficient * tile.scale * product
        return total
