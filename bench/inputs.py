"""The shapes of the `ni_cw` benchmark, and data that fails the kernels' accuracy checks."""

import torch
from torch import Tensor, nn

import cwkernels

ALIGNED_SHAPES = [(64, 2), (128, 8), (256, 64), (1024, 8), (1024, 64), (4096, 8), (4096, 64), (4096, 256),
                  (2048, 1024), (16384, 64), (65536, 16), (64, 1024)]  # fmt: skip
RAGGED_SHAPES = [(100, 20), (150, 500), (333, 13), (777, 100), (1500, 3), (3001, 37), (5000, 200), (9001, 77),
                 (12345, 5), (90, 3000)]  # fmt: skip
SHAPES = sorted(ALIGNED_SHAPES + RAGGED_SHAPES)


def draw_clusters(row_count: int, dim: int, cluster_count: int = 10, std: float = 0.1) -> Tensor:
    centers = 3 * torch.randn(cluster_count, dim)
    return centers[torch.randint(cluster_count, (row_count,))] + std * torch.randn(row_count, dim)


def draw_low_rank(row_count: int, dim: int) -> Tensor:
    return torch.randn(row_count, 2) @ torch.randn(2, dim)


def draw_repeated_rows(row_count: int, dim: int) -> Tensor:
    return draw_clusters(row_count, dim, cluster_count=4, std=0)


def draw_heavy_tails(row_count: int, dim: int) -> Tensor:
    """Returns rows from the multivariate Cauchy distribution."""
    return torch.randn(row_count, dim) / torch.randn(row_count, 1)


def train_digit_latents(dim: int, loss_weight: float, step_count: int) -> Tensor:
    """Returns the 1,797 latents of an autoencoder of scikit-learn's digits, with NI_CW at `loss_weight`."""
    from sklearn.datasets import load_digits

    digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    encoder = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, dim))
    decoder = nn.Sequential(nn.Linear(dim, 200), nn.ReLU(), nn.Linear(200, 64), nn.Sigmoid())
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    for _ in range(step_count):
        batch = digits[torch.randint(len(digits), (128,))]
        latents = encoder(batch)
        penalty = cwkernels.ni_cw(latents, profile="asymptotic").log()
        optimizer.zero_grad()
        ((decoder(latents) - batch).square().sum(1).mean() + loss_weight * penalty).backward()
        optimizer.step()
    return encoder(digits).detach()
