"""Finds columns that are constant or linearly dependent up to their rounding error, in any order."""

import math

import torch
from torch import Tensor

from .._precision import get_result_dtype
from ..formulas.row_statistics import Scalar
from .inputs import Table, format_labels

# A residual below this fraction of a column's spread counts as rounding error in any dtype.
_MIN_RELATIVE_RESIDUAL = 1e-6
# Rows beyond this many typical deviations are scaled down to it.
_MAX_ROW_DEVIATION = 10
# A decimal grid is rounding if a typical deviation spans this many steps. A coarser one is discrete data.
_MIN_STEP_COUNT = 50
_INSPECTED_ROW_COUNT = 64
_INSPECTED_DIGIT_COUNT = 6
# Dropping a column ends a relation only if its term is well above the rounding error, which is 1.
_MIN_PIVOT = 20


class DependentColumnsError(ValueError):
    """`columns` are the indices of the constant or dependent columns. Dropping `redundant` fixes that."""

    def __init__(self, message: str, columns: list[int], redundant: list[int], is_constant: bool) -> None:
        super().__init__(message)
        self.columns, self.redundant, self.is_constant = columns, redundant, is_constant

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.columns, self.redundant, self.is_constant)


def _bound_relative_error(dtype: torch.dtype, epsilon: Scalar, dim: int) -> Scalar:
    """Returns the error from storing a value as `dtype`, and from a sum of `dim` terms with this epsilon."""
    return torch.finfo(dtype).eps / 2 + (3 + math.sqrt(dim) / 2) * epsilon


def _find_relative_error(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns each column's relative error. A float64 column may hold fractions that were float32."""
    epsilon = torch.full_like(x[..., :1, :], torch.finfo(get_result_dtype(dtype)).eps)
    is_widened = (x == x.float()).all(-2, keepdim=True) & (x != x.round()).any(-2, keepdim=True)
    epsilon[is_widened] = torch.finfo(torch.float32).eps
    return _bound_relative_error(dtype, epsilon, x.shape[-1])


def _find_decimal_step(x: Tensor, spread: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the power of ten that each column was rounded to, or 0.

    It is the coarsest that divides 30% of the cells, which allows for trailing zeros and significant digits.
    """
    cells = x[..., :: max(1, x.shape[-2] // _INSPECTED_ROW_COUNT), :]
    exponents = torch.arange(-1, _INSPECTED_DIGIT_COUNT, dtype=x.dtype, device=x.device).view(
        -1, *[1] * x.ndim
    )
    steps = 10 ** ((spread / _MIN_STEP_COUNT).log10().floor() - exponents)
    multiples = cells / steps
    tolerance = 2 * torch.finfo(dtype).eps * multiples.abs()
    is_multiple = ((multiples - multiples.round()).abs() <= tolerance) & (tolerance < 0.01)
    is_grid = is_multiple.double().mean(-2, keepdim=True) > 0.3
    return (steps * is_grid).amax(0).masked_fill(is_grid[0], 0).nan_to_num()


def _is_clearly_regular(x: Tensor) -> Tensor:
    """Returns whether the covariance of each element is far above any rounding error. Most data ends here."""
    dtype, x = x.dtype, x.cpu().double()
    mean = x.mean(-2, keepdim=True)
    centered = x - mean
    covariance = centered.mT @ centered / x.shape[-2]
    variance = covariance.diagonal(0, -2, -1)
    relative_error = _bound_relative_error(dtype, torch.finfo(torch.float32).eps, x.shape[-1])
    variance -= 2 * (relative_error**2 * (variance + mean.squeeze(-2) ** 2) + variance / _MIN_STEP_COUNT**2)
    return (torch.linalg.cholesky_ex(covariance).info == 0) & variance.isfinite().all(-1)


def _compute_scaled_covariance(x: Tensor) -> Tensor:
    """Returns a covariance matrix in units of each column's rounding error.

    Scaling a row keeps every linear relation, so far rows are scaled down. Otherwise one outlier would make
    all columns look proportional.
    """
    dtype, x = x.dtype, x.cpu().double()
    deviations = x / 2 - x.median(-2, keepdim=True).values / 2
    magnitudes = deviations.abs()
    spread = magnitudes.masked_fill(magnitudes == 0, torch.nan).nanmedian(-2, keepdim=True).values
    spread = spread.nan_to_num(1.0)
    deviations = (deviations / spread).clamp(-1e300, 1e300)
    weights = _MAX_ROW_DEVIATION / deviations.abs().amax(-1, keepdim=True).clamp(min=_MAX_ROW_DEVIATION)
    rows = weights * deviations
    errors = _find_relative_error(x, dtype) * (weights * x / 2 / spread).abs()
    errors += weights * (_find_decimal_step(x, 2 * spread, dtype) / 4 / spread)
    errors += _MIN_RELATIVE_RESIDUAL * rows.abs()
    rows -= weights * ((weights * rows).sum(-2, keepdim=True) / weights.square().sum(-2, keepdim=True))
    rows /= errors.norm(dim=-2, keepdim=True).clamp(min=1e-300)
    return (rows.mT @ rows).nan_to_num()


def _choose_redundant_columns(relations: Tensor) -> list[int]:
    """Returns one column for each relation of `relations` [D, K], by elimination with late pivots first."""
    basis, redundant = relations, []
    for _ in range(relations.shape[1]):
        norms = basis.norm(dim=1)
        index = int((norms >= (norms.max() / 4).clamp(max=_MIN_PIVOT)).nonzero()[-1])
        pivot = basis[index] / norms[index]
        basis = basis - torch.outer(basis @ pivot, pivot)
        redundant.append(index)
    return sorted(redundant)


def _make_error(table: Table, covariance: Tensor, location: str) -> DependentColumnsError:
    spreads = covariance.diagonal().sqrt()
    columns = redundant = (spreads <= 1).nonzero().flatten().tolist()
    is_constant = bool(columns)
    if not is_constant:
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance)
        # A column takes part in a relation if its term exceeds the rounding error, which is 1 here.
        relations = eigenvectors[:, : max(1, int((eigenvalues <= 1).sum()))] * spreads[:, None]
        term_sizes = relations.norm(dim=1)
        columns = (term_sizes >= min(1.0, float(term_sizes.max()) / 4)).nonzero().flatten().tolist()
        redundant = _choose_redundant_columns(relations)
    labels, dropped = (format_labels([table.get_column_label(i) for i in c]) for c in (columns, redundant))
    subject = f"columns {labels} are" if len(columns) > 1 else f"column {labels} is"
    return DependentColumnsError(
        f"the covariance of x{location} is singular: {subject} "
        f"{'constant' if is_constant else 'linearly dependent'}, up to rounding; drop {dropped}",
        columns,
        redundant,
        is_constant,
    )


def check_independent_columns(table: Table, is_finite: Tensor) -> None:
    """Raises for the first batch element that is finite and has a singular covariance."""
    x = table.values
    batch = x.reshape(-1, *x.shape[-2:])
    for index in (is_finite.cpu() & ~_is_clearly_regular(batch)).nonzero().flatten().tolist():
        covariance = _compute_scaled_covariance(batch[index])
        if torch.linalg.eigvalsh(covariance)[0] <= 1:
            raise _make_error(table, covariance, f"[{index}]" if x.ndim == 3 else "")
