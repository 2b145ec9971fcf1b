"""A trained model, which converts between samples in the data's units and latents."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .config import Config
from .data import DatasetSource, Normalizer, Source, convert_to_samples, read_samples
from .data.dataset_source import reread_samples
from .data.export import create_frame
from .data.readers.frames import is_frame
from .data.splits import get_train_and_test_rows
from .devices import is_out_of_memory, move_to_device, use_default_dtype
from .latent_mixture import LatentMixture
from .models import FAMILIES
from .networks import concatenate_outputs, find_frozen_modules, list_named_modules, use_eval_mode

if TYPE_CHECKING:
    import pandas

CHUNK_ROW_COUNT = 500  # rows per forward pass outside training, which bounds the activations' memory
MIN_RANKED_ROW_COUNT = 2048  # rows that `sample` decodes at least, to estimate a mixed table's ranks


def compute_output_shape(
    network_name: str, network: nn.Module, inputs: Tensor, normalizer: Normalizer
) -> list[int]:
    """Raises ValueError if the network does not accept `inputs`."""
    try:
        with use_eval_mode(network):
            return list(concatenate_outputs(network(inputs)).shape)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        message = f"the {network_name} cannot take an input of shape {list(inputs.shape)}"
        if network_name != "decoder" and normalizer.network_shape != normalizer.shape:
            message += (
                f": the table's {normalizer.shape[0]} columns give {normalizer.network_shape[0]} features"
            )
        raise ValueError(message) from error


def convert_network_to_float32(network: nn.Module) -> nn.Module:
    """In place, if it was created under a float64 default dtype. A network of mixed dtypes is unchanged."""
    dtypes = {parameter.dtype for parameter in network.parameters()}
    return network.float() if dtypes == {torch.float64} else network


def _is_single_sample(x: Any, sample_shape: tuple[int, ...]) -> bool:
    """Whether `x` lacks the batch dimension. [N] for one column and [1, H, W] are batches."""
    shape = tuple(x.shape if hasattr(x, "shape") else np.shape(x))
    if sample_shape[0] == 1:
        return len(shape) == 2 and shape == sample_shape[1:]
    return len(shape) == len(sample_shape) and shape in (sample_shape, (*sample_shape[1:], sample_shape[0]))


def _add_batch_dimension(x: Any) -> Any:
    if hasattr(x, "iloc"):  # A pandas row becomes a frame, so that its cells are matched by name.
        return x.to_frame().T.infer_objects() if x.ndim == 1 else x.to_numpy()[None]
    return (x if isinstance(x, Tensor) else np.asanyarray(x))[None]


class Model(nn.Module):
    """A trained model. Images are float [N, C, H, W] in [0, 1]; tables are [N, D] in their own units,
    with NaN for a missing cell and the index into `normalizer.schema[column].categories` for a category.

    Calling the model records gradients and can be exported; the other methods record none. `.encoder`,
    `.decoder` and `.critic` work in the units of `normalizer.normalize(x)`.
    """

    encoder: nn.Module
    decoder: nn.Module
    critic: nn.Module
    folder: Path

    def __init__(
        self,
        config: Config,
        normalizer: Normalizer,
        dataset_source: DatasetSource,
        networks: Mapping[str, nn.Module],
    ) -> None:
        super().__init__()
        assert config.latent is not None
        self.config, self.normalizer, self.dataset_source, self.latent = (
            config,
            normalizer,
            dataset_source,
            config.latent,
        )
        self.custom_networks = sorted(networks)
        self.epoch, self.is_best_checkpoint = 0, False
        self.training_row_hashes: Tensor | None = None
        self.latent_mixture: LatentMixture | None = None
        self.family = FAMILIES[config.model]
        names = self.family.network_names
        if unused := networks.keys() - names:
            raise ValueError(f"{config.model} has no {unused.pop()}, only {' and '.join(names)}")
        for name in names:
            self.add_module(
                name,
                convert_network_to_float32(networks[name])
                if name in networks
                else self.family.create_network(name, config, normalizer),
            )
        frozen = {module for network in networks.values() for module in find_frozen_modules(network)}
        self.frozen_module_names = sorted(name for name, each in list_named_modules(self) if each in frozen)

    def train(self, mode: bool = True) -> Self:
        """As `nn.Module.train`, but the frozen modules of custom networks stay in eval mode."""
        super().train(mode)
        for name, module in list_named_modules(self):
            if name in self.frozen_module_names:
                module.training = False
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        from .checkpoint.schema import migrate_pickled_model  # that package imports this module

        super().__setstate__(migrate_pickled_model(state) if "space" in state else state)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, x: Any) -> Tensor:
        """An autoencoder's `decode(encode(x))`, or an f-GAN's `decode(x)`, with gradients."""
        if "encoder" not in self.family.network_names:
            return self._decode_latents(x, self.decoder)
        if _is_single_sample(x, self.normalizer.shape):
            return self.forward(_add_batch_dimension(x))[0]
        is_batch = isinstance(x, Tensor) and x.shape[1:] == self.normalizer.shape
        x = self.normalizer.normalize(x) if is_batch else self._normalize_input(x).to(self.device)
        return self._decode_latents(self._call_encoder(x)[:, : self.latent], self.decoder)

    def encode(self, x: Any) -> Tensor:
        """Latents [N, latent] on the device of x, or [latent] for one sample. A VAE gives its posterior mean.

        The columns of a DataFrame are matched by name.
        """
        if "encoder" not in self.family.network_names:
            raise ValueError("an f-GAN has no encoder: train ae, cwae or vae to get latents")
        if _is_single_sample(x, self.normalizer.shape):
            return self.encode(_add_batch_dimension(x))[0]
        return self.run_encoder(self._normalize_input(x))[:, : self.latent].contiguous()

    def decode(self, z: Any) -> Tensor:
        """Samples for latents [N, latent], or one sample for [latent], on the device of z."""
        return self._decode_latents(z, partial(self.apply_in_chunks, self.decoder))

    def _decode_latents(self, z: Any, decoder: Callable[[Tensor], Tensor]) -> Tensor:
        z = torch.as_tensor(z, dtype=torch.float32)
        if z.ndim not in (1, 2) or z.shape[-1] != self.latent:
            raise ValueError(f"expected latents of shape [N, {self.latent}], got {list(z.shape)}")
        if z.ndim == 1:
            return self._decode_latents(z[None], decoder)[0]
        # A custom decoder of continuous columns defines its own range.
        constrain = self.normalizer.is_mixed or "decoder" not in self.custom_networks
        return self.normalizer.denormalize(decoder(z), constrain)

    @use_default_dtype(torch.float32)
    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """n new samples, from torch's global generator unless given one.

        Each column of a mixed table follows its distribution in the training rows.
        """
        if n < 0:
            raise ValueError(f"n must be at least 0, not {n}")
        device = generator.device if generator else None
        if not self.normalizer.is_mixed:
            return self.decode(self.sample_prior(n, device, generator))
        seed = torch.randint(2**62, (), generator=generator, device=device)
        cpu_generator, row_count = torch.Generator().manual_seed(int(seed)), max(n, MIN_RANKED_ROW_COUNT)
        if self.latent_mixture:
            z = self.latent_mixture.sample(row_count, cpu_generator)
        else:
            z = self.sample_prior(row_count, generator=cpu_generator)
        samples = self.normalizer.match_marginals(self.apply_in_chunks(self.decoder, z), cpu_generator)
        return move_to_device(samples[:n].clone(), seed.device)

    def read_data(self, data: Source | None = None) -> tuple[Tensor, Tensor]:
        """The run's training samples and those that `evaluate` scores, as `encode` and `to_frame` take them.

        Pass `data` if it has moved or came from Python.
        """
        samples, _ = reread_samples(data, self.dataset_source, self.normalizer)
        return get_train_and_test_rows(samples, self.config)

    def to_frame(self, samples: Any) -> "pandas.DataFrame":
        """A table from `sample` or `decode` with its column names, categories and types. Needs pandas."""
        return create_frame(torch.as_tensor(samples), self.normalizer)

    def _normalize_input(self, x: Any) -> Tensor:
        """Samples in the networks' units."""
        if is_frame(x):
            return self.normalizer.normalize(
                read_samples(x, self.dataset_source.read_options, self.normalizer).values
            )
        return self.normalizer.normalize(
            convert_to_samples(x, allow_missing=self.normalizer.schema is not None)
        )

    def criticise(self, x: Any) -> Tensor:
        """An f-GAN's raw critic outputs [N], as a `Divergence` takes them."""
        if "critic" not in self.family.network_names:
            raise ValueError(f"{self.config.model} has no critic: only an f-GAN does")
        if _is_single_sample(x, self.normalizer.shape):
            return self.criticise(_add_batch_dimension(x))[0]
        x = self._normalize_input(x)
        return self.apply_in_chunks(
            lambda rows: self.critic(self.normalizer.convert_to_float(rows)).flatten(), x
        )

    def sample_prior(
        self, n: int, device: torch.device | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        if self.config.prior == "uniform":
            return 2 * torch.rand(n, self.latent, generator=generator, device=device, dtype=torch.float32) - 1
        return torch.randn(n, self.latent, generator=generator, device=device, dtype=torch.float32)

    def run_encoder(self, x: Tensor) -> Tensor:
        """The encoder's whole output for samples in the networks' units."""
        return self.apply_in_chunks(self._call_encoder, x)

    def _call_encoder(self, x: Tensor) -> Tensor:
        return concatenate_outputs(self.encoder(self.normalizer.convert_to_float(x)))

    @torch.no_grad()
    def apply_in_chunks(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return torch.cat([function(rows.to(self.device)).to(x.device) for rows in x.split(CHUNK_ROW_COUNT)])

    @torch.no_grad()
    def check_networks(self, x: Tensor) -> None:
        """Raises ValueError if an output has the wrong shape, which a loss would silently broadcast."""
        row_count = len(x)
        width = self.latent * self.family.encoder_outputs_per_latent
        expected_shapes = {
            "encoder": [[row_count, width]],
            "decoder": [[row_count, *self.normalizer.network_shape]],
            "critic": [[row_count], [row_count, 1]],
        }
        for name, network in self.named_children():
            inputs = x.new_zeros(row_count, self.latent) if name == "decoder" else x
            shape = compute_output_shape(name, network, inputs, self.normalizer)
            if shape not in expected_shapes[name]:
                raise ValueError(
                    f"the {name} turns {list(inputs.shape)} into {shape}, "
                    f"but {self.config.model} with latent={self.latent} needs {expected_shapes[name][0]}"
                )
