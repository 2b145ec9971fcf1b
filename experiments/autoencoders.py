"""Reconstruction against latent normality for AE, CWAE and VAE, over a sweep of the penalty's weight."""

import functools
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import numpy as np
import torch

from cwkernels.train import Config, evaluate

from .classifier import Classifier
from .figures import panels
from .harness import PLAIN_AUTOENCODER, Results, Row, options, train

CWAE_WEIGHTS_PER_LATENT = (0.1, 0.3, 1.0)
VAE_WEIGHTS = (0.1, 0.3, 1.0)
SCORES = ("reconstruction", "sampled_reconstruction", "distance_ratio", "parzen_log_likelihood")

CURVES = {
    "AE": ("ae", "reconstruction", "ks"),
    "VAE, decoding the mean": ("vae", "reconstruction", "C1o-"),
    "VAE, decoding a draw": ("vae", "sampled_reconstruction", "C1.:"),
    "CWAE, exact": ("cwae cw", "reconstruction", "C0o-"),
    "CWAE, NI_CW": ("cwae ni_cw", "reconstruction", "C2o-"),
}


def sweep(latent: int) -> Iterator[tuple[str, float]]:
    yield "ae", 0
    yield from (("vae", weight) for weight in VAE_WEIGHTS)
    for statistic in ("cw", "ni_cw") if latent >= 20 else ("cw",):
        yield from ((f"cwae {statistic}", round(share * latent, 3)) for share in CWAE_WEIGHTS_PER_LATENT)


def over_seeds(rows: list[Row], score: str, **settings: object) -> np.ndarray:
    """[weights, seeds] for the rows with these settings."""
    rows = [row for row in rows if settings.items() <= row.items() and score in row]
    weights = sorted({row["weight"] for row in rows})
    return np.array([[row[score] for row in rows if row["weight"] == weight] for weight in weights])


def draw(path: Path, rows: list[Row]) -> None:
    """Means over the seeds, joined in the order of their weights, with bars over the seeds' range."""
    cells = list(dict.fromkeys((row["data"], row["latent"]) for row in rows))
    with panels(path, 2, len(cells), (3, 3)) as axes:
        for (data, latent), column in zip(cells, axes.T, strict=True):
            for ax, score in zip(column, ("distance_ratio", "frechet"), strict=True):
                for label, (model, error, style) in CURVES.items():
                    x, y = (
                        over_seeds(rows, s, data=data, latent=latent, model=model) for s in (error, score)
                    )
                    if x.size:
                        bars = [abs(np.array([v.min(1), v.max(1)]) - v.mean(1)) for v in (y, x)]
                        ax.errorbar(x.mean(1), y.mean(1), *bars, style, label=label, ms=4, elinewidth=0.7)
                ax.set(xlabel="reconstruction", ylabel=score.replace("_", " "), yscale="log")
            column[0].set_title(f"{data}, {latent} latents")
        axes[0, -1].legend(fontsize=8)


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments, mnist="mnist", fashion_mnist="fashion-mnist")
    sources = {"MNIST": given.mnist, "Fashion-MNIST": given.fashion_mnist}
    latents, seeds, epochs, samples = [8, 20], [0, 1, 2], 5, 5000
    if given.quick:
        sources, latents, seeds, epochs, samples = {"digits": "digits"}, [20], [0], 1, 200
    classifier = functools.cache(Classifier)

    def run(data: str, latent: int, model: str, weight: float, seed: int, epochs: int) -> Row:
        kind, _, statistic = model.partition(" ")
        config = Config(
            kind,
            latent=latent,
            weight=weight or None,
            statistic=statistic or None,
            seed=seed,
            epochs=epochs,
            validate_on_test=True,
            **PLAIN_AUTOENCODER,
        )
        trained = train(config, sources[data])
        scores = evaluate(trained, samples=samples, points=1000)
        drawn = trained.sample(samples, torch.Generator().manual_seed(0))
        frechet = classifier(sources[data]).frechet(drawn)
        return {name: scores[name] for name in SCORES if name in scores} | {"frechet": frechet}

    results = Results(given.out / "autoencoders.csv")
    for seed, data, latent in product(seeds, sources, latents):
        for model, weight in sweep(latent):
            results.measure(
                run, data=data, latent=latent, model=model, weight=weight, seed=seed, epochs=epochs
            )
    draw(given.out / "autoencoders.png", results.rows)

    def calibrate(data: str, samples: int) -> Row:
        judge = classifier(sources[data])
        return {
            "accuracy": judge.accuracy,
            "frechet_of_training_images": judge.frechet(judge.train_images[:samples]),
        }

    calibration = Results(given.out / "classifier.csv")
    for data in sources:
        calibration.measure(calibrate, data=data, samples=samples)


if __name__ == "__main__":
    main()
