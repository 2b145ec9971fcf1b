"""The wall time of each way to call cwkernels, and of an autograd Function that computes nothing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import cwkernels

from .baselines import dense
from .comparison import NI_CW
from .timing import Call, create_training_step

BATCH_SIZE = 4


class EmptyFunction(torch.autograd.Function):
    """Allocates its outputs and launches no kernel: the overhead that torch imposes on a Python Function."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape = x.shape
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output.new_empty(ctx.shape)


def create_interface_calls(x: Tensor) -> dict[str, Call]:
    """Forward and backward of `ni_cw` in float32, unless the name says otherwise."""
    leaf = x.detach().requires_grad_()
    mask = torch.arange(len(x), device=x.device) % 16 != 15

    def compute_value() -> Tensor:
        with torch.no_grad():
            return NI_CW.loss(leaf)

    return {
        "function": create_training_step(NI_CW.loss, x),
        "NICWLoss": create_training_step(cwkernels.NICWLoss(**NI_CW.options), x),
        "torch.ops": create_training_step(partial(torch.ops.cwkernels.ni_cw, **NI_CW.options), x),
        "torch.compile": create_training_step(dense.compile_static(NI_CW.loss), x),
        "value under no_grad": compute_value,
        "weights": create_training_step(partial(NI_CW.loss, weights=torch.rand_like(x[:, 0]) + 0.5), x),
        "mask": create_training_step(partial(NI_CW.loss, weights=mask), x),
        "cw_distance, one input": create_training_step(cwkernels.cw_distance, x),
        "cw_distance, two inputs": create_training_step(cwkernels.cw_distance, x, torch.randn_like(x)),
        f"batch of {BATCH_SIZE}": create_training_step(
            NI_CW.loss, x.new_empty(BATCH_SIZE, *x.shape).normal_()
        ),
        "float64": create_training_step(NI_CW.loss, x.double()),
    }
