"""The location and hash of a run's data, and reading that data again. A run keeps no copy of it."""

import hashlib
import os
from dataclasses import dataclass, replace

from ..config import Reading
from .normalizer import Normalizer
from .readers.sources import BUILTIN_PREFIX, TABLE_SUFFIXES, Source, get_builtin_name, read_samples
from .samples import Samples


@dataclass(frozen=True)
class DatasetSource:
    source: str | None  # a built-in name or an absolute path; None for data from Python or a pipe
    read_options: Reading
    fingerprint: str


def create_dataset_source(source: Source, read_options: Reading, samples: Samples) -> DatasetSource:
    digest = hashlib.sha256(str((*samples.values.shape, samples.test_row_count)).encode())
    digest.update(samples.values.contiguous().numpy().data)
    location = get_builtin_name(source)
    if location is None and isinstance(source, str | os.PathLike) and _can_be_read_again(source):
        location = os.path.abspath(source)
    return DatasetSource(location, read_options, digest.hexdigest())


def _can_be_read_again(path: str | os.PathLike[str]) -> bool:
    return (os.path.isfile(path) or os.path.isdir(path)) and os.path.abspath(path) != "/dev/stdin"


def _get_training_read_options(stored_source: DatasetSource, normalizer: Normalizer) -> Reading:
    """Options that give the rows that the run was trained on.

    Format 1, which has no schema, kept a last row of totals, and its names show whether it found a header.
    """
    read_options = stored_source.read_options
    if normalizer.schema:
        return read_options
    is_text_file = os.path.splitext(stored_source.source or "")[1].lower() in TABLE_SUFFIXES
    header = bool(normalizer.columns) if is_text_file else read_options.header
    return replace(read_options, header=header, keep_last_row=True)


def _locate_training_data(location: str | None) -> str:
    if location is None:
        raise ValueError("this run read its data from Python or a pipe and keeps no copy: pass data (--data)")
    if name := get_builtin_name(location):
        return BUILTIN_PREFIX + name  # A directory of that name may exist by now.
    if not os.path.exists(location):
        raise FileNotFoundError(
            f"training data not found at {location}; pass its current path as data (--data)"
        )
    return location


def reread_samples(
    source: Source | None, stored_source: DatasetSource, normalizer: Normalizer
) -> tuple[Samples, DatasetSource]:
    """A run's data, from `source` or else from its stored location. Raises if the data has changed."""
    source = _locate_training_data(stored_source.source) if source is None else source
    samples = read_samples(source, _get_training_read_options(stored_source, normalizer), normalizer)
    found = create_dataset_source(source, stored_source.read_options, samples)
    if found.fingerprint != stored_source.fingerprint:
        raise ValueError(
            f"{found.source or 'the given data'} differs from the run's training data: "
            "pass the original as data (--data)"
        )
    return samples, replace(stored_source, source=found.source or stored_source.source)


def read_other_samples(
    source: Source, stored_source: DatasetSource, normalizer: Normalizer
) -> tuple[Samples, bool]:
    """Any data in the model's shape, and whether it is identical to the run's own."""
    samples = read_samples(source, stored_source.read_options, normalizer)
    found = create_dataset_source(source, stored_source.read_options, samples)
    return samples, found.fingerprint == stored_source.fingerprint
