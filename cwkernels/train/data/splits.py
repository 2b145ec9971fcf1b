"""The training, held-out (validation) and test splits, for a new run and again for a stored one."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config import Config, Reading
from .column_statistics import compute_range, subsample_rows
from .dataset_source import DatasetSource, create_dataset_source, read_other_samples, reread_samples
from .normalizer import Normalizer
from .readers.sources import Source, read_samples
from .row_hashes import find_training_rows, hash_rows
from .samples import Samples, check_size

MIN_ROW_COUNT = 3  # in each split


class Partition(NamedTuple):
    """Disjoint rows in the data's units, except that `held_out` is `test` under `validate_on_test`."""

    train: Tensor
    held_out: Tensor
    test: Tensor | None

    @property
    def evaluation_rows(self) -> Tensor:
        return self.held_out if self.test is None else self.test


@dataclass(frozen=True)
class Split:
    """What the training loop may use, as `Normalizer.normalize` returns it. The test rows are not here."""

    train: Tensor
    held_out: Tensor
    normalizer: Normalizer
    training_row_hashes: Tensor

    def variance(self) -> float:
        """Summed over a sample's values: the squared error of the mean row."""
        return float(self.normalizer.convert_to_float(subsample_rows(self.train, 2000)).var(dim=0).sum())


@dataclass(frozen=True)
class EvaluationSet:
    """The samples to score, as `Normalizer.normalize` returns them."""

    samples: Tensor
    description: str
    training_row_count: int | None  # among `samples`; None if the run has no hashes of its training rows
    train: Tensor | None  # the run's training rows in the data's units; None if they are unavailable
    is_validation_split: bool = False


def partition_samples(samples: Samples, config: Config) -> Partition:
    """The held-out rows are a fraction of those outside the data's own test set."""
    row_count = len(samples.values) - samples.test_row_count
    rows, test = samples.values[:row_count], samples.values[row_count:] if samples.test_row_count else None
    if test is not None and config.test_fraction:
        raise ValueError("the data has its own test set: leave out test_fraction (--test-fraction)")
    if test is not None and config.validate_on_test:
        partition = Partition(rows, test, test)
    else:
        # NumPy has frozen RandomState's stream, so every run and release holds out the same rows.
        rows = rows[torch.from_numpy(np.random.RandomState(0).permutation(row_count))]
        held_out_count = max(MIN_ROW_COUNT, round(config.held_out * row_count))
        rows, held_out = rows[:-held_out_count], rows[-held_out_count:]
        if config.test_fraction:
            test_count = max(MIN_ROW_COUNT, round(config.test_fraction * row_count))
            rows, test = rows[:-test_count], rows[-test_count:]
        partition = Partition(rows, held_out, test)
    counts = {name: len(part) for name, part in partition._asdict().items() if part is not None}
    if min(counts.values()) < MIN_ROW_COUNT:
        raise ValueError(
            f"{len(samples.values)} samples are too few: each split needs {MIN_ROW_COUNT}, and the sizes are "
            f"{counts}; add data, or lower held_out (--held-out) or test_fraction (--test-fraction)"
        )
    return partition


def get_train_and_test_rows(samples: Samples, config: Config) -> tuple[Tensor, Tensor]:
    """The training rows and the rows that `evaluate` scores, with images as floats in [0, 1]."""
    partition = partition_samples(samples, config)
    train, test = partition.train, partition.evaluation_rows
    if train.ndim == 2:
        return train, test
    return Normalizer.convert_to_float(train), Normalizer.convert_to_float(test)


def _require_unit_range(samples: Samples) -> None:
    lows, highs = compute_range(samples.values)
    for index, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True)):
        if (low < 0 or high > 1) and not (samples.schema and samples.schema[index].categories):
            raise ValueError(
                f"a Bernoulli likelihood needs data in [0, 1], but column {index + 1} is in "
                f"[{low:g}, {high:g}]: pass likelihood='gaussian' (--likelihood gaussian)"
            )


def _create_split(partition: Partition, normalizer: Normalizer) -> Split:
    train, held_out, _ = partition
    if not normalizer.is_image and not normalizer.layout.is_identity:
        check_size(
            f"the table with its {normalizer.network_shape[0]:,} features",
            4 * (len(train) + len(held_out)) * math.prod(normalizer.network_shape),
            "take a subset, or pass columns with many categories as ignore (--ignore)",
        )
    hashes = hash_rows(train, normalizer)
    return Split(normalizer.normalize(train), normalizer.normalize(held_out), normalizer, hashes)


def read_split(source: Source, read_options: Reading, config: Config) -> tuple[Split, DatasetSource]:
    samples, unit_range = read_samples(source, read_options), config.likelihood == "bernoulli"
    if unit_range and samples.values.ndim == 2:
        _require_unit_range(samples)
    partition = partition_samples(samples, config)
    normalizer = Normalizer.from_training_rows(partition.train, samples, unit_range)
    return _create_split(partition, normalizer), create_dataset_source(source, read_options, samples)


def reread_split(
    source: Source | None, stored_source: DatasetSource, normalizer: Normalizer, config: Config
) -> tuple[Split, DatasetSource]:
    samples, dataset_source = reread_samples(source, stored_source, normalizer)
    return _create_split(partition_samples(samples, config), normalizer), dataset_source


def read_evaluation_set(
    source: Source | None,
    stored_source: DatasetSource,
    normalizer: Normalizer,
    config: Config,
    training_row_hashes: Tensor | None,
) -> EvaluationSet:
    """Of the run's own data, the test split or else the held-out one. Of other data, the unseen rows."""
    if source is None:
        samples, is_training_data = reread_samples(None, stored_source, normalizer)[0], True
    else:
        samples, is_training_data = read_other_samples(source, stored_source, normalizer)
    if is_training_data:
        partition = partition_samples(samples, config)
        description = "the held-out split" if partition.test is None else "the test split"
        rows = partition.evaluation_rows
        return EvaluationSet(
            normalizer.normalize(rows), description, 0, partition.train, rows is partition.held_out
        )

    train = None
    with suppress(ValueError, OSError):  # Only the baselines need the training data, which may be gone.
        train = partition_samples(reread_samples(None, stored_source, normalizer)[0], config).train
    x = normalizer.normalize(samples.values)
    if training_row_hashes is None:
        return EvaluationSet(x, "all of the given data", None, train)
    hashes = hash_rows(samples.values, normalizer)
    is_training_row, is_conclusive = find_training_rows(hashes, training_row_hashes)
    count = int(is_training_row.sum())
    if is_conclusive and 0 < count <= len(x) - MIN_ROW_COUNT:
        description = f"the given data without its {count:,} training rows"
        return EvaluationSet(x[~is_training_row], description, 0, train)
    return EvaluationSet(x, "all of the given data", count, train)


class Origin:
    """Models that version 0.1 pickled name this class. `migrate_pickled_model` converts their attributes."""
