"""Recognize a run's training rows in other data, whatever their order and floating-point precision."""

import numpy as np
import torch
from torch import Tensor

from .normalizer import Normalizer

CHUNK_ELEMENT_COUNT = 1 << 18
MIN_DISTINCT_FRACTION = 0.99


def hash_rows(values: Tensor, normalizer: Normalizer) -> Tensor:
    """An int64 per sample in the data's units: a multilinear hash of its float32 bit patterns."""
    rows = values.flatten(1)
    # NumPy has frozen RandomState's stream, so stored hashes stay valid.
    multipliers = np.random.RandomState(0).randint(2**63, size=rows.shape[1], dtype=np.uint64) * 2 + 1
    exponents = None
    if normalizer.marginals:
        # Scaling by a power of two is exact, and brings values such as 1e200 into the range of float32.
        exponents = (
            -torch.maximum(-normalizer.marginals.low, normalizer.marginals.high).frexp().exponent.numpy()
        )
    hashes = []
    for chunk in rows.split(max(1, CHUNK_ELEMENT_COUNT // rows.shape[1])):
        if exponents is not None:
            with np.errstate(over="ignore"):
                chunk = torch.from_numpy(np.ldexp(chunk.numpy(), exponents))
            chunk = chunk.nan_to_num(torch.inf) + 0  # One bit pattern for every NaN, and one for 0 and -0.
        bits = normalizer.convert_to_float(chunk).contiguous().numpy().view(np.uint32)
        # Short mantissas end in zero bits, which a product modulo 2^64 would leave in the hash.
        hashes.append(np.einsum("ij,j->i", bits ^ (bits >> 16), multipliers))
    return torch.from_numpy(np.concatenate(hashes).view(np.int64))


def find_training_rows(hashes: Tensor, training_hashes: Tensor) -> tuple[Tensor, bool]:
    """A mask of the `hashes` that belong to training rows, and whether chance can be ruled out.

    New rows of a table with few distinct rows equal training rows by chance. There each training row
    matches one row at most, and the matches are conclusive only if nearly every training row is present.
    """
    distinct, counts = training_hashes.unique(return_counts=True)
    if len(distinct) >= MIN_DISTINCT_FRACTION * len(training_hashes):
        return torch.isin(hashes, distinct), True
    ordered, order = hashes.sort(stable=True)
    occurrence = torch.arange(len(ordered)) - torch.searchsorted(ordered, ordered)
    position = torch.searchsorted(distinct, ordered).clamp(max=len(distinct) - 1)
    is_training_row = torch.empty(len(hashes), dtype=torch.bool)
    is_training_row[order] = (distinct[position] == ordered) & (occurrence < counts[position])
    return is_training_row, int(is_training_row.sum()) >= MIN_DISTINCT_FRACTION * len(training_hashes)
