"""The interface between a model family and the rest of the trainer, and the defaults that all share."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from ..config import Config
from ..data import Normalizer, Split
from ..data.column_statistics import subsample_rows
from ..networks import PixelTransform, supports_convolutions
from ..objective import Objective

if TYPE_CHECKING:
    from ..model import Model

DEFAULT_STEP_COUNT = 4000
MIN_MIXED_TABLE_STEP_COUNT = 1500
STATISTICS_ROW_COUNT = 2000
MIN_PIXEL_STD = 1e-6
# A shorter run may be no better than its initialization without having collapsed.
MIN_DIAGNOSED_STEP_COUNT = 200


@dataclass(frozen=True)
class PlotData:
    endpoints: Tensor  # [N, latent]: interpolations run between pairs of these
    reconstructions: Tensor | None = None  # in the data's units
    latents: Tensor | None = None  # to compare with N(0, I)


class Family(ABC):
    """Everything that differs between models. Samples are in the networks' units, as `Split` holds them."""

    objective: ClassVar[type[Objective]]
    network_names: ClassVar[tuple[str, str]]
    encoder_outputs_per_latent: ClassVar[int] = 1
    # For runs of format 1: the values of later fields of `Config` under which they train as they did.
    format_1_settings: ClassVar[dict[str, Any]]

    @abstractmethod
    def complete_config(
        self, config: Config, split: Split, objective: type[Objective], has_custom_networks: bool = False
    ) -> Config:
        """`config` with a value for each of this family's fields that is None."""

    @abstractmethod
    def create_network(self, network_name: str, config: Config, normalizer: Normalizer) -> nn.Module:
        """A built-in network. The layer order determines the checkpoint's keys."""

    def initialize_networks(self, model: "Model", split: Split) -> None:
        """Data-dependent initialization of a new model's built-in networks."""
        return None

    def finalize_model(self, model: "Model", split: Split) -> None:
        """Fit what `Model.sample` needs besides the networks. Too slow to run after every epoch."""
        return None

    def compute_epoch_scores(self, model: "Model", x: Tensor) -> dict[str, float]:
        """The scores on held-out samples that are logged after each epoch."""
        return {}

    def compute_scores(self, model: "Model", x: Tensor, seed: int) -> dict[str, float]:
        """This family's part of the result of `evaluate`."""
        return {}

    @abstractmethod
    def compute_plot_data(self, model: "Model", held_out: Tensor, plotted: Tensor) -> PlotData:
        """`plotted` is the subset of `held_out` that the plots show."""


def create_generator(seed: int = 0) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


def select_training_rows(split: Split, max_row_count: int = STATISTICS_ROW_COUNT) -> Tensor:
    """A fixed subset of the training samples, in float32."""
    return split.normalizer.convert_to_float(subsample_rows(split.train, max_row_count))


def list_builtin_layers(model: "Model") -> list[tuple[str, nn.Module]]:
    """The network's name and the layer, for each layer of each built-in network."""
    networks = [(name, each) for name, each in model.named_children() if name not in model.custom_networks]
    return [(name, layer) for name, network in networks for layer in network.children()]


def initialize_pixel_transforms(model: "Model", x: Tensor, centered_std: float) -> Tensor:
    """Fit the model's `PixelTransform`s to `x`, so that centered pixels have a deviation of `centered_std`.

    Returns the centered `x`, or `x` itself if the model has no such layer.
    """
    transforms = [layer for _, layer in list_builtin_layers(model) if isinstance(layer, PixelTransform)]
    if not transforms:
        return x
    mean, scale = x.mean(0), max(float(x.var(0).mean().sqrt()), MIN_PIXEL_STD) / centered_std
    for transform in transforms:
        transform.mean.copy_(mean)
        transform.scale.fill_(scale)
    return (x - mean) / scale


def count_steps_per_epoch(config: Config, split: Split) -> int:
    return max(1, len(split.train) // config.batch_size)


def fill_defaults(config: Config, **defaults: Any) -> Config:
    return replace(config, **{name: v for name, v in defaults.items() if getattr(config, name) is None})


def fill_shared_defaults(config: Config, split: Split, epoch_factor: int = 1) -> Config:
    """`network`, `epochs` and `center_pixels`."""
    shape = split.normalizer.network_shape
    use_convolutions = supports_convolutions(shape) and math.prod(shape) > 32 * 32
    steps_per_epoch = count_steps_per_epoch(config, split)
    epochs = min(200, max(10, DEFAULT_STEP_COUNT // steps_per_epoch) * epoch_factor)
    if split.normalizer.is_mixed:
        # An epoch of a small table is one step, and 200 steps do not learn the dependence between columns.
        epochs = max(epochs, MIN_MIXED_TABLE_STEP_COUNT // steps_per_epoch)
    network = "conv" if use_convolutions else "mlp"
    return fill_defaults(config, network=network, epochs=epochs, center_pixels=split.normalizer.is_unit_range)


def round_default(value: float) -> float:
    """Two significant digits, for a readable config.json."""
    return float(f"{value:.2g}")
