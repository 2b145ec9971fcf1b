"""Converts the tests' inputs to tensors, and checks the arguments that the tests share."""

import decimal
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..formulas.arguments import check_input, check_size

# Unlikely to be the seed that the data under test was drawn with.
_DEFAULT_SEED = 0x5EED_C0DE
_MAX_DRAWS = 10**7
_MAX_LISTED_COUNT = 8
# About a quarter of an hour on two cores. An accelerator is allowed a hundred times as much.
_MAX_OPERATION_COUNT = 3e14


class Table(NamedTuple):
    values: Tensor  # [N, D] or [B, N, D], detached
    column_names: list[Any] | None  # of a DataFrame

    def get_column_label(self, index: int) -> Any:
        return index if self.column_names is None else self.column_names[index]


def format_labels(labels: Sequence[Any]) -> str:
    """Returns the first few labels, and the count of the rest."""
    listed = ", ".join(map(repr, labels[:_MAX_LISTED_COUNT]))
    omitted_count = len(labels) - _MAX_LISTED_COUNT
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def _convert_array(array: np.ndarray) -> np.ndarray | None:
    """Returns a floating-point copy that torch can share, or None unless `array` holds real numbers."""
    if array.dtype.kind == "O" and all(
        isinstance(cell, numbers.Real | decimal.Decimal | np.bool_) for cell in array.flat
    ):
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        return None
    dtype = f"f{array.itemsize}" if array.dtype.kind == "f" and array.itemsize < 8 else "f8"
    return np.asarray(np.ma.filled(array.astype(dtype, order="C"), np.nan))


def _convert_frame(frame: Any, name: str) -> Table:
    """Takes a DataFrame of pandas or Polars, or a table of pyarrow."""
    column_names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    # Only pandas allows repeated names.
    series = (
        [column for _, column in frame.items()]
        if hasattr(frame, "iloc")
        else [frame[label] for label in column_names]
    )
    columns = [_convert_array(np.asarray(column)) for column in series]
    invalid = [
        label
        for label, column in zip(column_names, columns, strict=True)
        if column is None or column.ndim != 1 or np.isnan(column).any()
    ]
    if invalid:
        raise ValueError(
            f"{name} has missing or non-numeric values in column {format_labels(invalid)}; "
            "drop those columns, or drop the incomplete rows and encode categories as numbers"
        )
    arrays = [column for column in columns if column is not None]
    return Table(torch.from_numpy(np.stack(arrays, 1) if arrays else np.empty((0, 0))), column_names)


def convert_input(x: Any, name: str = "x") -> Table:
    """Takes a tensor, a DataFrame, or an array or Series, which is one column if it has one dimension."""
    if isinstance(x, Tensor):
        table = Table(x, None)
    elif hasattr(x, "columns"):
        table = _convert_frame(x, name)
    elif hasattr(x, "__array__"):
        array = _convert_array(np.asanyarray(x))
        if array is None:
            raise TypeError(f"{name} must hold real numbers, got dtype {np.asarray(x).dtype}")
        table = Table(torch.from_numpy(array[:, None] if array.ndim == 1 else array), None)
    else:
        raise TypeError(
            f"{name} must be a torch.Tensor, a NumPy array or a DataFrame, got {type(x).__name__}; "
            f"use torch.as_tensor({name}, dtype=torch.float64)"
        )
    check_input(table.values, name)
    check_size(table.values, name)
    return table._replace(values=table.values.detach().resolve_neg())


def check_draws(draws: int) -> int:
    if (
        isinstance(draws, bool)
        or not isinstance(draws, numbers.Integral)
        or not 1 <= int(draws) <= _MAX_DRAWS
    ):
        raise ValueError(f"draws must be a whole number from 1 to {_MAX_DRAWS:,}, got {draws!r}")
    return int(draws)


def draw_seed(generator: torch.Generator | None) -> int:
    """Returns the seed of a test's own generator, so that the global one is never advanced."""
    if generator is None:
        return _DEFAULT_SEED
    if not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator, got {generator!r}; use torch.Generator().manual_seed(seed)"
        )
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device))


def check_cost(x: Tensor, draws: int, operations_per_draw: float, fixed_operations: float = 0) -> None:
    """Raises if a test of `x` would take too long. The costs are in float32 operations."""
    limit = _MAX_OPERATION_COUNT * (1 if x.is_cpu else 100)
    if fixed_operations + draws * operations_per_draw > limit:
        max_draws = int((limit - fixed_operations) / operations_per_draw)
        hint = f"use at most draws={max_draws}, or " if max_draws >= 19 else ""
        raise ValueError(
            f"{draws} draws of shape {list(x.shape)} would take too long on {x.device}; "
            f"{hint}test a random subset of the rows"
        )
