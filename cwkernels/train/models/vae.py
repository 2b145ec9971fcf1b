"""The variational autoencoder. Its encoder outputs the posterior's mean and log variance, concatenated."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..config import Config
from ..data import Split
from ..objective import LossTerms
from .ae import Autoencoder, AutoencoderFamily, compute_reconstruction_error
from .family import create_generator, fill_defaults, round_default

if TYPE_CHECKING:
    from ..model import Model


def sample_posterior(encoder_output: Tensor, generator: torch.Generator | None = None) -> Tensor:
    mean, log_variance = encoder_output.chunk(2, dim=1)
    noise = torch.randn(mean.shape, generator=generator, device=(generator or mean).device)
    return mean + (log_variance / 2).exp() * noise.to(mean.device)


class VariationalAutoencoder(Autoencoder):
    def sample_latents(self, encoder_output: Tensor) -> Tensor:
        return sample_posterior(encoder_output)

    def compute_error(self, output: Tensor, x: Tensor) -> Tensor:
        if self.config.likelihood == "gaussian":
            return super().compute_error(output, x)
        # torch's cross-entropy asserts on a NaN, before the trainer can name the term.
        p = output.clamp(1e-7, 1 - 1e-7)
        return -(x * p.log() + (1 - x) * (-p).log1p()).sum() / len(x)

    def penalty(self, code: Tensor) -> tuple[Tensor, LossTerms]:
        mean, log_variance = code.chunk(2, dim=1)
        kl = (mean.square() + log_variance.expm1() - log_variance).sum() / (2 * len(code))
        return kl, {"kl": kl}


class VariationalFamily(AutoencoderFamily):
    objective = VariationalAutoencoder
    encoder_outputs_per_latent = 2

    def fill_penalty_defaults(self, config: Config, split: Split, default_weight: float | None) -> Config:
        config = fill_defaults(config, weight=default_weight)
        if config.likelihood == "bernoulli":
            return fill_defaults(config, weight=1.0)
        # On both MNISTs 0.3 reconstructs and samples better than the textbook 1 (docs/results.md).
        # On data with little variance even 0.3 would collapse the posterior to the prior.
        return fill_defaults(config, weight=round_default(min(0.3, split.variance() / 50)))

    def finalize_model(self, model: "Model", split: Split) -> None:
        """No latent mixture: the posterior's noise fills the gaps between clusters."""

    def compute_latents(self, model: "Model", x: Tensor) -> Tensor:
        return sample_posterior(super().compute_latents(model, x), create_generator())

    def compute_scores(self, model: "Model", x: Tensor, seed: int) -> dict[str, float]:
        # `reconstruction` decodes the posterior's means, whereas `distance` scores samples from it.
        generator = create_generator(seed)
        error = compute_reconstruction_error(model, x, lambda output: sample_posterior(output, generator))
        return super().compute_scores(model, x, seed) | {"sampled_reconstruction": error}
