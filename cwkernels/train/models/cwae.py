"""The Cramér–Wold autoencoder: a normality index of the latents is the penalty."""

import torch
from torch import Tensor

import cwkernels

from ...losses.cramer_wold import MIN_ASYMPTOTIC_DIM
from ..config import Config
from ..data import Split
from ..objective import LossTerms
from ..ranks import Ranks
from .ae import Autoencoder, AutoencoderFamily
from .family import create_generator, fill_defaults, round_default

MIN_INDEX = 1e-7


def compute_normality_index(
    statistic: str, z: Tensor, gamma: float | None = None, ranks: Ranks | None = None
) -> Tensor:
    """The distance from N(0, I) of the latents of the whole batch, over all ranks."""
    group, dimension = ranks.group if ranks else None, z.shape[1]
    if statistic == "cw":
        return cwkernels.cw_distance(z, gamma=gamma, group=group)
    if statistic in ("ni_cw", "ni_cw_asymptotic"):
        return cwkernels.ni_cw(
            z, gamma=gamma, profile=None if statistic == "ni_cw" else "asymptotic", group=group
        )
    if statistic == "bhep":
        # With a fixed beta the gradient vanishes exponentially in D.
        return cwkernels.bhep(z, beta=min(0.5, dimension**-0.5), group=group)
    if statistic == "bowman_foster":
        return cwkernels.bowman_foster(z, group=group)
    skewness, kurtosis = cwkernels.mardia(z, group=group)
    return skewness + (kurtosis - dimension * (dimension + 2)).abs()


class CramerWoldAutoencoder(Autoencoder):
    def penalty(self, code: Tensor) -> tuple[Tensor, LossTerms]:
        assert self.config.statistic is not None
        index = compute_normality_index(self.config.statistic, code, self.config.gamma, self.ranks)
        penalty = index.clamp(min=MIN_INDEX).log() if self.config.log_index else index
        return penalty, {"index": index}


class CramerWoldFamily(AutoencoderFamily):
    objective = CramerWoldAutoencoder

    def fill_penalty_defaults(self, config: Config, split: Split, default_weight: float | None) -> Config:
        config = fill_defaults(config, weight=default_weight)
        latent_dim = config.latent
        assert latent_dim is not None
        config = fill_defaults(config, statistic="ni_cw" if latent_dim >= MIN_ASYMPTOTIC_DIM else "cw")
        # The reconstruction error grows with the data's variance, and the index's gradient shrinks with D.
        weight = split.variance() * latent_dim / 200
        if not config.log_index:
            # Match the logarithm's derivative at twice the index of a normal batch, where training settles.
            row_count = min(config.batch_size, len(split.train))
            normal = torch.randn(row_count, latent_dim, generator=create_generator())
            weight /= 2 * float(compute_normality_index(str(config.statistic), normal, config.gamma))
        return fill_defaults(config, weight=round_default(weight))
