"""The loss over all ranks' rows together. Run with `torchrun --standalone --nproc-per-node 2`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import cwkernels

use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
dist.init_process_group("nccl" if use_gpus else "gloo", device_id=device if use_gpus else None)

torch.manual_seed(dist.get_rank())
encoder = DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device))
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)
distance = cwkernels.CramerWoldLoss(group="world")

history = []
for _ in range(100):
    # Ranks may hold different numbers of rows, from different distributions.
    shard = torch.rand(64 + 8 * dist.get_rank(), 16, device=device) + dist.get_rank()
    loss = distance(encoder(shard))
    optimizer.zero_grad()
    loss.log().backward()
    optimizer.step()
    history.append(loss.detach())

if dist.get_rank() == 0:
    print(f"Distance of the global batch: {history[0]:.4f} -> {history[-1]:.4f}")
dist.destroy_process_group()
