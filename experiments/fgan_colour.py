"""The convolutional f-GAN on colour photographs under GAN, KL and squared Hellinger."""

from collections.abc import Sequence

import torch

from cwkernels.train import Config, read_data
from cwkernels.train.plots import save_grid

from .harness import PLAIN_FGAN, Results, Row, options, train

NAMES = ("gan", "kl", "hellinger")
SHOWN = 48


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments, images="cifar10-sample")
    source, epochs = given.images, 35
    if given.quick:
        source, epochs = torch.rand(20, 3, 32, 32, generator=torch.Generator().manual_seed(0)), 1
    save_grid(read_data(source)[1][:SHOWN], given.out / "fgan_colour_held_out.png", columns=8)

    def run(divergence: str, epochs: int) -> Row:
        history: list[Row] = []
        config = Config(
            "fgan",
            network="conv",
            divergence=divergence,
            epochs=epochs,
            batch_size=64,
            bfloat16=not given.quick,
            **PLAIN_FGAN,
        )
        model = train(config, source, on_epoch=lambda _, metrics: history.append(metrics))
        samples = model.sample(SHOWN, torch.Generator().manual_seed(0))
        save_grid(samples, given.out / f"fgan_colour_{divergence}.png", columns=8)
        return {name: history[-1][name] for name in ("bound", "real_rate", "fake_rate")}

    results = Results(given.out / "fgan_colour.csv")
    for name in NAMES:
        results.measure(run, divergence=name, epochs=epochs)


if __name__ == "__main__":
    main()
