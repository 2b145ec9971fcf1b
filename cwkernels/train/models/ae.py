"""The plain autoencoder, which is also the base of the regularized ones."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

import cwkernels

from ..config import Config
from ..data import Normalizer, Split
from ..data.column_statistics import subsample_rows
from ..latent_mixture import MAX_LATENT_DIM, fit_latent_mixture
from ..networks import (
    CenterPixels,
    ClampedPixelOutput,
    Float32Sigmoid,
    LinearSkip,
    SigmoidPixelOutput,
    create_decoder_layers,
    create_encoder_layers,
)
from ..objective import LossTerms, Objective
from ..ranks import Ranks
from .family import (
    MIN_DIAGNOSED_STEP_COUNT,
    Family,
    PlotData,
    count_steps_per_epoch,
    fill_defaults,
    fill_shared_defaults,
    initialize_pixel_transforms,
    list_builtin_layers,
    round_default,
    select_training_rows,
)

if TYPE_CHECKING:
    from ..model import Model

LATENT_ROW_COUNT = 1000  # Fixed, because the ratio of the distance to its null mean grows with the count.
EPOCH_SCORE_ROW_COUNT = 2000  # `evaluate` uses all rows.
MIXTURE_ROW_COUNT = 4000
INITIALIZATION_ROW_COUNT = 4000
CENTERED_PIXEL_STD = 0.3
MAX_NARROW_FEATURE_COUNT = 64
MAX_NARROW_LATENT_DIM = 8
# With a linear skip, weight decay shrinks the networks towards PCA by a factor of e in this many epochs.
WEIGHT_DECAY_EPOCH_COUNT = 40
DIVERGED_ERROR_RATIO = 4


class Autoencoder(Objective):
    """The reconstruction error. A subclass adds a regularizer by overriding `penalty`."""

    players: ClassVar = {"autoencoder": ("encoder", "decoder")}

    def __init__(self, model: "Model", ranks: Ranks) -> None:
        super().__init__(model, ranks)
        self.penalty_weight = 1.0 if self.config.weight is None else self.config.weight

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"penalty_weight": self.penalty_weight}

    def load_state(self, state: Mapping[str, Any]) -> None:
        super().load_state(state)
        self.penalty_weight = state.get("penalty_weight", self.penalty_weight)

    def step(self, x: Tensor, number: int) -> dict[str, float]:
        encoder_output = self.call("encoder", x)
        error = self.compute_error(self.call("decoder", self.sample_latents(encoder_output)), x)
        penalty, loss_terms = self.penalty(encoder_output)
        loss = error + self.penalty_weight * penalty
        return self.update({"reconstruction": error, **loss_terms, "loss": loss}, autoencoder=loss)

    def sample_latents(self, encoder_output: Tensor) -> Tensor:
        return encoder_output

    def compute_error(self, output: Tensor, x: Tensor) -> Tensor:
        """The squared error, summed over a sample and averaged over the batch."""
        return nn.functional.mse_loss(output, x, reduction="sum") / len(x)

    def penalty(self, code: Tensor) -> tuple[Tensor | float, LossTerms]:
        """The penalty on the encoder's output, which `step` multiplies by `weight`, and the terms to log."""
        return 0.0, {}

    def diagnose_collapse(self, split: Split, step_count: int) -> str | None:
        x = select_training_rows(split)
        error, mean_error = compute_reconstruction_error(self.model, x), float(x.var(0, correction=0).sum())
        comparison = f"the reconstruction error is {error:.3g}, and the mean sample's is {mean_error:.3g}"
        hint = f"try a learning_rate (--learning-rate) below {self.config.learning_rate:g}"
        is_unit_range, is_custom = split.normalizer.is_unit_range, "decoder" in self.model.custom_networks
        is_centered = is_unit_range and self.config.center_pixels and not is_custom
        # An untrained decoder outputs about the mean if centered, and is otherwise off by up to 1 per value.
        untrained_error = max(mean_error, 1 if is_centered else x[0].numel())
        if error > DIVERGED_ERROR_RATIO * untrained_error:
            return f"training diverged: {comparison}; {hint}"
        if step_count < MIN_DIAGNOSED_STEP_COUNT or mean_error == 0 or error < 0.999 * mean_error:
            return None
        if self.config.weight:
            hint += f", or a weight (--weight) below {self.config.weight:g}"
        if is_unit_range and not is_centered:
            hint += (
                ", or a decoder without a sigmoid" if is_custom else ", or center_pixels (--center-pixels)"
            )
        return f"the model collapsed or diverged: {comparison}; {hint}"


class AutoencoderFamily(Family):
    objective: ClassVar[type[Autoencoder]] = Autoencoder
    network_names = ("encoder", "decoder")
    format_1_settings: ClassVar = {"linear_skip": False}

    def complete_config(
        self, config: Config, split: Split, objective: type[Objective], has_custom_networks: bool = False
    ) -> Config:
        config, normalizer = fill_shared_defaults(config, split), split.normalizer
        feature_count = math.prod(normalizer.network_shape)
        latent_dim = config.latent or (64 if config.network == "conv" else min(8, feature_count))
        # On a table with many features or latents, a deep MLP alone overfits before it reaches PCA's error.
        is_large = feature_count > MAX_NARROW_FEATURE_COUNT or latent_dim > MAX_NARROW_LATENT_DIM
        # The skip's weight decay would also shrink a custom network, which may be pretrained.
        linear_skip = is_large and not normalizer.is_unit_range and not has_custom_networks
        config = fill_defaults(
            config, latent=latent_dim, linear_skip=linear_skip, learning_rate=1e-3, clip=0.0
        )
        assert config.learning_rate is not None
        if config.linear_skip:
            decay_per_step = 1 / (WEIGHT_DECAY_EPOCH_COUNT * count_steps_per_epoch(config, split))
            config = fill_defaults(
                config,
                hidden=(min(max(200, feature_count), 1024),),
                weight_decay=round_default(decay_per_step / max(config.learning_rate, 1e-3)),
            )
        config = fill_defaults(config, hidden=(200, 200, 200), weight_decay=0.0)
        # The default weights are tuned for the built-in penalties.
        is_custom = issubclass(objective, Autoencoder) and objective.penalty is not self.objective.penalty
        return self.fill_penalty_defaults(config, split, 1.0 if is_custom else None)

    def fill_penalty_defaults(self, config: Config, split: Split, default_weight: float | None) -> Config:
        """`default_weight` takes precedence over the family's own default."""
        return config

    def create_network(self, network_name: str, config: Config, normalizer: Normalizer) -> nn.Module:
        assert config.latent is not None and config.hidden is not None
        shape, is_centered = normalizer.network_shape, config.center_pixels and normalizer.is_unit_range
        if network_name == "encoder":
            sizes = math.prod(shape), config.latent * self.encoder_outputs_per_latent
            layers = create_encoder_layers(config, shape, config.hidden, sizes[1], nn.ReLU)
        else:
            sizes = config.latent, math.prod(shape)
            layers = create_decoder_layers(config, shape, config.hidden[::-1], batch_norm=False)
        if config.linear_skip:
            layers = [LinearSkip(nn.Sequential(*layers), *sizes)]
        if network_name == "encoder":
            return nn.Sequential(*([CenterPixels(shape)] if is_centered else []), *layers)
        if is_centered:
            output_layer = SigmoidPixelOutput if config.likelihood == "bernoulli" else ClampedPixelOutput
            return nn.Sequential(*layers, output_layer(shape))
        return nn.Sequential(*layers, *([Float32Sigmoid()] if normalizer.is_unit_range else []))

    def initialize_networks(self, model: "Model", split: Split) -> None:
        x = select_training_rows(split, INITIALIZATION_ROW_COUNT)
        x = initialize_pixel_transforms(model, x, CENTERED_PIXEL_STD)
        skips = [(name, each) for name, each in list_builtin_layers(model) if isinstance(each, LinearSkip)]
        if skips:
            affine_maps = fit_whitening_pca(x.flatten(1), model.latent)
            for name, skip in skips:
                skip.initialize(*affine_maps[name])

    def finalize_model(self, model: "Model", split: Split) -> None:
        if model.normalizer.is_mixed and model.latent <= MAX_LATENT_DIM:
            latents = model.run_encoder(subsample_rows(split.train, MIXTURE_ROW_COUNT))
            model.latent_mixture = fit_latent_mixture(latents)

    def compute_latents(self, model: "Model", x: Tensor) -> Tensor:
        """The latents that are compared with N(0, I), for a subset of `x`."""
        return model.run_encoder(subsample_rows(x, LATENT_ROW_COUNT))

    def compute_epoch_scores(self, model: "Model", x: Tensor) -> dict[str, float]:
        z = self.compute_latents(model, x)
        error = compute_reconstruction_error(model, subsample_rows(x, EPOCH_SCORE_ROW_COUNT))
        return {
            "held_out_reconstruction": error,
            "distance_ratio": float(cwkernels.cw_distance(z)) / cwkernels.cw_null_mean(len(z)),
        }

    def compute_scores(self, model: "Model", x: Tensor, seed: int) -> dict[str, float]:
        z = self.compute_latents(model, x)
        n, d = z.shape
        distance, null_mean = float(cwkernels.cw_distance(z)), cwkernels.cw_null_mean(n)
        skewness, kurtosis = cwkernels.mardia(z)
        return {
            "reconstruction": compute_reconstruction_error(model, x),
            "distance": distance,
            "distance_null_mean": null_mean,
            "distance_ratio": distance / null_mean,
            "mardia_skewness": float(skewness),
            "mardia_skewness_null_mean": d * (d + 2) * (d + 4) / n,
            "mardia_kurtosis": float(kurtosis),
            "mardia_kurtosis_null_mean": d * (d + 2),
        }

    def compute_plot_data(self, model: "Model", held_out: Tensor, plotted: Tensor) -> PlotData:
        z = model.run_encoder(plotted)[:, : model.latent]
        return PlotData(z, model.decode(z), self.compute_latents(model, held_out))


def compute_reconstruction_error(
    model: "Model", x: Tensor, sample_latents: Callable[[Tensor], Tensor] | None = None
) -> float:
    """The squared error per sample. `sample_latents` maps the encoder's output to the latents to decode."""

    def compute_row_errors(rows: Tensor) -> Tensor:
        rows = model.normalizer.convert_to_float(rows)
        encoder_output = model.run_encoder(rows)
        z = sample_latents(encoder_output) if sample_latents else encoder_output[:, : model.latent]
        return (model.decoder(z) - rows).flatten(1).square().sum(1)

    return float(model.apply_in_chunks(compute_row_errors, x).double().mean())


def fit_whitening_pca(x: Tensor, latent_dim: int) -> dict[str, tuple[Tensor, Tensor]]:
    """The matrix and offset of the encoder and decoder of PCA, with latents of unit variance."""
    mean = x.mean(0)
    _, singular_values, components = torch.pca_lowrank(x, q=min(2 * latent_dim + 10, *x.shape), niter=4)
    # The lower limit keeps the encoder from amplifying directions in which the rows hardly vary.
    stds = (singular_values[:latent_dim] / math.sqrt(len(x))).clamp(min=0.1)
    encoder_matrix, decoder_matrix = components[:, :latent_dim] / stds, (components[:, :latent_dim] * stds).T
    return {"encoder": (encoder_matrix, -mean @ encoder_matrix), "decoder": (decoder_matrix, mean)}
