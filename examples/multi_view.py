"""A self-supervised regularizer on [views, N, D]: LeJEPA's SIGReg in closed form, with no random slices."""

import torch
from torch import Tensor, nn

import cwkernels


def compute_sigreg(embeddings: Tensor) -> Tensor:
    """Returns the mean over the views."""
    return cwkernels.sigreg(embeddings).mean()


def make_noisy_views(batch: Tensor) -> Tensor:
    return batch + 0.05 * torch.randn(4, *batch.shape)


torch.manual_seed(0)
data = torch.rand(4096, 32)
encoder = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 16))
optimizer = torch.optim.Adam(encoder.parameters(), lr=3e-3)

before = compute_sigreg(encoder(make_noisy_views(data[:256]))).item()
for _ in range(300):
    embeddings = encoder(make_noisy_views(data[torch.randint(len(data), (256,))]))
    # Alone, agreement between views is best when every embedding is the same point.
    disagreement = (embeddings - embeddings.mean(0)).square().mean()
    optimizer.zero_grad()
    (0.95 * disagreement + 0.05 * compute_sigreg(embeddings)).backward()
    optimizer.step()
print(f"SIGReg: {before:.2f} -> {compute_sigreg(encoder(make_noisy_views(data[:256]))).item():.2f}")
