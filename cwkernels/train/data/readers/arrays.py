"""Readers for .npy, .npz and .pt files. None of them runs code from the file."""

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ...devices import is_out_of_memory
from ..samples import Samples, check_size, concatenate_test_set, convert_to_samples

ARRAY_SUFFIXES = (".npy", ".npz", ".pt")
_CHUNK_BYTES = 1 << 20


def load_tensors(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            _verify_checksums(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except zipfile.BadZipFile as error:
            raise ValueError(
                f"{path} is damaged, or is not in the zip format of torch 1.6 and later: {error}"
            ) from None
        except Exception as error:  # a damaged pickle can raise any exception type
            if is_out_of_memory(error):
                raise
            raise ValueError(f"{path} is damaged, or holds Python objects, which are never loaded") from None


def _verify_checksums(file: BinaryIO) -> None:
    """torch.save writes a zip archive with a CRC-32 for each tensor, which torch.load does not check."""
    with zipfile.ZipFile(file) as archive:
        # Every CRC is 0 in a file saved under torch.serialization.set_crc32_options(False).
        if any(member.CRC for member in archive.infolist()):
            for member in archive.infolist():
                with archive.open(member) as content:
                    while content.read(_CHUNK_BYTES):
                        pass


@contextmanager
def _open_arrays(path: Path) -> Iterator[Any]:
    """A file's array, or its arrays by name. Any error in the block becomes a ValueError with the path."""
    check_size(path, path.stat().st_size)
    is_torch_file = path.suffix.lower() == ".pt"
    content = load_tensors(path) if is_torch_file else None
    try:
        if is_torch_file:
            if isinstance(content, tuple | list) and content and isinstance(content[0], Tensor):
                content = dict(enumerate(content))
            yield {str(k): v for k, v in content.items()} if isinstance(content, Mapping) else content
        elif isinstance(content := np.load(path, mmap_mode="r", allow_pickle=False), np.ndarray):
            yield content
        else:
            with content:
                check_size("its content", sum(member.file_size for member in content.zip.infolist()))
                yield content
    except Exception as error:  # NumPy parses a header as Python source, so the types are open-ended
        if is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0]
        if "pickle" in reason or "Python objects" in reason:
            reason = "it is not an array of numbers, and Python objects are never loaded"
        elif not isinstance(error, ValueError):
            reason = f"it is damaged or unsupported ({type(error).__name__}: {reason})"
        raise ValueError(f"cannot read {path}: {reason}") from None


def read_array(path: Path, key: str | None, allow_trailing_bytes: bool = False) -> Samples:
    with _open_arrays(path) as content:
        if isinstance(content, np.memmap) and not allow_trailing_bytes:
            _check_npy_length(content, path)
        if not isinstance(content, Mapping):
            return Samples(convert_to_samples(content))
        if _has_test_set(content, key):
            return concatenate_test_set(content["x_train"], content["x_test"])
        return Samples(convert_to_samples(content[_select_key(content, key)]))


def _check_npy_length(array: np.memmap, path: Path) -> None:
    """NumPy ignores whatever follows the array that the header describes."""
    if trailing_byte_count := path.stat().st_size - array.offset - array.nbytes:
        raise ValueError(
            f"{trailing_byte_count:,} bytes follow its array of shape {list(array.shape)}: the header is "
            "damaged, or several arrays were appended and need saving as one"
        )


def _has_test_set(arrays: Mapping[str, Any], key: str | None) -> bool:
    return key is None and {"x_train", "x_test"} <= set(arrays)


def _select_key(arrays: Mapping[str, Any], key: str | None) -> str:
    if key is None and len(arrays) == 1:
        (key,) = arrays
    if key is None or key not in arrays:
        raise ValueError(f"choose one of its arrays with Reading(key=) or --key: {', '.join(arrays)}")
    return key


def read_array_labels(path: Path, key: str | None) -> Samples:
    """Class labels [N] in the row order of `read_array(path, key)`, with the same `test_row_count`."""
    with _open_arrays(path) as content:
        if not isinstance(content, Mapping):
            raise ValueError("it holds a single array and no labels")
        sample_key = "x_train" if _has_test_set(content, key) else _select_key(content, key)
        label_key = _find_label_key(content, sample_key)
        labels, sample_count = np.asarray(content[label_key]), len(content[sample_key])
        if labels.shape not in ((sample_count,), (sample_count, 1)):
            raise ValueError(f"{label_key} has shape {list(labels.shape)}; expected [{sample_count}]")
        if labels.dtype.kind not in "biuf" or not np.all(np.isfinite(labels) & (np.floor(labels) == labels)):
            raise ValueError(f"{label_key} must hold integer classes, but holds other {labels.dtype} values")
        # Only training labels are returned to the user, so the test rows are placeholders.
        test_row_count = len(content["x_test"]) if _has_test_set(content, key) else 0
        padded = np.pad(labels.astype(np.int64).ravel(), (0, test_row_count))
        return Samples(torch.from_numpy(padded), test_row_count=test_row_count)


def _find_label_key(arrays: Mapping[str, Any], sample_key: str) -> str:
    """y_train for x_train, train_labels for train_images, or the only other array."""
    other_keys = [key for key in arrays if key != sample_key]
    candidates = [
        re.sub("^[xX]", "y", sample_key),
        sample_key.replace("images", "labels"),
        *(other_keys if len(other_keys) == 1 else ("y", "labels")),
    ]
    for key in candidates:
        if key in other_keys and not key.lower().startswith("x"):
            return key
    raise ValueError(
        f"it has no labels for {sample_key} among {', '.join(arrays)}: name them y_train for x_train, or y"
    )
