"""The layers of the built-in networks: MLPs, and convolutional ones in the style of DCGAN."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from .config import Config

Shape = tuple[int, ...]
Activation = Callable[[], nn.Module]
CONV_SIDE_LENGTHS = range(28, 97)


class Float32Sigmoid(nn.Module):
    """A sigmoid that stays in float32 under autocast, where bfloat16 would round it to 1 from 6 upwards."""

    def forward(self, x: Tensor) -> Tensor:
        return x.float().sigmoid()


class ToSignedRange(nn.Module):
    """Maps [0, 1] to [-1, 1]. A critic learns much faster from inputs of both signs."""

    def forward(self, x: Tensor) -> Tensor:
        return 2 * x - 1


Centre = ToSignedRange  # the name in networks that version 0.1 pickled


class PixelTransform(nn.Module):
    """Holds the training set's mean image, and one scale for all pixels."""

    mean: Tensor
    scale: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(()))


class CenterPixels(PixelTransform):
    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).div_(self.scale)


class ClampedPixelOutput(PixelTransform):
    """The inverse of `CenterPixels`, clamped to [0, 1].

    In training the gradient passes straight through the clamp. A sigmoid's gradient vanishes where it
    saturates, which on sparse images is everywhere after a few steps.
    """

    def forward(self, x: Tensor) -> Tensor:
        output = torch.addcmul(self.mean, x.float(), self.scale)
        if not self.training:
            return output.clamp(0, 1)
        output.detach().clamp_(0, 1)
        return output


class SigmoidPixelOutput(PixelTransform):
    """A sigmoid that maps 0 to the mean image."""

    def forward(self, x: Tensor) -> Tensor:
        return (x.float() + self.mean.logit(eps=0.01)).sigmoid()


class LinearSkip(nn.Module):
    """`body(x)` plus a fixed affine map of x."""

    matrix: Tensor
    offset: Tensor

    def __init__(self, body: nn.Sequential, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.body = body
        self.register_buffer("matrix", torch.zeros(input_dim, output_dim))
        self.register_buffer("offset", torch.zeros(output_dim))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.body(x)
        return residual + torch.addmm(self.offset, x.flatten(1), self.matrix).view_as(residual)

    @torch.no_grad()
    def initialize(self, matrix: Tensor, offset: Tensor) -> None:
        """Make the module equal to the affine map. A smaller `matrix` is padded with zeros."""
        self.matrix[: len(matrix), : matrix.shape[1]] = matrix
        self.offset[: len(offset)] = offset
        *_, last_layer = (layer for layer in self.body if list(layer.parameters()))
        for parameter in last_layer.parameters():
            parameter.zero_()


def concatenate_outputs(output: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    """A VAE's encoder may return (mean, log variance) as a tuple or as one tensor."""
    return output if isinstance(output, Tensor) else torch.cat(output, dim=1)


def list_named_modules(network: nn.Module) -> list[tuple[str, nn.Module]]:
    """`named_modules`, with the same names whether or not `torch.compile` wraps a module."""
    return [(name.replace("._orig_mod", ""), module) for name, module in network.named_modules()]


def find_frozen_modules(network: nn.Module) -> set[nn.Module]:
    """The modules of a custom network that stay in eval mode during training.

    `fit` and `load` leave a whole network in eval mode, so that mode alone does not mark a module as frozen:
    either the network is in training mode, or none of the module's parameters requires a gradient.
    """
    frozen: set[nn.Module] = set()
    for module in network.modules():
        requires_grad = {parameter.requires_grad for parameter in module.parameters()}
        if network.training or requires_grad == {False}:
            frozen.update(each for each in module.modules() if not each.training)
    return frozen


@contextmanager
def use_eval_mode(network: nn.Module) -> Iterator[None]:
    """Restores the mode of each submodule on exit."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def supports_convolutions(shape: Shape) -> bool:
    return len(shape) == 3 and all(side in CONV_SIDE_LENGTHS for side in shape[1:])


def create_encoder_layers(
    config: Config, shape: Shape, hidden_sizes: Sequence[int], output_dim: int, activation: Activation
) -> list[nn.Module]:
    """Layers from samples [N, *shape] to [N, output_dim]: an encoder or a critic."""
    if config.network != "conv":
        return [nn.Flatten(), *_create_mlp([math.prod(shape), *hidden_sizes, output_dim], activation)]
    shapes = _compute_feature_map_shapes(shape, config.channels)
    layers: list[nn.Module] = []
    for fine, coarse in pairwise(shapes):
        # No batch norm, unlike DCGAN: it hides from the critic a color cast that a whole batch shares.
        layers += [nn.Conv2d(fine[0], coarse[0], 4, stride=2, padding=1), activation()]
    return [*layers, nn.Flatten(), nn.Linear(math.prod(shapes[-1]), output_dim)]


def create_decoder_layers(
    config: Config, shape: Shape, hidden_sizes: Sequence[int], batch_norm: bool
) -> list[nn.Module]:
    """Layers from latents to samples [N, *shape], without an output activation."""
    assert config.latent is not None
    if config.network != "conv":
        sizes = [config.latent, *hidden_sizes, math.prod(shape)]
        return [*_create_mlp(sizes, nn.ReLU, batch_norm), nn.Unflatten(1, shape)]
    shapes = _compute_feature_map_shapes(shape, config.channels)[::-1]
    layers: list[nn.Module] = [nn.Linear(config.latent, math.prod(shapes[0])), nn.Unflatten(1, shapes[0])]
    for coarse, fine in pairwise(shapes):
        output_padding = (fine[1] % 2, fine[2] % 2)
        layers += [
            *([nn.BatchNorm2d(coarse[0])] if batch_norm else []),
            nn.ReLU(),
            nn.ConvTranspose2d(coarse[0], fine[0], 4, stride=2, padding=1, output_padding=output_padding),
        ]
    return layers


def _create_mlp(sizes: Sequence[int], activation: Activation, batch_norm: bool = False) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for input_dim, output_dim in pairwise(sizes[:-1]):
        layers += [
            nn.Linear(input_dim, output_dim),
            *([nn.BatchNorm1d(output_dim)] if batch_norm else []),
            activation(),
        ]
    return [*layers, nn.Linear(sizes[-2], sizes[-1])]


def _compute_feature_map_shapes(shape: Shape, channels: int) -> list[Shape]:
    """[C, H, W] at each level, from the image down to a map of 3 to 6 pixels on its shorter side."""
    if not supports_convolutions(shape):
        raise ValueError(
            f"convolutional networks take images of {CONV_SIDE_LENGTHS[0]} to {CONV_SIDE_LENGTHS[-1]} pixels "
            f"a side, not samples of shape {list(shape)}: pass network='mlp' (--network mlp), "
            "or image_size (--image-size) for image files"
        )
    shapes = [shape]
    while min(shapes[-1][1:]) > 6:
        _, height, width = shapes[-1]
        shapes.append((channels << (len(shapes) - 1), height // 2, width // 2))
    return shapes
