"""The one training loop."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch

from .data import Split
from .devices import seed_generators
from .objective import Objective, require_finite

Metrics = dict[str, float]


class StopTraining(Exception):
    """Raise it in `on_epoch` to end the run after that epoch. `fit` or `resume` then returns the model."""


class CollapseError(RuntimeError):
    """Training ended with a model that has collapsed or diverged. The run directory is complete."""


class Loop:
    def __init__(self, objective: Objective, split: Split) -> None:
        self.objective, self.split = objective, split
        self.model, self.config, self.ranks = objective.model, objective.config, objective.ranks
        assert self.config.epochs is not None
        self.epochs = self.config.epochs
        row_count, rank_count = len(split.train), self.ranks.count
        if self.config.batch_size % rank_count or min(row_count, self.config.batch_size) < 2 * rank_count:
            raise ValueError(
                f"{rank_count} ranks need a batch size that is a multiple of {rank_count} and at least 2 "
                f"samples each, not batches of {self.config.batch_size} from {row_count} samples"
            )
        self.batch_size = min(self.config.batch_size, row_count - row_count % rank_count)
        # A short last batch is dropped: the index and its gradient depend on the batch size.
        self.steps = row_count // self.batch_size
        self.train = split.train.to(self.ranks.device)

    def run_epoch(self, after_step: Callable[[], object]) -> Metrics:
        """Train the model's next epoch and score it. Raises FloatingPointError rather than return a NaN."""
        start, epoch = time.perf_counter(), self.model.epoch
        logged = []
        self.objective.start_epoch()
        with seed_generators(self.ranks.device, self.config.seed, epoch + 1, self.ranks.rank):
            for step, row_indices in enumerate(self._create_batch_indices(epoch)):
                step_index = epoch * self.steps + step
                self._set_learning_rate(step_index)
                x = self.split.normalizer.convert_to_float(self.train.index_select(0, row_indices))
                try:
                    logged.append(self.objective.step(x, step_index))
                except FloatingPointError as error:
                    raise FloatingPointError(f"{error} at step {step + 1}") from None
                after_step()
        self.objective.finish_epoch()
        # An overflow in the epoch's last update, or in a buffer, is in no loss that was checked.
        for name, tensor in self.model.state_dict().items():
            if not tensor.isfinite().all():
                raise FloatingPointError(f"{name} is not finite at the end")
        scores = require_finite(self.model.family.compute_epoch_scores(self.model, self.split.held_out))
        self.model.epoch += 1
        self.model.latent_mixture = None
        if self.model.epoch == self.epochs:
            self.finalize_model()
        terms = {name: self.objective.summarize_term([each[name] for each in logged]) for name in logged[0]}
        return {"epoch": epoch + 1, **terms, **scores, "seconds": round(time.perf_counter() - start, 3)}

    def finalize_model(self) -> None:
        self.model.family.finalize_model(self.model, self.split)

    def diagnose_collapse(self) -> str | None:
        return self.objective.diagnose_collapse(self.split, self.model.epoch * self.steps)

    def _create_batch_indices(self, epoch: int) -> torch.Tensor:
        """This rank's row indices for each step. The global batches do not depend on the rank count."""
        order = np.random.default_rng((self.config.seed, epoch)).permutation(len(self.train))
        batches = torch.from_numpy(order[: self.steps * self.batch_size]).view(
            self.steps, self.ranks.count, -1
        )
        return batches[:, self.ranks.rank].to(self.ranks.device)

    def _set_learning_rate(self, step_index: int) -> None:
        if self.config.schedule == "cosine":
            factor = (1 + math.cos(math.pi * step_index / (self.epochs * self.steps))) / 2
            for name, optimizer in self.objective.optimizers.items():
                optimizer.param_groups[0]["lr"] = factor * self.objective.get_learning_rate(name)
