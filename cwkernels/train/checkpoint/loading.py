"""Reads a checkpoint and restores its model."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..data import load_tensors
from ..devices import use_default_dtype
from ..model import Model
from .directory import BEST_CHECKPOINT_NAME, LAST_CHECKPOINT_NAME
from .schema import FORMAT, Checkpoint, decode_checkpoint


def read_checkpoint(run_directory: Path, best: bool = False) -> Checkpoint:
    path = run_directory / (BEST_CHECKPOINT_NAME if best else LAST_CHECKPOINT_NAME)
    if not path.is_file():
        if (run_directory / LAST_CHECKPOINT_NAME).is_file():
            raise FileNotFoundError(
                f"{run_directory} has no {path.name}: leave out best (--best), or train it for another epoch"
            )
        raise FileNotFoundError(f"{run_directory} is not a run directory: it has no {path.name}")
    stored = load_tensors(path)
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(version, int):
        raise ValueError(f"{path} was not written by cwkernels")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version} and this release reads up to {FORMAT}: upgrade cwkernels"
        )
    try:
        return decode_checkpoint(stored)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a valid checkpoint of format {version}: {error!r}") from None


def get_uncompiled_key(key: str) -> str:
    """A state dict's key as it is without the wrappers that `torch.compile` puts around modules."""
    return key.replace("._orig_mod.", ".")


def load_weights(model: Model, weights: Mapping[str, Tensor]) -> None:
    """Either the model's networks or those that `weights` came from may be compiled."""
    model_keys = {get_uncompiled_key(key): key for key in model.state_dict()}
    model.load_state_dict({model_keys.get(get_uncompiled_key(key), key): w for key, w in weights.items()})


@use_default_dtype(torch.float32)
def restore_model(run_directory: Path, checkpoint: Checkpoint, networks: Mapping[str, nn.Module]) -> Model:
    if missing := [name for name in checkpoint.custom_networks if name not in networks]:
        arguments = ", ".join(f"{name}=..." for name in missing)
        raise ValueError(
            f"{run_directory} has custom networks and stores no code: pass {arguments} from Python"
        )
    with torch.random.fork_rng([]):  # Creating the networks draws initial weights.
        model = Model(checkpoint.config, checkpoint.normalizer, checkpoint.dataset_source, networks)
    try:
        load_weights(model, checkpoint.weights)
    except RuntimeError as error:
        raise ValueError(f"the networks do not match the weights in {run_directory}: {error}") from None
    model.folder, model.epoch = run_directory, checkpoint.epoch
    model.training_row_hashes, model.latent_mixture = (
        checkpoint.training_row_hashes,
        checkpoint.latent_mixture,
    )
    model.is_best_checkpoint = checkpoint.validation_score is not None
    return model.eval()


def load(run: str | os.PathLike[str], *, best: bool = False, **networks: nn.Module) -> Model:
    """A run's model on the CPU: that of its last epoch, or with `best` that of its best held-out score.

    If it was trained with custom networks, pass new ones of the same architecture.
    """
    return restore_model(Path(run), read_checkpoint(Path(run), best), networks)
