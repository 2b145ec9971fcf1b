"""The commands. A function's docstring is its help text."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cwkernels

from .. import train as trainer
from ..train import Config, Reading
from ..train.checkpoint import read_metrics
from ..train.data import read_samples
from ..train.data.export import write_csv
from .output import OutputFile, print_values, write_array

MAX_GRID_IMAGE_COUNT = 10_000


def pop_read_options(options: dict[str, Any], defaults: Reading | None = None) -> Reading:
    values = {field.name: options.pop(field.name) for field in fields(Reading) if field.name in options}
    return replace(defaults or Reading(), **values)


def train_model(
    data: str | None = None,
    out: Path | None = None,
    resume: bool = False,
    quiet: bool = False,
    **options: Any,
) -> None:
    """Train a model, and write its checkpoint, metrics and plots to a run directory."""
    if not resume:
        read_options = pop_read_options(options)
        source = "builtin:digits" if data is None else data
        model = trainer.fit(Config(**options), source, out=out, reading=read_options, progress=not quiet)
    elif out is None:
        raise ValueError("--resume needs the run's directory: pass --out RUN")
    else:
        model = trainer.resume(out, data, progress=not quiet, **options)
    if os.environ.get("RANK", "0") == "0":
        for last in read_metrics(model.folder)[-1:]:
            print_values({name: value for name, value in last.items() if name != "seconds"}, as_json=False)
        plot_names = ", ".join(sorted(path.name for path in model.folder.glob("*.png")))
        print(f"The run is in {model.folder}, with the plots {plot_names}")


def write_samples(
    run: Path,
    out: Path | None = None,
    count: int = 100,
    seed: int = 0,
    force: bool = False,
    best: bool = False,
) -> None:
    """Generate samples from a run, as a PNG grid, a CSV table or an array."""
    model = trainer.load(run, best=best)
    if model.normalizer.is_image:
        suffixes = (".png", ".npy")
    elif model.normalizer.layout.category_counts or model.normalizer.layout.missing_indicators:
        suffixes = (".csv", ".npy")
    else:
        suffixes = (".npy", ".csv")
    if count < 1:
        raise ValueError(f"--count must be at least 1, not {count}")
    model.normalizer.check_sample_count(count)
    output = OutputFile.from_options(out, run / f"drawn{suffixes[0]}", suffixes, force)
    is_grid = output.path.suffix.lower() == ".png"
    if is_grid and count > MAX_GRID_IMAGE_COUNT:
        raise ValueError(
            f"a grid holds at most {MAX_GRID_IMAGE_COUNT:,} images: lower --count, or pass --out FILE.npy"
        )
    samples = model.sample(count, torch.Generator().manual_seed(seed))
    with output.open_writer() as file:
        if is_grid:
            from ..train.plots import save_grid

            save_grid(samples, file)
        elif output.path.suffix.lower() == ".csv":
            write_csv(samples, model.normalizer, file, model.dataset_source.read_options)
        else:
            write_array(file, samples.numpy())
    print(f"Wrote {count:,} samples to {output.path}")


def write_latents(
    run: Path, data: str, out: Path | None = None, force: bool = False, best: bool = False, **options: Any
) -> None:
    """Write the latents of some data as an array, a row for each sample in the data's order."""
    model = trainer.load(run, best=best)
    output = OutputFile.from_options(out, run / "latents.npy", (".npy",), force)
    samples = read_samples(
        data, pop_read_options(options, model.dataset_source.read_options), model.normalizer
    )
    latents = model.encode(samples.values).numpy()
    if samples.empty_rows:
        # A row of NaN for each row of empty cells keeps the output aligned with the file.
        positions = np.array(samples.empty_rows) - np.arange(len(samples.empty_rows))
        latents = np.insert(latents, positions, np.nan, axis=0)
    with output.open_writer() as file:
        write_array(file, latents)
    print(f"Wrote latents of shape {list(latents.shape)} to {output.path}")


def evaluate_run(run: Path, as_json: bool = False, best: bool = False, **options: Any) -> None:
    """Score a run on its test or held-out split: reconstruction, normality of the latents, sample quality."""
    model = trainer.load(run, best=best)
    model.dataset_source = replace(
        model.dataset_source, read_options=pop_read_options(options, model.dataset_source.read_options)
    )
    print_values(trainer.evaluate(model, **options), as_json)


def print_build_info(as_json: bool = False) -> None:
    """Show the versions, instruction sets and CUDA architectures of this build."""
    print_values(
        {"version": cwkernels.__version__, "torch": torch.__version__, **cwkernels.build_info()}, as_json
    )
