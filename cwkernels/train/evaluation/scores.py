"""A model's scores on data that it did not train on. All are in the networks' units."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..data import Source, read_evaluation_set
from ..data.column_statistics import subsample_rows
from ..devices import use_default_dtype
from ..model import Model
from .baselines import compute_baseline_scores
from .sample_quality import check_parzen_size, energy_distance, parzen_log_likelihood

MAX_ENERGY_ROW_COUNT = 2000  # of each side, as the cost is quadratic
EPOCH_ENERGY_ROW_COUNT = 500


def _decode_prior_samples(model: Model, count: int, seed: int) -> Tensor:
    """Not `Model.sample`, whose columns follow the data's marginals however poor the networks are."""
    z = model.sample_prior(count, generator=torch.Generator().manual_seed(seed))
    return model.apply_in_chunks(model.decoder, z)


def compute_validation_score(
    model: Model, held_out: Tensor, metrics: Mapping[str, float]
) -> tuple[str, float]:
    """The name and value of the score that the best checkpoint minimizes. `metrics` are the epoch's."""
    if (error := metrics.get("held_out_reconstruction")) is not None:
        return "held_out_reconstruction", error
    points = model.normalizer.convert_to_float(subsample_rows(held_out, EPOCH_ENERGY_ROW_COUNT))
    generated = _decode_prior_samples(model, EPOCH_ENERGY_ROW_COUNT, seed=0)
    if not generated.isfinite().all():
        raise FloatingPointError("the generated samples are not finite at the end")
    return "held_out_energy_distance", energy_distance(generated, points)


def evaluate(
    model: Model, data: Source | None = None, *, samples: int = 10_000, points: int = 2000, seed: int = 0
) -> dict[str, Any]:
    """Score a model on its test split, or on its held-out split if it has none.

    Given other `data`, score the rows of it that the model did not train on. The scores of sample quality
    compare `samples` generated samples with at most `points` real ones.
    """
    normalizer = model.normalizer
    evaluation_set = read_evaluation_set(
        data, model.dataset_source, normalizer, model.config, model.training_row_hashes
    )
    x = evaluation_set.samples
    check_parzen_size(samples, min(points, len(x)))
    normalizer.check_sample_count(samples)
    is_biased = model.is_best_checkpoint and evaluation_set.is_validation_split
    scores: dict[str, Any] = {
        "model": model.config.model,
        "epochs": model.epoch,
        "scored_on": evaluation_set.description + (", which selected this checkpoint" if is_biased else ""),
        "rows": len(x),
    }
    if evaluation_set.training_row_count:
        scores["training_rows"] = evaluation_set.training_row_count
    with use_default_dtype(torch.float32):
        scores |= model.family.compute_scores(model, x, seed)
        generated = _decode_prior_samples(model, samples, seed)
        real = normalizer.convert_to_float(subsample_rows(x, points))
        names = ("parzen_log_likelihood", "parzen_standard_error", "parzen_bandwidth")
        scores |= dict(zip(names, parzen_log_likelihood(generated, real), strict=True))
        real = real[:MAX_ENERGY_ROW_COUNT]
        scores["energy_distance"] = energy_distance(generated[:MAX_ENERGY_ROW_COUNT], real)
        if evaluation_set.train is not None:
            latent_dim = model.latent if "reconstruction" in scores else None
            scores |= compute_baseline_scores(evaluation_set.train, x, real, normalizer, latent_dim)
    return scores
