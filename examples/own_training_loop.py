"""The loss in your own training loop, under autocast and torch.compile."""

import argparse

import torch
from torch import Tensor, nn

import cwkernels

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
steps = parser.parse_args().steps

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
data = (torch.rand(4096, 24) @ torch.randn(24, 48)).tanh().to(device)
encoder = nn.Sequential(nn.Linear(48, 128), nn.ReLU(), nn.Linear(128, 24)).to(device)
decoder = nn.Sequential(nn.Linear(24, 128), nn.ReLU(), nn.Linear(128, 48)).to(device)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=3e-3)


@torch.compile(fullgraph=True)
def objective(batch: Tensor) -> Tensor:
    with torch.autocast(device, torch.bfloat16):
        latents = encoder(batch)
        reconstruction = (decoder(latents) - batch).square().sum(1).mean()
        # The latents are bfloat16, and the index comes back in float32 at full accuracy.
        return reconstruction + cwkernels.ni_cw(latents).log()


before = cwkernels.ni_cw(encoder(data)).item()
for _ in range(steps):
    optimizer.zero_grad()
    objective(data[torch.randint(len(data), (256,))]).backward()
    optimizer.step()
print(f"NI_CW of the latents: {before:.4f} -> {cwkernels.ni_cw(encoder(data)).item():.4f}")
