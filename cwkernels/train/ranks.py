"""The processes of a torchrun job. Without torchrun there is one rank and every method is the identity."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .devices import select_device


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def group(self) -> Any:
        return dist.group.WORLD if self.count > 1 else None

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one all-reduce."""
        if self.count > 1:
            flat = nn.utils.parameters_to_vector([t.contiguous() for t in tensors]) / self.count
            dist.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))

    def run_on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run on rank 0 alone. Every rank waits for it, and gets its result or its exception."""
        if self.count == 1:
            return action()
        result: list[Any] = [None]
        if self.rank == 0:
            try:
                result = [action()]
            except (OSError, ValueError, FloatingPointError) as error:
                result = [error]
        dist.broadcast_object_list(result)
        if isinstance(result[0], Exception):
            raise result[0]
        return result[0]

    def broadcast_weights(self, model: nn.Module) -> None:
        if self.count > 1:
            for tensor in model.state_dict().values():
                dist.broadcast(tensor, src=0)


def join_ranks(device_name: str) -> Ranks:
    """Use the caller's process group, or the one that torchrun describes, or none."""
    device = select_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        dist.init_process_group(dist.get_default_backend_for_device(device))
        # The group stays open for later runs: torchrun's store cannot start a second group reliably.
        atexit.register(dist.destroy_process_group)
    if dist.is_available() and dist.is_initialized():
        return Ranks(device, dist.get_rank(), dist.get_world_size())
    return Ranks(device)
