"""f-GAN on MNIST with the paper's networks: Parzen log-likelihoods and samples, beside a VAE's."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from cwkernels.train import Config, parzen_log_likelihood, read_data
from cwkernels.train.plots import save_grid

from .harness import PLAIN_AUTOENCODER, PLAIN_FGAN, Results, Row, options, train

NAMES = ["gan", "kl", "reverse_kl", "pearson", "neyman", "hellinger", "jeffrey", "js"]
# Five times the paper's learning rate, at which a run this short ends before any digit appears.
FGAN = Config("fgan", hidden=(1200, 1200), prior="uniform", learning_rate=1e-3, **PLAIN_FGAN)
VAE = Config("vae", latent=20, likelihood="bernoulli", **PLAIN_AUTOENCODER)


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments, mnist="mnist")
    source, names, epochs, count = given.mnist, NAMES, 4, 16_000
    if given.quick:
        source, names, epochs, count = "digits", ["kl"], 1, 200
    train_images, test_images = read_data(source)

    def run(model: str, epochs: int) -> Row:
        if model == "training_set":
            samples = train_images[:count]
        else:
            config = VAE if model == "vae" else replace(FGAN, divergence=model, bfloat16=not given.quick)
            trained = train(replace(config, epochs=epochs, validate_on_test=True), source)
            samples = trained.sample(count, torch.Generator().manual_seed(0))
        save_grid(samples[:25], given.out / f"fgan_mnist_{model}.png")
        scores = parzen_log_likelihood(samples, test_images[:2000])
        return dict(zip(("parzen_log_likelihood", "standard_error", "bandwidth"), scores, strict=True))

    results = Results(given.out / "fgan_mnist.csv")
    for model in (*names, "vae", "training_set"):
        results.measure(run, model=model, epochs=epochs)


if __name__ == "__main__":
    main()
