"""The plots of a run. Figures are made without pyplot, so no window or global state is touched."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from PIL import Image
from torch import Tensor

from .checkpoint import read_metrics
from .data.column_statistics import subsample_rows
from .files import open_atomic_writer
from .model import Model

GRID_SIZE = 10
MAX_TICK_LABEL_COUNT = 12
MAX_PLOTTED_COLUMN_COUNT = 12


def save_grid(images: Tensor, file: str | Path | BinaryIO, columns: int | None = None) -> None:
    """Write images [N, C, H, W] in [0, 1] as one PNG, enlarged without smoothing if they are small."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    images = images if images.shape[1] == 3 else images.mean(1, keepdim=True)
    pixels = (images.detach().clamp(0, 1) * 255).round().byte().cpu().numpy()
    scale_factor = max(1, 64 // max(pixels.shape[2:]))
    pixels = pixels.repeat(scale_factor, axis=2).repeat(scale_factor, axis=3)
    pixels = np.pad(pixels, [(0, -len(pixels) % columns), (0, 0), (1, 1), (1, 1)], constant_values=128)
    _, channels, height, width = pixels.shape
    image_grid = pixels.reshape(-1, columns, channels, height, width).transpose(0, 3, 1, 4, 2)
    image_grid = image_grid.reshape(-1, columns * width, channels)
    Image.fromarray(image_grid if channels == 3 else image_grid[..., 0]).save(file, format="PNG")


def save_plots(model: Model, held_out: Tensor) -> None:
    generator = torch.Generator().manual_seed(0)
    plotted = subsample_rows(held_out, 4 * GRID_SIZE if model.normalizer.is_image else 1000)
    real = model.normalizer.denormalize(
        model.normalizer.convert_to_float(plotted), constrain=model.normalizer.is_mixed
    )
    _save_curves(model.folder)
    plot_data = model.family.compute_plot_data(model, held_out, plotted)
    reconstructions = plot_data.reconstructions
    if plot_data.latents is not None:
        _save_latent_plot(model.folder, plot_data.latents)
    pair_count = min(GRID_SIZE, len(plot_data.endpoints) // 2)
    starts, ends = plot_data.endpoints[: 2 * pair_count, None].chunk(2)
    interpolations = model.decode(starts.lerp(ends, torch.linspace(0, 1, GRID_SIZE)[:, None]).flatten(0, 1))
    if model.normalizer.is_image:
        _save_image_plots(
            model.folder,
            model.sample(GRID_SIZE * GRID_SIZE, generator),
            interpolations,
            real,
            reconstructions,
        )
    else:
        # Not `sample`, whose columns have the data's distributions however poor the model is.
        _save_table_plots(
            model,
            model.decode(model.sample_prior(2000, generator=generator)),
            interpolations,
            real,
            reconstructions,
        )


def _save_image_plots(
    run_directory: Path, samples: Tensor, interpolations: Tensor, real: Tensor, reconstructions: Tensor | None
) -> None:
    image_grids = {"samples": samples, "interpolations": interpolations}
    if reconstructions is not None:
        image_grids["reconstructions"] = torch.stack([real, reconstructions], dim=1).flatten(0, 1)
    for name, images in image_grids.items():
        with open_atomic_writer(run_directory / f"{name}.png") as file:
            save_grid(images, file, GRID_SIZE)


def _save_table_plots(
    model: Model, samples: Tensor, interpolations: Tensor, real: Tensor, reconstructions: Tensor | None
) -> None:
    names = model.normalizer.columns or [f"column {k + 1}" for k in range(real.shape[1])]
    names = list(names[:MAX_PLOTTED_COLUMN_COUNT])
    categories = [column.categories for column in model.normalizer.schema or ()] or [()] * len(names)
    with _create_subplots(model.folder / "samples.png", names) as axes:
        for k, ax in enumerate(axes):
            _plot_histograms(ax, {"held out": real[:, k], "decoded prior": samples[:, k]}, categories[k])
        axes[0].legend()
    with _create_subplots(model.folder / "interpolations.png", names) as axes:
        for k, ax in enumerate(axes):
            ax.plot(np.linspace(0, 1, GRID_SIZE), interpolations[:, k].view(-1, GRID_SIZE).T.numpy())
            ax.set_xlabel("interpolation weight")
    if reconstructions is not None:
        with _create_subplots(model.folder / "reconstructions.png", names) as axes:
            for k, ax in enumerate(axes):
                ax.scatter(real[:, k].numpy(), reconstructions[:, k].numpy(), s=6)
                diagonal = np.sort(real[:, k].numpy())
                ax.plot(diagonal, diagonal, color="black", linewidth=0.8)
                ax.set(xlabel="held out", ylabel="reconstruction")


def _plot_histograms(ax: Any, columns: dict[str, Tensor], categories: tuple[str, ...]) -> None:
    """The fraction of rows in each bin. Missing cells are in no bin."""
    finite_cells = [column[~column.isnan()].double().numpy() for column in columns.values()]
    if categories:
        edges = np.arange(len(categories) + 1) - 0.5
    else:
        cells = np.concatenate(finite_cells)
        low, high = (cells.min(), cells.max()) if len(cells) else (0, 0)
        margin = 0 if low < high else max(0.5, abs(low) / 100)
        edges = np.linspace(low - margin, high + margin, 26)
    for (label, column), cells in zip(columns.items(), finite_cells, strict=True):
        ax.stairs(np.histogram(cells, edges)[0] / len(column), edges, label=label)
    if 0 < len(categories) <= MAX_TICK_LABEL_COUNT:
        labels = [category[:12] for category in categories]
        ax.set_xticks(range(len(labels)), labels, parse_math=False, rotation=45, ha="right", fontsize=8)


def _save_curves(run_directory: Path) -> None:
    history = read_metrics(run_directory)
    if not history:
        return
    names = [name for name in history[0] if name not in ("epoch", "seconds")]
    with _create_subplots(run_directory / "curves.png", [name.replace("_", " ") for name in names]) as axes:
        for name, ax in zip(names, axes, strict=True):
            values = [line[name] for line in history]
            ax.plot([line["epoch"] for line in history], values, marker="." if len(history) < 30 else None)
            ax.set(xlabel="epoch", yscale="log" if 0 < 20 * min(values) < max(values) else "linear")


def _save_latent_plot(run_directory: Path, z: Tensor) -> None:
    normal = torch.special.ndtri((torch.arange(len(z)) + 0.5) / len(z)).numpy()
    titles = ["first two latents; 1, 2 and 3 σ", "each latent against N(0, 1)"]
    with _create_subplots(run_directory / "latents.png", titles, inches=4) as (scatter_axes, quantile_axes):
        scatter_axes.scatter(z[:, 0].numpy(), z[:, min(1, z.shape[1] - 1)].numpy(), s=6, alpha=0.6)
        for radius in (1, 2, 3):
            scatter_axes.add_patch(Circle((0, 0), radius, fill=False, linewidth=0.8))
        scatter_axes.set_aspect("equal", adjustable="datalim")
        quantile_axes.plot(normal, z[:, :64].sort(dim=0).values.numpy(), linewidth=0.8)
        quantile_axes.axline((0, 0), slope=1, color="black", linestyle="--")
        quantile_axes.set(xlabel="normal quantile", ylabel="latent quantile")


@contextmanager
def _create_subplots(path: Path, titles: list[str], inches: float = 2.8) -> Iterator[list[Any]]:
    rows = math.ceil(len(titles) / 4)
    columns = math.ceil(len(titles) / rows)
    figure = Figure(figsize=(1.15 * inches * columns, inches * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, k + 1) for k in range(len(titles))]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title[:40], parse_math=False, fontsize=10)  # A name may contain $.
    yield axes
    with open_atomic_writer(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format="png", dpi=90)
