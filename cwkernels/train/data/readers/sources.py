"""Selects the reader for a source."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ...config import Reading
from ..normalizer import Normalizer
from ..pixels import NO_WHITE_LEVEL
from ..samples import Samples, convert_to_samples
from .arrays import ARRAY_SUFFIXES, read_array
from .builtin import BUILTIN_NAMES, read_builtin
from .datasets import read_dataset
from .frames import Frame, is_frame, read_frame
from .idx import find_idx_files, read_idx
from .white_level import get_white_level, scale_images

Source = str | os.PathLike[str] | Tensor | np.ndarray | Dataset[Any] | Frame
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data")
BUILTIN_PREFIX = "builtin:"


def read_samples(
    source: Source,
    read_options: Reading | None = None,
    normalizer: Normalizer | None = None,
    numeric_only: bool = False,
) -> Samples:
    """All the samples, in the source's order.

    `normalizer` is a trained model's: a table then gives those columns, and image files that size.
    With `numeric_only`, a table's text or missing cell raises.
    """
    return scale_images(
        _read_unscaled(source, read_options or Reading(), normalizer, numeric_only), read_options, normalizer
    )


def get_builtin_name(source: Source) -> str | None:
    """The built-in data set that `source` names, if any."""
    name = source.removeprefix(BUILTIN_PREFIX) if isinstance(source, str) else None
    return name if name in BUILTIN_NAMES else None


def resolve_builtin_name(source: Source) -> str | None:
    """As `get_builtin_name`, but raises if `source` is also a path."""
    name = get_builtin_name(source)
    if name is not None and name == source and os.path.isdir(name):
        raise ValueError(
            f"{name} is both a built-in data set and a directory: pass {BUILTIN_PREFIX}{name} "
            f"or .{os.sep}{name} as data (--data)"
        )
    return name


def _read_unscaled(
    source: Source, read_options: Reading, normalizer: Normalizer | None, numeric_only: bool
) -> Samples:
    if is_frame(source):
        return read_frame(source, read_options, normalizer, numeric_only)
    if isinstance(source, Dataset):
        return read_dataset(source, read_options, normalizer, numeric_only)
    if not isinstance(source, str | os.PathLike):
        return Samples(convert_to_samples(source).cpu())
    if name := resolve_builtin_name(source):
        return read_builtin(name)
    path = Path(source)
    if not path.exists():
        raise FileNotFoundError(f"{source} does not exist and is none of {', '.join(BUILTIN_NAMES)}")
    if path.is_dir():
        if idx_files := find_idx_files(path):
            return read_idx(*idx_files)
        from .images import read_images

        shape = normalizer.shape if normalizer and normalizer.is_image else None
        return read_images(path, read_options.image_size, shape, get_white_level(read_options, normalizer))
    if path.suffix.lower() in ARRAY_SUFFIXES:
        # Format-1 runs were trained without the length check, and must resume on their files.
        return read_array(
            path, read_options.key, normalizer is not None and normalizer.white_level == NO_WHITE_LEVEL
        )
    if path.suffix.lower() in TABLE_SUFFIXES or path.is_fifo() or path == Path("/dev/stdin"):
        from .tables import read_table

        return read_table(path, read_options, normalizer, numeric_only)
    raise ValueError(
        f"cannot read {path}: pass a directory of images or IDX files, "
        f"or one of {', '.join(ARRAY_SUFFIXES + TABLE_SUFFIXES)}"
    )
