"""The base class of the objectives: optimizers, and one checked update from a set of losses."""

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from .data import Split
from .networks import concatenate_outputs
from .ranks import Ranks

if TYPE_CHECKING:
    from .model import Model

LossTerms = dict[str, Tensor]


def require_finite(values: dict[str, float]) -> dict[str, float]:
    for name, value in values.items():
        if not math.isfinite(value):
            raise FloatingPointError(f"{name} is {value}")
    return values


class Objective(ABC):
    """The replaceable part of the loop: a subclass sets `players` and implements `step`."""

    players: ClassVar[dict[str, tuple[str, ...]]]  # optimizer name -> names of the networks that it updates
    betas = (0.9, 0.999)

    def __init__(self, model: "Model", ranks: Ranks) -> None:
        from .adam import CpuAdamW  # Not at module level: loading a model needs no optimizer.

        self.model, self.config, self.ranks = model, model.config, ranks
        self.networks = {name: self.prepare_network(name, each) for name, each in model.named_children()}
        self.parameters = {
            name: [p for p in nn.ModuleList(map(model.get_submodule, names)).parameters() if p.requires_grad]
            for name, names in self.players.items()
        }
        adam = CpuAdamW if ranks.device.type == "cpu" and not model.custom_networks else torch.optim.AdamW
        settings: dict[str, Any] = {"weight_decay": self.config.weight_decay, "fused": True}
        self.optimizers = {
            name: adam(parameters, self.get_learning_rate(name), self.betas, **settings)
            for name, parameters in self.parameters.items()
        }

    def prepare_network(self, network_name: str, network: nn.Module) -> Callable[[Tensor], Tensor]:
        from .cpu import optimize_for_cpu

        if self.config.compile:
            return torch.compile(network)
        if self.ranks.device.type == "cpu" and network_name not in self.model.custom_networks:
            return optimize_for_cpu(network)
        return network

    def get_learning_rate(self, optimizer_name: str) -> float:
        rate = self.config.critic_learning_rate if optimizer_name == "critic" else self.config.learning_rate
        assert rate is not None
        return rate

    def get_state(self) -> dict[str, Any]:
        """What resuming needs besides the weights and the optimizers, as CPU tensors and plain values."""
        return {"frozen_module_names": self.model.frozen_module_names}

    def load_state(self, state: Mapping[str, Any]) -> None:
        """The inverse of `get_state`. A key that is absent keeps its initial value."""
        names = {*self.model.frozen_module_names, *state.get("frozen_module_names", ())}
        self.model.frozen_module_names = sorted(names)

    def start_epoch(self) -> None:
        self.model.train()

    def finish_epoch(self) -> None:
        """Leave the model as it is scored, saved and returned."""
        self.model.eval()

    @abstractmethod
    def step(self, x: Tensor, number: int) -> dict[str, float]:
        """Train on this rank's part of a batch and return the values to log. `number` is the step's index."""

    def summarize_term(self, values: list[float]) -> float:
        """An epoch's value of one logged term, from its value at each step."""
        return statistics.fmean(values)

    def diagnose_collapse(self, split: Split, step_count: int) -> str | None:
        """The symptom and the options to try if the trained model has collapsed or diverged."""
        return None

    def call(self, network_name: str, x: Tensor) -> Tensor:
        """A network's output in float32, so that no loss is computed in bfloat16."""
        if not self.config.bfloat16:
            return concatenate_outputs(self.networks[network_name](x))
        with torch.autocast(x.device.type, torch.bfloat16):
            return concatenate_outputs(self.networks[network_name](x)).float()

    def update(self, terms: LossTerms, **losses: Tensor) -> dict[str, float]:
        """One step of each named optimizer on its loss, with all gradients taken at the same parameters.

        Raises FloatingPointError before any step if a term or a gradient is not finite.
        """
        norms = {}
        for position, (name, loss) in enumerate(losses.items(), start=1):
            parameters = self.parameters[name]
            for parameter in parameters:
                parameter.grad = None
            loss.backward(inputs=parameters, retain_graph=position < len(losses))
            gradients = [p.grad for p in parameters if p.grad is not None]
            self.ranks.average(gradients)
            norm = norms[f"the {name}'s gradient norm"] = nn.utils.get_total_norm(gradients)
            if self.config.clip:
                nn.utils.clip_grads_with_norm_(parameters, self.config.clip, norm)
        checked = terms | norms
        values = torch.stack([value.detach().to(self.ranks.device) for value in checked.values()])
        self.ranks.average([values])  # All ranks then raise together.
        logged = require_finite(dict(zip(checked, values.tolist(), strict=True)))
        for name in losses:
            self.optimizers[name].step()
        return {name: logged[name] for name in terms}
