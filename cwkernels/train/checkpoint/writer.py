"""Writes a run's files in an order that lets it resume after a kill at any point."""

import io
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..files import TEMPORARY_FILE_PATTERN, open_atomic_writer
from ..objective import Objective
from .directory import BEST_CHECKPOINT_NAME, CONFIG_NAME, LAST_CHECKPOINT_NAME
from .loading import get_uncompiled_key, load_weights, read_checkpoint
from .metrics_log import append_metrics, truncate_metrics
from .schema import Checkpoint, encode_checkpoint, encode_settings


def _move_to_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _move_to_cpu(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_move_to_cpu, value))
    return value.cpu() if isinstance(value, Tensor) else value


class RunWriter:
    """Only rank 0 calls the methods, while it holds the directory's lock."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.model, self.run_directory = objective, objective.model, objective.model.folder
        self.best_score = math.inf

    def start_run(self) -> None:
        """Make the directory consistent with the model. A kill may have left later or partial output."""
        if (self.run_directory / BEST_CHECKPOINT_NAME).exists():
            try:
                stored_score = read_checkpoint(self.run_directory, best=True).validation_score
            except ValueError as error:
                raise ValueError(f"{error}; to resume without this file, delete it") from None
            self.best_score = math.inf if stored_score is None else stored_score
        for path in self.run_directory.glob(TEMPORARY_FILE_PATTERN):
            path.unlink(missing_ok=True)
        self.save_last_checkpoint()
        with open_atomic_writer(self.run_directory / CONFIG_NAME) as file:
            settings = encode_settings(self.model.config, self.model.dataset_source)
            file.write(json.dumps(settings, indent=2).encode() + b"\n")
        truncate_metrics(self.run_directory, self.model.epoch)

    def save_epoch(self, metrics: Mapping[str, float], validation_score: float) -> None:
        # The last checkpoint is written last, so neither other file misses an epoch that it includes.
        append_metrics(self.run_directory, metrics)
        if validation_score < self.best_score:
            self._save(replace(self._create_checkpoint(), validation_score=validation_score))
            self.best_score = validation_score
        self.save_last_checkpoint()

    def save_last_checkpoint(self) -> None:
        states = {name: optimizer.state_dict() for name, optimizer in self.objective.optimizers.items()}
        self._save(
            replace(
                self._create_checkpoint(),
                optimizer_states=_move_to_cpu(states),
                objective_state=_move_to_cpu(self.objective.get_state()),
            )
        )

    def finalize_best_checkpoint(self, finalize_model: Callable[[], None]) -> None:
        """Give the best checkpoint a latent mixture if the last has one, and the run's current settings."""
        if self.best_score == math.inf:
            return
        model, last_mixture = self.model, self.model.latent_mixture
        best = read_checkpoint(self.run_directory, best=True)
        updated = replace(best, config=model.config, dataset_source=model.dataset_source)
        if last_mixture and not best.latent_mixture:
            last_weights = {key: tensor.clone() for key, tensor in model.state_dict().items()}
            try:
                load_weights(model, best.weights)
                finalize_model()
                updated = replace(updated, latent_mixture=model.latent_mixture)
            finally:
                load_weights(model, last_weights)
                model.latent_mixture = last_mixture
        self._save(updated)

    def _create_checkpoint(self) -> Checkpoint:
        model = self.model
        return Checkpoint(
            config=model.config,
            dataset_source=model.dataset_source,
            normalizer=model.normalizer,
            custom_networks=model.custom_networks,
            objective_name=type(self.objective).__name__,
            epoch=model.epoch,
            weights={get_uncompiled_key(key): tensor.cpu() for key, tensor in model.state_dict().items()},
            training_row_hashes=model.training_row_hashes,
            latent_mixture=model.latent_mixture,
        )

    def _save(self, checkpoint: Checkpoint) -> None:
        # Serialized in memory, because torch's zip writer turns a failed write into a RuntimeError.
        content = io.BytesIO()
        torch.save(encode_checkpoint(checkpoint), content)
        last_path = self.run_directory / LAST_CHECKPOINT_NAME
        is_best = checkpoint.validation_score is not None
        path, mode_source = (
            (last_path.with_name(BEST_CHECKPOINT_NAME), last_path) if is_best else (last_path, None)
        )
        with open_atomic_writer(path, mode_source) as file:
            file.write(content.getbuffer())
