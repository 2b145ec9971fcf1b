"""The O(N D) quantities that coefficients depend on: sums of row weights, and the scale of the data."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._precision import concatenate_rows, get_accumulation_dtype, get_result_dtype

# A float, or a tensor with one entry for each batch element. It is a tensor also where reading the value
# would wait for a device.
Scalar = Any


class RowWeights(NamedTuple):
    values: Tensor | None  # from 0 to 1, in the result dtype; None is all ones
    total: Scalar  # their sum
    effective_count: Scalar  # total² / the sum of their squares, which for a mask is the number of kept rows


def read_scalar(value: Tensor, can_read: bool) -> Scalar:
    return value.item() if can_read and value.ndim == 0 else value


def align_with_rows(value: Scalar) -> Scalar:
    """Returns `value` in a shape that broadcasts against [..., N, D]. A 0-d tensor may be on the CPU."""
    return value[..., None, None] if isinstance(value, Tensor) and value.ndim else value


def zero_masked_rows(rows: Tensor, weights: Tensor | None) -> Tensor:
    """Returns `rows` with zeros where the weight is 0, since such a row may hold NaN."""
    return rows if weights is None else torch.where(weights.unsqueeze(-1) == 0, 0, rows)


def require(is_valid: Scalar, value: Scalar, can_read: bool, message: str) -> Scalar:
    """Returns `value`. Where it is not valid, raises if `can_read`, and otherwise replaces it by NaN."""
    if is_valid is True:
        return value
    if is_valid is False:
        raise ValueError(message)
    if not can_read:
        return torch.where(is_valid, value, torch.nan)
    if not is_valid.all():
        raise ValueError(f"{message} (batch element {is_valid.flatten().tolist().index(False)})")
    return value


def normalize_weights(weights: Tensor | None, name: str, rows: Tensor, can_read: bool) -> RowWeights:
    """Divides the weights of `rows` by their maximum, so that no product of two overflows."""
    if weights is None:
        return RowWeights(None, rows.shape[-2], rows.shape[-2])
    dtype, accumulation_dtype = get_result_dtype(rows.dtype), get_accumulation_dtype(rows.device)
    if weights.dtype is torch.bool:
        is_scalar = can_read and weights.ndim == 1
        total = int(weights.count_nonzero()) if is_scalar else weights.sum(-1, dtype=accumulation_dtype)
        total = require(total > 0, total, can_read, f"{name} is all False; keep at least one row")
        return RowWeights(weights.to(dtype), total, total)
    weights = weights.to(accumulation_dtype)
    lowest, highest = weights.amin(-1), weights.amax(-1, keepdim=True)
    values = weights / highest
    total = read_scalar(values.sum(-1), can_read)
    # A NaN, an infinity or a maximum of 0 has made the total NaN.
    is_valid = (read_scalar(lowest, can_read) >= 0) & (total > 0)
    total = require(is_valid, total, can_read, f"{name} must be finite and not negative, and not all zero")
    norm = read_scalar(torch.linalg.vector_norm(values, dim=-1), can_read)
    return RowWeights(values.to(dtype), total, (total / norm) ** 2)


def _count_rows(rows: Tensor, weights: RowWeights, dtype: torch.dtype) -> Tensor:
    """Returns the weights as [..., N, 1], scaled to add up to their effective count."""
    if weights.values is None:
        return rows.new_ones((*rows.shape[:-1], 1), dtype=dtype)
    factor = align_with_rows(weights.effective_count / weights.total)
    return weights.values.to(dtype).unsqueeze(-1) * factor


def compute_mean_squared_distance(
    x: Tensor, y: Tensor, x_weights: RowWeights, y_weights: RowWeights, can_read: bool
) -> Scalar:
    """Returns the mean squared distance between distinct rows of x and y pooled, in O(N D).

    Each input counts as its effective number of rows. Subtracting a row first makes equal rows give 0.
    """
    rows = concatenate_rows(x.detach(), y.detach()).to(get_accumulation_dtype(x.device))
    if x_weights.values is None and y_weights.values is None:
        rows -= rows[..., :1, :].clone()
        rows -= rows.mean(-2, keepdim=True)
    else:
        counts = torch.cat([_count_rows(x, x_weights, rows.dtype), _count_rows(y, y_weights, rows.dtype)], -2)
        rows = torch.where(counts > 0, rows - rows.take_along_dim(counts.argmax(-2, keepdim=True), -2), 0)
        rows = (rows - (counts * rows).sum(-2, keepdim=True) / counts.sum(-2, keepdim=True)) * counts.sqrt()
    norm = read_scalar(torch.linalg.vector_norm(rows, dim=(-2, -1)), can_read)
    mean = 2 * norm * norm / (x_weights.effective_count + y_weights.effective_count - 1)
    # Squared distances must stay well inside the range of their dtype. NaN passes, and gives a NaN value.
    limit = 1e60 if x.dtype is torch.float64 else 1e12
    is_outside = ((mean > 0) & (mean < limit**-2)) | (mean > limit**2)
    message = "the root mean square distance between rows must be 0, or from {:g} to {:g}; rescale them"
    return require(is_outside ^ True, mean, can_read, message.format(1 / limit, limit))
