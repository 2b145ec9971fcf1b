"""The Wasserstein autoencoder (Tolstikhin et al., 2018): its penalty is an MMD to normal draws."""

import math

import torch
from torch import Tensor

import cwkernels

from ..config import Config
from ..data import Split
from ..objective import LossTerms
from .ae import Autoencoder, AutoencoderFamily
from .family import fill_defaults, round_default

# The squared bandwidths, as multiples of 2 D: the mean squared distance between two normal draws.
SQUARED_BANDWIDTH_FACTORS = (0.1, 0.2, 0.5, 1, 2, 5, 10)


class WassersteinAutoencoder(Autoencoder):
    def penalty(self, code: Tensor) -> tuple[Tensor, LossTerms]:
        bandwidths = [math.sqrt(2 * code.shape[1] * factor) for factor in SQUARED_BANDWIDTH_FACTORS]
        mmd = cwkernels.mmd(
            code,
            torch.randn_like(code),
            kernel="imq",
            bandwidth=bandwidths,
            unbiased=True,
            group=self.ranks.group,
        )
        return mmd, {"mmd": mmd}


class WassersteinFamily(AutoencoderFamily):
    objective = WassersteinAutoencoder

    def fill_penalty_defaults(self, config: Config, split: Split, default_weight: float | None) -> Config:
        config = fill_defaults(config, weight=default_weight)
        return fill_defaults(config, weight=round_default(split.variance() / 4))
