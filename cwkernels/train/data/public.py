"""The trainer's data, for scoring its models in other ways."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..config import Config, Reading
from .readers.arrays import ARRAY_SUFFIXES, read_array_labels
from .readers.builtin import DOWNLOADS, LABEL_FILE, download_file
from .readers.datasets import read_dataset_labels
from .readers.idx import find_idx_files, read_idx_bytes
from .readers.sources import Source, read_samples, resolve_builtin_name
from .samples import Samples
from .splits import get_train_and_test_rows, partition_samples


def read_data(
    source: Source, reading: Reading | None = None, held_out: float = Config.held_out
) -> tuple[Tensor, Tensor]:
    """The source's training and test sets. Without a test set, `fit`'s training and held-out samples."""
    samples = read_samples(source, reading, numeric_only=True)
    return get_train_and_test_rows(samples, Config(held_out=held_out, validate_on_test=True))


def read_labels(
    source: str | Path | Dataset[Any], held_out: float = Config.held_out, reading: Reading | None = None
) -> Tensor:
    """The classes of `read_data`'s training samples, for a built-in set, a Dataset, or array or IDX files."""

    def get_training_labels(labels: Samples) -> Tensor:
        return partition_samples(labels, Config(held_out=held_out, validate_on_test=True)).train

    if isinstance(source, Dataset):
        return get_training_labels(Samples(read_dataset_labels(source)))
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"a {type(source).__name__} has no labels: pass a Dataset, a file or a built-in name"
        )
    name = resolve_builtin_name(source)
    if name == "digits":
        from sklearn.datasets import load_digits

        return get_training_labels(Samples(torch.tensor(load_digits().target)))
    if Path(source).suffix.lower() in ARRAY_SUFFIXES and not Path(source).is_dir():
        return get_training_labels(read_array_labels(Path(source), reading.key if reading else None))
    if name in DOWNLOADS:
        path = download_file(name, LABEL_FILE)
    else:
        found = sorted(Path(source).glob("*train-labels[-.]idx1-ubyte*"))
        if not found or len(find_idx_files(Path(source))) != 2:
            raise ValueError(f"{source} needs IDX files of training images, their labels and test images")
        path = found[0]
    return torch.tensor(read_idx_bytes(path), dtype=torch.long)
