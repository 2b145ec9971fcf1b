"""What the default settings learn on sparse images, Fashion-MNIST, sentence embeddings, MNIST and a table.

Rows with defaults=off turn off pixel centering, the linear skip, the gradient penalty and the average.
The embeddings need `transformers`.
"""

import functools
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from sklearn.decomposition import PCA
from torch import Tensor, nn

from cwkernels.train import (
    DIVERGENCES,
    Config,
    Model,
    frechet_distance,
    read_data,
    read_labels,
)

from .default_quality_data import create_numeric_table, create_spots, create_squares, embed_sentences
from .harness import PLAIN_AUTOENCODER, PLAIN_FGAN, Results, Row, options, train_and_diagnose

SAMPLE_COUNT = 4000


def train_model(model: str, data: Any, defaults: str, **settings: Any) -> tuple[Model, Row]:
    """The trained model even if the trainer reports a collapse, and whether it does."""
    if defaults == "off":
        settings |= PLAIN_FGAN if model == "fgan" else PLAIN_AUTOENCODER
    trained, has_collapsed = train_and_diagnose(Config(model, device="cpu", **settings), data)
    return trained, {"collapse_reported": int(has_collapsed)}


def sample_model(model: Model) -> Tensor:
    return model.sample(SAMPLE_COUNT, torch.Generator().manual_seed(0))


def score_autoencoder(model: Model, data: Any) -> Row:
    """Errors on rows that the model did not train on, in the networks' units."""
    rows = (*model.read_data(data), sample_model(model))
    normalizer = model.normalizer
    training, test, samples = (normalizer.convert_to_float(normalizer.normalize(x)) for x in rows)
    with torch.no_grad():
        reconstructions = model.decoder(model.encoder(test)[:, : model.latent])
    training, test = training[:10_000].flatten(1), test.flatten(1)
    pca = PCA(model.latent, random_state=0).fit(training)
    predictions = {
        "error": reconstructions.flatten(1),
        "mean_error": training.mean(0),
        "pca_error": torch.as_tensor(pca.inverse_transform(pca.transform(test))),
    }
    scores = {name: float((x - test).square().sum(1).mean()) for name, x in predictions.items()}
    return scores | {"sample_variance_ratio": float(samples.var(0).sum() / training.var(0).sum())}


def train_feature_extractor(source: str) -> nn.Module:
    """The 64 hidden features of a 784-256-64-10 classifier after 1,200 steps."""
    images, labels = read_data(source)[0], read_labels(source)
    torch.manual_seed(0)
    body = nn.Sequential(
        nn.Flatten(), nn.Linear(images[0].numel(), 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU()
    )
    classifier = nn.Sequential(body, nn.Linear(64, 10))
    optimizer = torch.optim.Adam(classifier.parameters(), fused=True)
    for indices in torch.randint(len(images), (min(1200, len(images) // 16), 128)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(classifier(images[indices]), labels[indices]).backward()
        optimizer.step()
    return body.requires_grad_(False)


def main(arguments: Sequence[str] | None = None) -> None:
    given = options(__doc__, arguments, mnist="mnist", fashion_mnist="fashion-mnist")
    is_quick = given.quick
    loaders = {
        "squares": lambda: create_squares(20 if is_quick else 3000),
        "spots": lambda: create_spots(3000),
        "fashion_mnist": lambda: given.fashion_mnist,
        "embeddings": lambda: embed_sentences(1200),
        "mnist": lambda: "digits" if is_quick else given.mnist,
        "table": lambda: create_numeric_table(2000),
    }
    load_data = functools.cache(lambda name: loaders[name]())
    get_feature_extractor = functools.cache(train_feature_extractor)

    def run_autoencoder(data: str, model: str, defaults: str, **settings: Any) -> Row:
        trained, diagnosis = train_model(model, load_data(data), defaults, **settings)
        return score_autoencoder(trained, load_data(data)) | diagnosis

    def run_fgan(data: str, model: str, defaults: str = "on", **settings: Any) -> Row:
        training, test = read_data(load_data(data))
        samples, diagnosis = training[:SAMPLE_COUNT], {}
        if model == "fgan":
            trained, diagnosis = train_model(model, load_data(data), defaults, **settings)
            samples = sample_model(trained)
        if data == "table":
            # The reference is a large sample from the table's distribution, in standardized columns.
            reference = create_numeric_table(20_000)
            features = [x / reference.std(0) for x in (samples, reference)]
        else:
            features = [get_feature_extractor(load_data(data))(x) for x in (samples, test)]
        return {"frechet": frechet_distance(*features)} | diagnosis

    measure = Results(given.out / "default_quality.csv").measure
    if is_quick:
        measure(run_autoencoder, data="squares", model="cwae", defaults="off", epochs=1)
        for data in ("mnist", "table"):
            measure(run_fgan, data=data, model="fgan", defaults="on", epochs=1)
        return
    for model, defaults in product(("ae", "cwae", "vae"), ("on", "off")):
        measure(run_autoencoder, data="embeddings", model=model, defaults=defaults, latent=64)
        measure(run_autoencoder, data="fashion_mnist", model=model, defaults=defaults)
    for data, settings in (("mnist", {"epochs": 5}), ("table", {"epochs": 50})):
        measure(run_fgan, data=data, model="training_rows")
        for divergence in DIVERGENCES:
            measure(run_fgan, data=data, model="fgan", defaults="on", divergence=divergence, **settings)
    for divergence in ("gan", "total_variation"):
        measure(run_fgan, data="table", model="fgan", defaults="off", divergence=divergence, epochs=50)
    for data, network in (("squares", "mlp"), ("spots", "mlp"), ("squares", "conv")):
        for model in ("ae", "cwae"):
            measure(run_autoencoder, data=data, model=model, defaults="on", network=network, epochs=25)
        if network == "mlp":
            measure(run_autoencoder, data=data, model="cwae", defaults="off", network=network, epochs=25)


if __name__ == "__main__":
    main()
