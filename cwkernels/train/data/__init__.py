"""Reads a built-in data set, a file, a directory or a Python object, then splits and normalizes it."""

from .columns import Column
from .dataset_source import DatasetSource
from .normalizer import Normalizer
from .public import read_data, read_labels
from .readers.arrays import load_tensors
from .readers.sources import Source, read_samples
from .samples import convert_to_samples
from .splits import Split, read_evaluation_set, read_split, reread_split

__all__ = [
    "Column",
    "DatasetSource",
    "Normalizer",
    "Source",
    "Split",
    "convert_to_samples",
    "load_tensors",
    "read_data",
    "read_evaluation_set",
    "read_labels",
    "read_samples",
    "read_split",
    "reread_split",
]
