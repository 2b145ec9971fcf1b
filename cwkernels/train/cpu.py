"""The built-in networks optimized for training on a CPU, on the same parameters.

Convolutions run on channels-last maps, which oneDNN takes without reordering them, unless the network has
batch norm. Linear layers go to oneDNN on AMD processors with AVX-512, where torch's default, MKL,
keeps to AVX2.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import onednn_linear, relu_backward

# Below these, the calls cost more than oneDNN saves.
MIN_WEIGHT_COUNT = 30_000  # in a stack's widest layer
MIN_MULTIPLY_COUNT = 2_000_000  # in one matrix product


def optimize_for_cpu(network: nn.Module) -> nn.Module:
    layers = _insert_channels_last(list(network.children()))
    return nn.Sequential(*(_insert_stacks(layers) if _is_onednn_faster() else layers))


class _ToMemoryFormat(nn.Module):
    def __init__(self, layout: torch.memory_format) -> None:
        super().__init__()
        self.layout = layout

    def forward(self, x: Tensor) -> Tensor:
        return x.to(memory_format=self.layout)


def _insert_channels_last(layers: list[nn.Module]) -> list[nn.Module]:
    # torch's channels-last batch norm adds each thread's rows sequentially in float32, so its rounding error
    # grows with the row count, to 40 times that of the default layout and more. Converting the layout around
    # each batch norm costs more than channels-last saves.
    if any(isinstance(layer, nn.BatchNorm2d) for layer in layers):
        return layers
    # The weights keep their layout: fused Adam needs it to match that of a checkpoint's moments.
    indices = [k for k, layer in enumerate(layers) if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
    if indices:
        layers.insert(indices[-1] + 1, _ToMemoryFormat(torch.contiguous_format))
        layers.insert(indices[0], _ToMemoryFormat(torch.channels_last))
    return layers


def _is_onednn_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(
        onednn_linear
        and relu_backward
        and torch.backends.mkl.is_available()
        and cpu.get("avx512_f")
        and "AMD" in cpu.get("cpu_name", "")
    )


def _insert_stacks(layers: list[nn.Module]) -> Iterator[nn.Module]:
    for _, group in groupby(layers, lambda layer: isinstance(layer, nn.Linear | nn.ReLU)):
        sequence = list(group)
        indices = [k for k, layer in enumerate(sequence) if isinstance(layer, nn.Linear)]
        if any(weight.numel() >= MIN_WEIGHT_COUNT for k in indices for weight in sequence[k].parameters()):
            span = slice(indices[0], indices[-1] + 1)
            sequence[span] = [_Stack(*sequence[span])]
        yield from sequence


class _Stack(nn.Sequential):
    """Linear layers with a ReLU between each two, as one node of the autograd graph."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__(*layers)
        linears = layers[::2]
        self.tensors = [layer.weight for layer in linears] + [layer.bias for layer in linears]

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            return super().forward(x)
        return _OneDnnStack.apply(x, *self.tensors)


def _compute_linear(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a bᵀ + bias"""
    # With gradients on, a second derivative is being recorded, and oneDNN's op has none.
    if a.numel() * b.shape[0] < MIN_MULTIPLY_COUNT or torch.is_grad_enabled():
        return nn.functional.linear(a, b, bias)
    if not a.is_contiguous():
        a = a[None].contiguous()[0]  # with a third dimension torch transposes on all its threads
    return onednn_linear(a, b, bias, "none", [], "")


def _compute_layer_inputs(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    inputs = [x]
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        # Not oneDNN's fused ReLU, which turns a NaN into 0.
        inputs.append(_compute_linear(inputs[-1], weight, bias).relu_())
    return inputs


class _OneDnnStack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *tensors: Tensor) -> Tensor:
        depth = len(tensors) // 2
        weights, biases = tensors[:depth], tensors[depth:]
        inputs = _compute_layer_inputs(x, weights, biases)
        ctx.save_for_backward(*inputs, *tensors)
        return _compute_linear(inputs[-1], weights[-1], biases[-1])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        depth = len(saved) // 3
        inputs, weights, biases = saved[:depth], saved[depth:-depth], saved[-depth:]
        if torch.is_grad_enabled():  # the saved activations have no history
            inputs = _compute_layer_inputs(inputs[0], weights, biases)
        grad_weights, grad_biases = [], []
        for k in reversed(range(depth)):
            grad_weights.append(_compute_linear(grad_output.T, inputs[k].T))
            grad_biases.append(grad_output.sum(0))
            if k:
                grad_output = _compute_linear(grad_output, weights[k].T)
                grad_output = relu_backward(grad_output, inputs[k], 0)
        grad_x = _compute_linear(grad_output, weights[0].T) if ctx.needs_input_grad[0] else None
        return grad_x, *grad_weights[::-1], *grad_biases[::-1]
