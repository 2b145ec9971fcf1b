"""Two-dimensional latents under the exact Cramér–Wold distance, NI_CW and a VAE."""

from collections.abc import Sequence
from dataclasses import replace

from cwkernels.train import Config, evaluate, read_data, read_labels

from .figures import cloud, panels
from .harness import PLAIN_AUTOENCODER, Results, Row, options, train

MODELS = {
    "cw": Config("cwae", statistic="cw"),
    "ni_cw": Config("cwae", statistic="ni_cw_asymptotic"),
    "vae": Config("vae"),
}
SHOWN = 4000


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments, mnist="mnist")
    source, epochs = ("digits", 2) if given.quick else (given.mnist, 5)
    images, labels = read_data(source)[0][:SHOWN], read_labels(source)[:SHOWN]

    def run(model: str, epochs: int) -> Row:
        config = replace(MODELS[model], latent=2, epochs=epochs, validate_on_test=True, **PLAIN_AUTOENCODER)
        trained = train(config, source)
        z = trained.encode(images)
        with panels(given.out / f"latent_cloud_{model}.png", 1, 1, (3.4, 3.4)) as axes:
            cloud(axes[0, 0], z, c=labels, cmap="tab10", s=4)
        scores = evaluate(trained, samples=100, points=100)
        return {
            "weight": trained.config.weight,
            "reconstruction": scores["reconstruction"],
            "distance_ratio": scores["distance_ratio"],
            "kurtosis_ratio": scores["mardia_kurtosis"] / scores["mardia_kurtosis_null_mean"],
            "farthest": float(z.norm(dim=1).max()),
        }

    results = Results(given.out / "latent_clouds.csv")
    for model in MODELS:
        results.measure(run, model=model, epochs=epochs)


if __name__ == "__main__":
    main()
