"""The scores of the mean training row and of PCA, for comparison with a model's."""

import math

import torch
from torch import Tensor

from ..data import Normalizer
from ..data.column_statistics import subsample_rows
from ..devices import seed_generators
from .sample_quality import CHUNK_ROW_COUNT, energy_distance

MAX_FIT_ROW_COUNT = 10_000
MAX_FIT_ELEMENT_COUNT = 1 << 27


def compute_baseline_scores(
    train: Tensor, x: Tensor, points: Tensor, normalizer: Normalizer, latent_dim: int | None
) -> dict[str, float]:
    """`train` is in the data's units. `x` is reconstructed, and `points` give the energy distance.

    There are no reconstruction errors if `latent_dim` is None.
    """
    row_count = min(MAX_FIT_ROW_COUNT, MAX_FIT_ELEMENT_COUNT // math.prod(normalizer.network_shape))
    train = normalizer.convert_to_float(normalizer.normalize(subsample_rows(train, row_count))).flatten(1)
    mean = train.mean(0, keepdim=True)
    scores = {"mean_row_energy_distance": energy_distance(mean, points)}
    if latent_dim is None:
        return scores
    with seed_generators(train.device, 0):  # The SVD is randomized.
        rank = min(2 * latent_dim + 32, *train.shape)
        components = torch.svd_lowrank(train - mean, rank, niter=4)[2][:, :latent_dim]
    mean_row_error = pca_error = 0.0
    for rows in x.split(CHUNK_ROW_COUNT):
        centered = normalizer.convert_to_float(rows).flatten(1) - mean
        mean_row_error += float(centered.square().sum())
        pca_error += float((centered - centered @ components @ components.T).square().sum())
    return {
        "mean_row_reconstruction": mean_row_error / len(x),
        "pca_reconstruction": pca_error / len(x),
        **scores,
    }
