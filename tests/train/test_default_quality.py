"""The default settings learn, and a run that collapses or diverges raises."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn

from cwkernels.train import CollapseError, Config, frechet_distance, load, resume
from cwkernels.train.checkpoint import read_metrics
from experiments.default_quality_data import create_numeric_table, create_spots, create_squares


def compute_error_ratio(model, data):
    """The held-out error over that of the mean training sample."""
    training, held_out = model.read_data(data)
    return float(
        (model(held_out).detach() - held_out).square().sum() / (training.mean(0) - held_out).square().sum()
    )


def create_embeddings(row_count, feature_count):
    """Normal rows whose spectrum decays slowly, as that of sentence embeddings does."""
    rotation = torch.linalg.qr(torch.randn(feature_count, feature_count)).Q
    return torch.randn(row_count, feature_count) * torch.arange(1, feature_count + 1) ** -0.6 @ rotation


@pytest.mark.parametrize(
    ("name", "create_images"),
    [
        ("ae", create_squares),
        ("cwae", create_spots),
        ("cwae", lambda *size: 0.5 + create_squares(*size) / 200),
    ],
    ids=["squares", "spots", "low contrast"],
)
def test_an_autoencoder_learns_sparse_images(train, name, create_images):
    images = create_images(600, 16)
    model = train(name, images, hidden=(100, 100), batch_size=32, epochs=25)
    assert compute_error_ratio(model, images) < 0.3
    samples = model.sample(50)
    assert samples.min() >= 0 and samples.max() <= 1


def test_a_convolutional_autoencoder_learns_sparse_images(train):
    images = create_squares(400, 28)
    model = train("cwae", images, network="conv", channels=8, latent=16, batch_size=8, epochs=6)
    assert compute_error_ratio(model, images) < 0.3


def test_a_saturated_sigmoid_is_reported_with_the_option_that_avoids_it(cli):
    np.save("squares.npy", create_squares(300, 24))
    arguments = ["train", "ae", "--data", "squares.npy", "--batch-size", 8, "--epochs", 7, "--quiet"]
    arguments += ["--hidden", 64, 64, "--learning-rate", 0.005]
    assert "collapsed" in (error := cli(*arguments, "--no-center-pixels", fails=True))
    assert "--center-pixels" in error
    cli(*arguments, "--center-pixels")


@pytest.mark.parametrize(("feature_count", "latent_dim"), [(128, 24), (40, 20)])
def test_a_wide_table_is_reconstructed_as_well_as_by_pca(train, feature_count, latent_dim):
    x = create_embeddings(500, feature_count)
    model = train("cwae", x, latent=latent_dim, hidden=None, batch_size=128, epochs=70)
    training, held_out = (model.normalizer.normalize(rows).numpy() for rows in model.read_data(x))
    pca = PCA(latent_dim).fit(training)
    pca_error = np.square(pca.inverse_transform(pca.transform(held_out)) - held_out).sum(1).mean()
    assert read_metrics(model.folder)[-1]["held_out_reconstruction"] < 1.15 * pca_error
    assert pca.explained_variance_ratio_.sum() < (model.sample(2000).var(0) / x.var(0)).mean() < 1.15


def test_a_custom_network_on_a_wide_table_gets_no_weight_decay(train):
    assert train("ae", torch.randn(30, 70), encoder=nn.Linear(70, 10)).config.weight_decay == 0


@pytest.mark.parametrize("name", ["ae", "vae"])
@pytest.mark.parametrize(
    ("shape", "settings"), [((30,), {}), ((1, 28, 28), {"network": "conv", "channels": 2})]
)
def test_a_linear_skip_starts_at_pca_even_with_more_latents_than_rows(train, name, shape, settings):
    x = torch.rand(12, *shape)
    model = load(train(name, x, latent=20, linear_skip=True, learning_rate=1e-12, **settings).folder)
    training = model.read_data(x)[0]
    torch.testing.assert_close(model(training), training, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["neyman", "total_variation"])
def test_a_critic_that_can_saturate_learns_a_table(train, name):
    table = create_numeric_table(2000)
    settings = {"hidden": (64,), "critic_hidden": (64, 64), "latent": 16, "learning_rate": 1e-3}
    samples = train("fgan", table, divergence=name, batch_size=64, epochs=15, **settings).sample(2000)
    assert frechet_distance(samples / table.std(0), table / table.std(0)) < 0.5


def test_an_fgan_generates_both_values_of_a_flag(train):
    table = torch.cat([torch.randn(1000, 2), torch.randint(2, (1000, 1))], dim=1)
    model = train("fgan", table, hidden=(32, 32), critic_hidden=(64, 64), batch_size=128, epochs=50)
    # `sample` matches the marginals by construction, so the generator is checked as well.
    for samples in (model.sample(2000), model.decode(model.sample_prior(2000))):
        assert float(samples[:, 2].mean()) == pytest.approx(0.5, abs=0.1)


def test_a_saturated_critic_is_reported(train):
    settings = {
        "hidden": (8,),
        "critic_hidden": (64, 64),
        "critic_learning_rate": 0.1,
        "batch_size": 64,
        "epochs": 8,
    }
    with pytest.raises(CollapseError, match=r"critic is saturated.*gradient_penalty \(--gradient-penalty\)"):
        train(
            "fgan", create_numeric_table(2000), divergence="total_variation", gradient_penalty=0, **settings
        )


@pytest.mark.parametrize(("scale", "symptom"), [(0, "generator collapsed"), (100, "diverged")])
def test_a_constant_or_diverged_generator_is_reported(train, scale, symptom):
    generator = nn.Linear(1, 1)
    nn.init.constant_(generator.weight, scale)
    settings = {"latent": 1, "critic_hidden": (4,), "learning_rate": 1e-6, "gradient_penalty": 0}
    with pytest.raises(CollapseError, match=symptom):
        train("fgan", torch.randn(2000), decoder=generator, **settings)


@pytest.mark.parametrize("epochs", [1, 15])
def test_a_diverged_autoencoder_is_reported_also_on_resuming(train, epochs):
    table, settings = create_numeric_table(2000), {"hidden": None, "batch_size": 128, "out": "run"}
    with pytest.raises(CollapseError, match=r"diverged.*learning_rate \(--learning-rate\) below 0.5"):
        train("cwae", table, learning_rate=0.5, epochs=epochs, **settings)
    assert load("run").epoch == epochs
    with pytest.raises(CollapseError):
        resume("run", table, progress=False, pictures=False)


def test_a_posterior_collapse_names_the_weight(train):
    with pytest.raises(CollapseError, match=r"weight \(--weight\) below 1000"):
        train("vae", torch.randn(2000, 3), weight=1000, learning_rate=0.02)


def test_constant_images_are_no_collapse(train):
    model = train("cwae", torch.full((450, 1, 2, 2), 0.25), batch_size=2, epochs=1)
    torch.testing.assert_close(model.sample(3), torch.full((3, 1, 2, 2), 0.25), atol=1e-5, rtol=0)


def test_options_of_other_models_are_refused():
    for name, settings in (("ae", {"gamma": 1}), ("vae", {"ema_decay": 0}), ("fgan", {"linear_skip": True})):
        with pytest.raises(ValueError, match=f"{next(iter(settings))} is for"):
            Config(name, **settings)
    with pytest.raises(ValueError, match=r"gamma.*not bhep"):
        Config("cwae", statistic="bhep", gamma=1)
