"""`fit` and `resume`: they prepare the data, the model and the run directory, and run the loop."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .checkpoint import Checkpoint, read_checkpoint, restore_model
from .checkpoint.directory import create_default_directory, lock_directory, require_unused_directory
from .checkpoint.writer import RunWriter
from .config import Config, Reading
from .data import DatasetSource, Source, Split, read_split, reread_split
from .devices import seed_generators, use_default_dtype
from .evaluation.scores import compute_validation_score
from .loop import CollapseError, Loop, Metrics, StopTraining
from .model import Model, compute_output_shape, convert_network_to_float32
from .models import FAMILIES
from .objective import Objective
from .progress import ProgressReporter
from .ranks import Ranks, join_ranks

OnEpoch = Callable[[Model, Metrics], object]
CHANGEABLE_SETTINGS = ("epochs", "learning_rate", "critic_learning_rate", "device", "compile")


def fit(
    config: Config | str,
    data: Source = "builtin:digits",
    *,
    out: str | os.PathLike[str] | None = None,
    reading: Reading | None = None,
    objective: type[Objective] | None = None,
    on_epoch: OnEpoch | None = None,
    progress: bool = True,
    pictures: bool = True,
    **networks: nn.Module,
) -> Model:
    """Train a new model and return it. `model.folder` is its run directory: `out`, or a new one in runs/.

    `data` is a name, a path, an array, a tensor or a Dataset. Pass `encoder=`, `decoder=` or `critic=` to
    train your own networks in place; an f-GAN's generator is its decoder. `on_epoch(model, metrics)` is
    called on rank 0 once each epoch is saved, and may raise `StopTraining` to end the run there.
    Raises `CollapseError` if the trained model has collapsed or diverged.
    """
    config = Config(config) if isinstance(config, str) else config
    for name, network in networks.items():
        if not isinstance(network, nn.Module):
            raise TypeError(f"{name} is not a network: settings go in the Config, as Config({name}=...)")
    ranks = join_ranks(config.device)
    if out is not None:
        ranks.run_on_rank_zero(partial(require_unused_directory, Path(out)))
    split, dataset_source = read_split(data, reading or Reading(), config)
    objective = objective or FAMILIES[config.model].objective
    on_epoch = _bind_default_dtype(on_epoch)

    def acquire_directory() -> Path:
        run_directory = create_default_directory(config.model) if out is None else Path(out)
        run_directory.mkdir(parents=True, exist_ok=True)
        stack.enter_context(lock_directory(run_directory))
        require_unused_directory(run_directory)  # Another run may have taken it while the data was read.
        return run_directory

    with use_default_dtype(torch.float32), ExitStack() as stack:
        model = _create_model(config, split, dataset_source, objective, networks, ranks)
        loop = Loop(objective(model, ranks), split)
        reporter = ProgressReporter(loop, progress, pictures)
        model.folder = ranks.run_on_rank_zero(acquire_directory)
        return _run_loop(loop, reporter, on_epoch)


def _create_model(
    config: Config,
    split: Split,
    dataset_source: DatasetSource,
    objective: type[Objective],
    networks: dict[str, nn.Module],
    ranks: Ranks,
) -> Model:
    family = FAMILIES[config.model]
    example = split.normalizer.convert_to_float(split.train[:2]).to(ranks.device)
    with seed_generators(ranks.device, config.seed):
        if config.latent is None and "encoder" in networks:
            encoder = convert_network_to_float32(networks["encoder"]).to(ranks.device)
            width = compute_output_shape("encoder", encoder, example, split.normalizer)[-1]
            config = replace(config, latent=width // family.encoder_outputs_per_latent)
        config = family.complete_config(config, split, objective, has_custom_networks=bool(networks))
        model = Model(config, split.normalizer, dataset_source, networks).to(ranks.device).eval()
        family.initialize_networks(model, split)
        model.check_networks(example)
    ranks.broadcast_weights(model)
    return model


def resume(
    run: str | os.PathLike[str],
    data: Source | None = None,
    *,
    objective: type[Objective] | None = None,
    on_epoch: OnEpoch | None = None,
    progress: bool = True,
    pictures: bool = True,
    **changes: Any,
) -> Model:
    """Continue a run from its last complete epoch. On the CPU the result is that of an uninterrupted run.

    `epochs=`, `learning_rate=`, `critic_learning_rate=`, `device=` and `compile=` may change. Pass the data
    again if it has moved or came from Python, and the custom networks and objective if the run had any.
    """
    run_directory = Path(run)
    networks = {name: changes.pop(name) for name in list(changes) if isinstance(changes[name], nn.Module)}
    ranks = join_ranks(changes.get("device", read_checkpoint(run_directory).config.device))
    on_epoch = _bind_default_dtype(on_epoch)

    def acquire_checkpoint() -> Checkpoint:
        stack.enter_context(lock_directory(run_directory))
        return read_checkpoint(run_directory)  # Another trainer may have advanced it before the lock.

    with ExitStack() as stack:
        checkpoint = ranks.run_on_rank_zero(acquire_checkpoint)
        model = restore_model(run_directory, checkpoint, networks).to(ranks.device)
        model.config = _apply_changes(model, changes)
        objective = objective or model.family.objective
        if objective.__name__ != checkpoint.objective_name:
            raise ValueError(
                f"{run_directory} was trained with objective={checkpoint.objective_name}: pass it again"
            )
        split, model.dataset_source = reread_split(data, model.dataset_source, model.normalizer, model.config)
        with use_default_dtype(torch.float32):
            loop = Loop(objective(model, ranks), split)
            for name, optimizer in loop.objective.optimizers.items():
                optimizer.load_state_dict(checkpoint.optimizer_states[name])
                if "learning_rate" in changes or "critic_learning_rate" in changes:
                    optimizer.param_groups[0]["lr"] = loop.objective.get_learning_rate(name)
            loop.objective.load_state(checkpoint.objective_state)
            return _run_loop(loop, ProgressReporter(loop, progress, pictures), on_epoch)


def _apply_changes(model: Model, changes: dict[str, Any]) -> Config:
    stored = asdict(model.config) | asdict(model.dataset_source.read_options)
    for name, value in changes.items():
        if name not in stored:
            raise TypeError(f"unknown setting {name!r}")
        if (
            name not in CHANGEABLE_SETTINGS
            and (tuple(value) if isinstance(value, list) else value) != stored[name]
        ):
            raise ValueError(
                f"{model.folder} was started with {name} {stored[name]}, not {value}: "
                f"resuming can change only {', '.join(CHANGEABLE_SETTINGS)}"
            )
    # None, which selects the default in a new run, keeps the stored value.
    values = {name: changes[name] for name in CHANGEABLE_SETTINGS if changes.get(name) is not None}
    if values.get("epochs", model.epoch) < model.epoch:
        raise ValueError(
            f"{model.folder} already has {model.epoch} epochs: epochs (--epochs) is the total to reach"
        )
    return replace(model.config, **values)


def _bind_default_dtype(on_epoch: OnEpoch | None) -> OnEpoch | None:
    """`on_epoch` runs under the caller's default dtype, not under the trainer's."""
    return None if on_epoch is None else use_default_dtype(torch.get_default_dtype())(on_epoch)


def _run_loop(loop: Loop, reporter: ProgressReporter, on_epoch: OnEpoch | None) -> Model:
    model, writer, run_on_rank_zero = loop.model, RunWriter(loop.objective), loop.ranks.run_on_rank_zero
    model.training_row_hashes = loop.split.training_row_hashes

    def record_epoch(metrics: Metrics) -> bool:
        """Returns whether `on_epoch` raised `StopTraining`."""
        name, score = compute_validation_score(model, loop.split.held_out, metrics)
        metrics = {**metrics, name: score}
        writer.save_epoch(metrics, score)
        reporter.report_epoch(metrics)
        try:
            if on_epoch is not None:
                on_epoch(model, metrics)
        except StopTraining:
            return True
        return False

    run_on_rank_zero(writer.start_run)
    try:
        with reporter:
            while (saved_epoch := model.epoch) < loop.epochs:
                if run_on_rank_zero(partial(record_epoch, loop.run_epoch(reporter.report_step))):
                    loop.finalize_model()
                    run_on_rank_zero(writer.save_last_checkpoint)
                    break
            run_on_rank_zero(partial(writer.finalize_best_checkpoint, loop.finalize_model))
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error} of epoch {saved_epoch + 1}; {model.folder} keeps the checkpoint of epoch "
            f"{saved_epoch}. Lower learning_rate (--learning-rate), or start a new run with clip (--clip)"
        ) from None
    except KeyboardInterrupt:
        raise KeyboardInterrupt(
            f"continue with resume({str(model.folder)!r}) (--resume --out {model.folder})"
        ) from None
    if diagnosis := run_on_rank_zero(loop.diagnose_collapse):  # Also a barrier: the files are complete.
        raise CollapseError(f"the run in {model.folder} failed: {diagnosis}")
    return model
