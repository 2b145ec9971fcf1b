"""All data once read: a table [N, D] or images [N, C, H, W]. Only a table with a schema has NaN."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .columns import Column
from .pixels import validate_pixels

if TYPE_CHECKING:
    from .readers.selection import Header

MAX_BYTES = 4 << 30


@dataclass(frozen=True)
class Samples:
    values: Tensor
    columns: tuple[str, ...] | None = None
    test_row_count: int = 0  # the last rows, where the data comes with a test set
    schema: tuple[Column, ...] | None = None  # for a table from a text file or a DataFrame
    white_level: int | None = None  # for images, once their integer values have been scaled
    # A file's rows of empty cells are not samples. These are their indices among all its rows.
    empty_rows: tuple[int, ...] = ()
    source_columns: "tuple[Header, list[int]] | None" = None  # with the index in it of each of `columns`


def check_size(subject: object, byte_count: int, hint: str = "take a subset") -> None:
    if byte_count > MAX_BYTES:
        raise ValueError(
            f"{subject} takes {byte_count / 2**30:,.2f} GiB "
            f"and the limit is {MAX_BYTES / 2**30:g} GiB: {hint}"
        )


def _convert_to_tensor(array: Any) -> Tensor:
    if not isinstance(array, Tensor):
        if np.ma.is_masked(array):
            raise ValueError("the data has masked values: remove or fill them")
        array = np.asarray(array)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"the data must be real numbers, not {array.dtype}")
        check_size("the data", array.nbytes)
        # torch takes neither foreign byte orders nor negative strides nor read-only memory.
        dtype = np.dtype("f8") if array.itemsize > 8 else array.dtype.newbyteorder("=")
        return torch.from_numpy(np.require(array, dtype, ["C", "W", "E"]))
    if array.is_complex() or array.layout != torch.strided:
        raise ValueError(f"the data must be a dense tensor of real numbers, not {array.layout} {array.dtype}")
    if array.is_floating_point() and array.itemsize == 1:  # torch has no reductions for float8
        check_size("the data as float32", 4 * array.numel())
        array = array.float()
    check_size("the data", array.nbytes)
    return array.detach().resolve_neg()


def convert_to_samples(array: Any, allow_missing: bool = False) -> Tensor:
    """A float table, or images that are unscaled integers or float32 in [0, 1]."""
    x = _convert_to_tensor(array)
    if not 1 <= x.ndim <= 4 or x.numel() == 0:
        raise ValueError(f"expected a table [N, D] or images [N, C, H, W], got shape {list(x.shape)}")
    # A sum is one pass with no copy, and is finite only if every term is.
    if x.is_floating_point() and not x.sum().isfinite():
        is_invalid = x.isinf() if allow_missing else ~x.isfinite()
        if is_invalid.any():
            index = np.unravel_index(int(is_invalid.flatten().byte().argmax()), x.shape)
            raise ValueError(
                f"the data has {float(x[index])} at index {list(map(int, index))}: remove or fill it"
            )
    if x.ndim <= 2:
        is_exact_in_float32 = x.element_size() <= (4 if x.is_floating_point() else 2)
        return x.reshape(len(x), -1).to(torch.float32 if is_exact_in_float32 else torch.float64)
    if x.ndim == 3:
        x = x[:, None]
    elif x.shape[3] <= 4 < x.shape[1]:
        x = x.permute(0, 3, 1, 2)
    return validate_pixels(x).contiguous()


def concatenate_test_set(train: Any, test: Any) -> Samples:
    train, test = convert_to_samples(train), convert_to_samples(test)
    if train.dtype != test.dtype and not (train.is_floating_point() or test.is_floating_point()):
        train, test = train.long(), test.long()  # integer images of two dtypes
    if train.shape[1:] != test.shape[1:] or train.dtype != test.dtype:
        raise ValueError(
            f"the training set is {train.dtype} {list(train.shape)} "
            f"but the test set is {test.dtype} {list(test.shape)}"
        )
    check_size("the data", train.nbytes + test.nbytes)
    return Samples(torch.cat([train, test]), test_row_count=len(test))
