"""A Gaussian mixture over an autoencoder's latents, from which mixed tables are sampled.

Categories split the latents into clusters. A draw from N(0, I) can fall between them, where the decoder
combines cells that never occur together.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MAX_COMPONENT_COUNT = 20
MAX_LATENT_DIM = 256  # The cost of a fit is cubic in it.
MIN_ROWS_PER_COMPONENT = 20  # Smaller components would memorize their rows.
ITERATION_COUNT = 30
RIDGE = 1e-3  # Added to each covariance's diagonal, relative to the latents' mean variance.


@dataclass(frozen=True)
class LatentMixture:
    weights: Tensor  # [K]
    means: Tensor  # [K, D]
    cholesky_factors: Tensor  # [K, D, D]

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        components = torch.multinomial(self.weights, count, replacement=True, generator=generator)
        z = torch.randn(count, self.means.shape[1], generator=generator)
        for index, (mean, factor) in enumerate(zip(self.means, self.cholesky_factors, strict=True)):
            rows = components == index
            z[rows] = mean + z[rows] @ factor.T
        return z


def fit_latent_mixture(latents: Tensor) -> LatentMixture:
    """Expectation-maximization from a k-means++ initialization, with a fixed seed."""
    z = latents.cpu().double()
    component_count = max(1, min(MAX_COMPONENT_COUNT, len(z) // max(MIN_ROWS_PER_COMPONENT, 2 * z.shape[1])))
    responsibilities = torch.eye(component_count, dtype=z.dtype)[:, _assign_to_seeds(z, component_count)]
    ridge = (RIDGE * z.var(0).mean() + 1e-12) * torch.eye(z.shape[1], dtype=z.dtype)
    for _ in range(ITERATION_COUNT):
        sizes = responsibilities.sum(1) + 1e-9
        means = responsibilities @ z / sizes[:, None]
        centered = z - means[:, None]
        scatter = (responsibilities[:, :, None] * centered).mT @ centered
        factors = torch.linalg.cholesky(scatter / sizes[:, None, None] + ridge)
        whitened = torch.linalg.solve_triangular(factors, centered.mT, upper=False)
        log_scales = sizes.log() - factors.diagonal(dim1=1, dim2=2).log().sum(1)
        responsibilities = (log_scales[:, None] - whitened.square().sum(1) / 2).softmax(0)
    return LatentMixture((sizes / len(z)).float(), means.float(), factors.float())


def _assign_to_seeds(z: Tensor, seed_count: int) -> Tensor:
    """The index of each row's nearest k-means++ seed."""
    generator = torch.Generator().manual_seed(0)
    nearest = torch.ones(len(z), dtype=z.dtype)
    distances = []
    for _ in range(seed_count):
        seed = z[torch.multinomial(nearest + 1e-30, 1, generator=generator)]
        distances.append((z - seed).square().sum(1))
        nearest = torch.stack(distances).amin(0)
    return torch.stack(distances).argmin(0)
