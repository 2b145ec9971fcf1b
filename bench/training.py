"""Times an epoch of the default AE and CWAE on Fashion-MNIST, and of the same CWAE as a plain script.

    python -m bench.training [--data NAME|PATH] [--quick]

It writes bench/results/training.json. `--quick` only checks that the script runs.
"""

import argparse
import json
import statistics
import tempfile
import time
from itertools import pairwise
from operator import truediv
from pathlib import Path
from typing import Any

import torch
from cw_torch.metric import cw_normality
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.machine import describe_machine
from cwkernels import silverman_gamma
from cwkernels.train import Config, fit, read_data

RESULTS = Path(__file__).parent / "results" / "training.json"


def time_trainer_epoch(model_name: str, data: str) -> float:
    """The second epoch, with its held-out scores and checkpoints."""
    end_times: list[float] = []
    # With `validate_on_test` the trainer takes as many steps as the baseline.
    config = Config(model_name, epochs=2, device="cpu", validate_on_test=True)
    with tempfile.TemporaryDirectory() as directory:
        fit(
            config,
            data,
            out=directory,
            on_epoch=lambda *_: end_times.append(time.perf_counter()),
            progress=False,
            pictures=False,
        )
    return end_times[1] - end_times[0]


def create_mlp(*sizes: int) -> nn.Sequential:
    return nn.Sequential(*(m for pair in pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU())))[:-1]


def time_baseline_epoch(images: torch.Tensor) -> float:
    """The second epoch with a DataLoader, default Adam and cw-torch, without scores or checkpoints."""
    pixel_count = images.shape[1]
    encoder, decoder = create_mlp(pixel_count, 200, 200, 200, 8), create_mlp(8, 200, 200, 200, pixel_count)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)
    loader = DataLoader(TensorDataset(images), batch_size=128, shuffle=True, drop_last=True)
    gamma = torch.tensor(silverman_gamma(128))
    for _ in range(2):
        start = time.perf_counter()
        for (x,) in loader:
            z = encoder(x)
            error = nn.functional.mse_loss(decoder(z).sigmoid(), x, reduction="sum") / len(x)
            loss = error + cw_normality(z, gamma).log()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return time.perf_counter() - start


def measure_epochs(data: str, round_count: int) -> dict[str, Any]:
    images = read_data(data)[0].flatten(1)
    seconds: dict[str, list[float]] = {"ae": [], "cwae": [], "baseline": []}
    for _ in range(round_count):  # Interleaved, so that a change in the machine's load affects all three.
        seconds["ae"].append(time_trainer_epoch("ae", data))
        seconds["cwae"].append(time_trainer_epoch("cwae", data))
        seconds["baseline"].append(time_baseline_epoch(images))
    return {
        "machine": describe_machine(),
        "seconds": {name: [round(value, 3) for value in values] for name, values in seconds.items()},
        "median": {name: statistics.median(values) for name, values in seconds.items()},
        "cwae_over_ae": statistics.median(map(truediv, seconds["cwae"], seconds["ae"])),
        "baseline_over_cwae": statistics.median(map(truediv, seconds["baseline"], seconds["cwae"])),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    result = measure_epochs("builtin:digits", 1) if arguments.quick else measure_epochs(arguments.data, 7)
    text = json.dumps(result, indent=2)
    print(text)
    if not arguments.quick:
        RESULTS.write_text(text + "\n")


if __name__ == "__main__":
    main()
