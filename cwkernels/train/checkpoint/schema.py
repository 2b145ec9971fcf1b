"""The content of a checkpoint file. Stored keys are spelled out here, so that renaming code changes no file.

`Config` and `Reading` are stored by their field names, which are public.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from ...losses.cramer_wold import MIN_ASYMPTOTIC_DIM
from ..config import Config, Reading
from ..data import Column, DatasetSource, Normalizer
from ..data.marginals import Marginals
from ..data.pixels import NO_WHITE_LEVEL
from ..latent_mixture import LatentMixture
from ..models import FAMILIES

FORMAT = 2

# The stored keys of each class, in the order of its constructor's arguments.
_COLUMN_KEYS = ("name", "kind", "categories")
_MARGINALS_KEYS = ("low", "high", "decimals", "missing_rates", "support", "counts")
_MIXTURE_KEYS = ("weights", "means", "cholesky_factors")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """All tensors are on the CPU."""

    config: Config
    dataset_source: DatasetSource
    normalizer: Normalizer
    custom_networks: list[str]
    objective_name: str
    epoch: int
    weights: dict[str, Tensor]
    training_row_hashes: Tensor | None
    latent_mixture: LatentMixture | None
    # Only the last checkpoint has these two, and only the best has its validation score.
    optimizer_states: dict[str, Any] = field(default_factory=dict)
    objective_state: dict[str, Any] = field(default_factory=dict)
    validation_score: float | None = None


def encode_settings(config: Config, dataset_source: DatasetSource) -> dict[str, Any]:
    """The content of config.json, which is also part of each checkpoint."""
    return {
        "format": FORMAT,
        "config": asdict(config),
        "origin": {
            "source": dataset_source.source,
            "reading": asdict(dataset_source.read_options),
            "fingerprint": dataset_source.fingerprint,
        },
    }


def encode_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    """Tensors and built-in types only, which `torch.load(weights_only=True)` accepts."""
    normalizer = checkpoint.normalizer
    return {
        **encode_settings(checkpoint.config, checkpoint.dataset_source),
        "space": {
            "shape": normalizer.shape,
            "columns": normalizer.columns,
            "mean": normalizer.mean,
            "spread": normalizer.std,
            "white_level": normalizer.white_level,
            "schema": normalizer.schema
            and [_encode_fields(each, _COLUMN_KEYS) for each in normalizer.schema],
            "marginals": _encode_fields(normalizer.marginals, _MARGINALS_KEYS),
        },
        "own_networks": checkpoint.custom_networks,
        "objective": checkpoint.objective_name,
        "epoch": checkpoint.epoch,
        "weights": checkpoint.weights,
        "training_row_hashes": checkpoint.training_row_hashes,
        "latent_mixture": _encode_fields(checkpoint.latent_mixture, _MIXTURE_KEYS),
        "optimisers": checkpoint.optimizer_states,
        "objective_state": checkpoint.objective_state,
        "validation_score": checkpoint.validation_score,
    }


def decode_checkpoint(stored: Mapping[str, Any]) -> Checkpoint:
    """The inverse of `encode_checkpoint`, for every format up to `FORMAT`."""
    stored = _migrate_format_1(stored) if stored["format"] == 1 else stored
    source, normalizer = stored["origin"], stored["space"]
    schema = normalizer["schema"]
    return Checkpoint(
        config=Config(**stored["config"]),
        dataset_source=DatasetSource(source["source"], Reading(**source["reading"]), source["fingerprint"]),
        normalizer=Normalizer(
            shape=normalizer["shape"],
            columns=normalizer["columns"],
            mean=normalizer["mean"],
            std=normalizer["spread"],
            white_level=normalizer["white_level"],
            schema=schema and tuple(_decode_fields(Column, each, _COLUMN_KEYS) for each in schema),
            marginals=_decode_fields(Marginals, normalizer["marginals"], _MARGINALS_KEYS),
        ),
        custom_networks=stored["own_networks"],
        objective_name=stored["objective"],
        epoch=stored["epoch"],
        weights=stored["weights"],
        training_row_hashes=stored["training_row_hashes"],
        latent_mixture=_decode_fields(LatentMixture, stored["latent_mixture"], _MIXTURE_KEYS),
        optimizer_states=stored["optimisers"],
        objective_state=stored["objective_state"],
        validation_score=stored["validation_score"],
    )


def _encode_fields(instance: object | None, keys: tuple[str, ...]) -> dict[str, Any] | None:
    return None if instance is None else {key: getattr(instance, key) for key in keys}


def _decode_fields(cls: type, stored: Mapping[str, Any] | None, keys: tuple[str, ...]) -> Any:
    return None if stored is None else cls(*(stored[key] for key in keys))


def _migrate_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Give each key that format 2 added the value under which the run's outputs and splits do not change."""
    config = {**stored["config"], "validate_on_test": True, "weight_decay": 0.0, "center_pixels": False}
    config |= FAMILIES[config["model"]].format_1_settings
    if config["statistic"] == "ni_cw" and config["latent"] < MIN_ASYMPTOTIC_DIM:
        config["statistic"] = "ni_cw_asymptotic"  # ni_cw had no other profile
    # The penalty of a custom objective was not multiplied by `weight`.
    is_custom = stored["objective"] != FAMILIES[config["model"]].objective.__name__
    return {
        **stored,
        "config": config,
        "space": {**stored["space"], "white_level": NO_WHITE_LEVEL, "schema": None, "marginals": None},
        "training_row_hashes": None,
        "latent_mixture": None,
        "objective_state": {"penalty_weight": 1.0} if is_custom else {},
        "validation_score": None,
    }


def migrate_pickled_model(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a `Model`, from those of one that version 0.1 pickled."""
    source, config = state.pop("origin"), state["config"]
    checkpoint = decode_checkpoint(
        {
            "format": 1,
            "config": vars(config),
            "origin": vars(source) | {"reading": vars(source.reading)},
            "space": vars(state.pop("space")),
            "own_networks": state.pop("own_networks"),
            "epoch": state["epoch"],
            "objective": "",
            "weights": {},
            "optimisers": {},
        }
    )
    names = (
        "config",
        "normalizer",
        "dataset_source",
        "custom_networks",
        "training_row_hashes",
        "latent_mixture",
    )
    attributes = {name: getattr(checkpoint, name) for name in names}
    return state | attributes | {"family": FAMILIES[config.model], "is_best_checkpoint": False}
