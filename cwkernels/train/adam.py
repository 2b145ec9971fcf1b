"""torch's fused AdamW without regrouping the tensors at each step, which is 3% of an MLP's step."""

from typing import Any

import torch
from torch import Tensor

from .._compat import fused_adamw


class CpuAdamW(torch.optim.AdamW):
    """For `fused=True` and one parameter group. Its results and state dict equal those of its base."""

    _state_lists: tuple[list[Tensor], ...] | None = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._state_lists = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        parameters = group["params"]
        gradients = [parameter.grad for parameter in parameters]
        is_complete = len(self.state) == len(parameters) and all(each is not None for each in gradients)
        if closure or not is_complete or fused_adamw is None:
            return super().step(closure)
        if self._state_lists is None:
            states = [self.state[parameter] for parameter in parameters]
            self._step_counts = torch.stack([state["step"] for state in states])
            for state, step_count in zip(states, self._step_counts, strict=True):
                state["step"] = step_count  # A view, so that one addition increments all counts.
            self._state_lists = tuple(
                [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")
            )
        means, squares, step_counts = self._state_lists
        self._step_counts += 1
        beta1, beta2 = group["betas"]
        settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
        fused_adamw(
            parameters, gradients, means, squares, [], step_counts, beta1=beta1, beta2=beta2, **settings
        )
        return None
