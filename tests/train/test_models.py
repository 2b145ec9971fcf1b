import copy

import numpy as np
import pytest
import torch
from scipy import linalg, stats
from sklearn.datasets import load_wine
from sklearn.neighbors import KernelDensity
from torch import nn
from torch.distributions import Bernoulli, Normal, kl_divergence
from torch.utils.data import TensorDataset

import cwkernels
from cwkernels.train import (
    DIVERGENCES,
    Autoencoder,
    Config,
    divergence,
    evaluate,
    frechet_distance,
    load,
    parzen_log_likelihood,
)
from cwkernels.train.checkpoint import read_metrics
from cwkernels.train.config import MODELS, STATISTICS
from cwkernels.train.models.cwae import compute_normality_index
from cwkernels.train.ranks import Ranks


def create_objective(model):
    return model.family.objective(model, Ranks(torch.device("cpu")))


def test_cwae_has_normal_latents_where_a_plain_autoencoder_does_not(train):
    plain, regularized = (
        read_metrics(train(model, "digits", epochs=50, hidden=None, batch_size=128, latent=4).folder)[-1]
        for model in ("ae", "cwae")
    )
    assert regularized["distance_ratio"] < 3 and plain["distance_ratio"] > 10
    assert regularized["held_out_reconstruction"] < 2  # answering with the mean image gives 4.7


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("log_index", [True, False])
def test_the_default_weight_lowers_every_statistic(train, table, statistic, log_index):
    settings = {
        "statistic": statistic,
        "log_index": log_index,
        "batch_size": 90,
        "epochs": 50,
        "learning_rate": 0.01,
    }
    unpenalized, penalized = (
        read_metrics(train("cwae", table, weight=w, **settings).folder)[-1] for w in (0, None)
    )
    assert penalized["index"] < 0.75 * unpenalized["index"]


@pytest.mark.parametrize(("columns", "weight"), [(5, 0.1), (60, 0.3)])
def test_the_default_vae_weight_follows_the_variance_up_to_a_limit(train, columns, weight):
    assert train("vae", torch.randn(40, columns), epochs=1).config.weight == weight


def test_the_default_statistic_follows_the_latent_size(train, images):
    assert [train("cwae", images, latent=d).config.statistic for d in (19, 20)] == ["cw", "ni_cw"]


def test_mardia_penalty():
    z = torch.randn(30, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    expected = (z @ z.T).pow(3).mean() + (z.square().sum(1).square().mean() - 15).abs()
    torch.testing.assert_close(compute_normality_index("mardia", z), expected)


def test_cwae_loss(train, images):
    model, x = train("cwae", images, weight=3), images / 255
    z = model.encode(x)
    expected = (model.decode(z) - x).square().sum() / len(x) + 3 * cwkernels.cw_distance(z).log()
    assert create_objective(model).step(x, 0)["loss"] == pytest.approx(float(expected), abs=1e-4)


def test_vae_terms_match_torch_distributions(train, images):
    objective = create_objective(train("vae", images, likelihood="bernoulli", weight=2))
    code, p = torch.randn(6, 16), torch.rand(6, 1, 8, 8).clamp(0.01, 0.99)
    posterior, x = Normal(code[:, :8], (code[:, 8:] / 2).exp()), p.bernoulli()
    torch.testing.assert_close(
        objective.penalty_weight * objective.penalty(code)[0],
        2 * kl_divergence(posterior, Normal(0, 1)).sum() / 6,
    )
    torch.testing.assert_close(objective.compute_error(p, x), -Bernoulli(p).log_prob(x).sum() / 6)
    torch.manual_seed(0)
    draws = objective.sample_latents(code[:1].expand(2000, -1))[:, 0]
    assert stats.kstest(posterior.cdf(draws[:, None, None])[:, 0, 0], "uniform").pvalue > 0.001


def test_bernoulli_is_refused_outside_the_unit_range(train, table, tmp_path):
    with pytest.raises(ValueError, match=r"Bernoulli.*\[0, 1\]"):
        train("vae", table, likelihood="bernoulli")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", DIVERGENCES)
def test_every_divergence_moves_the_generator_to_the_data(train, name):
    data = np.random.default_rng(0).normal(3, 0.5, 600)
    generator = nn.Linear(1, 1)
    generator.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.ones(1)})  # 1 deviation too high
    settings = {"batch_size": 128, "epochs": 80, "learning_rate": 0.008, "critic_learning_rate": 0.008}
    model = train(
        "fgan",
        data,
        divergence=name,
        latent=1,
        decoder=generator,
        critic_hidden=(16,),
        schedule="cosine",
        **settings,
    )
    assert float(model.sample(5000).mean()) == pytest.approx(3, abs=0.15)


def test_a_default_fgan_covers_a_table(train):
    wine = load_wine().data
    model = train("fgan", wine, epochs=200, hidden=None, batch_size=128)
    samples = model.decode(
        model.sample_prior(2000)
    ).numpy()  # `sample` matches the marginals by construction.
    assert (np.abs(samples.mean(0) - wine.mean(0)) / wine.std(0)).mean() < 0.4
    assert (samples.std(0) / wine.std(0)).mean() == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("trick", [True, False])
def test_a_single_step_takes_both_gradients_at_one_point(train, table, trick):
    model, x = (
        train("fgan", table, divergence="kl", generator_trick=trick, clip=0, gradient_penalty=0),
        torch.randn(16, 5),
    )
    before, kl = copy.deepcopy(model), divergence("kl")
    torch.manual_seed(1)
    logged = create_objective(model).step(x, 0)

    torch.manual_seed(1)
    v_real, v_fake = before.critic(x), before.critic(before.decoder(before.sample_prior(16)))
    bound = kl.bound(v_real, v_fake)
    for network_name, loss in (("critic", -bound), ("decoder", -v_fake.mean() if trick else bound)):
        expected = torch.autograd.grad(loss, getattr(before, network_name).parameters(), retain_graph=True)
        torch.testing.assert_close(
            [p.grad for p in getattr(model, network_name).parameters()], list(expected)
        )
    assert logged["real_rate"] == (v_real > 1).float().mean()
    assert logged["fake_rate"] == (v_fake <= 1).float().mean()


def test_alternating_updates_count_their_steps(train, table):
    model = train("fgan", table, updates="alternating", critic_steps=3, epochs=3)  # 5 steps an epoch
    optimizer_states = torch.load(model.folder / "checkpoint.pt")["optimisers"]
    assert {name: state["state"][0]["step"] for name, state in optimizer_states.items()} == {
        "critic": 15,
        "generator": 5,
    }


@pytest.mark.parametrize("name", MODELS)
def test_a_table_comes_back_in_its_own_units(train, table, name):
    table[:, 4] += 1e9  # float32 cannot tell these values apart
    model = load(train(name, table, batch_size=128, epochs=5).folder)
    samples = model.sample(500).numpy()
    assert (samples[:, 3] == 7.1).all()
    assert (np.abs(samples.mean(0) - table.mean(0)) < 4).all() and samples[:, 4].std() > 0.01


def test_an_autoencoder_reconstructs_a_table(train, table):
    model = train("ae", table, hidden=(64,), epochs=60, learning_rate=0.01)
    assert (model.decode(model.encode(table)) - torch.tensor(table)).abs().mean() < 0.3


@pytest.mark.parametrize(
    ("name", "shape"), [("cwae", (3, 96, 96)), ("vae", (1, 28, 28)), ("fgan", (3, 45, 31))]
)
def test_convolutional_networks_fit_any_size(train, name, shape):
    samples = train(name, torch.rand(12, *shape), network="conv", channels=2, epochs=1).sample(3)
    assert samples.shape == (3, *shape) and samples.min() >= 0 and samples.max() <= 1


@pytest.mark.parametrize("name", ["vae", "fgan"])
def test_bfloat16_changes_the_rounding_only(train, images, name):
    full, half = (train(name, images, bfloat16=on, latent=4).decode(torch.ones(1, 4)) for on in (False, True))
    assert 0 < (full - half).abs().max() < 0.02


def test_a_compiled_run_matches_and_loads(train, table):
    eager, compiled = (train("fgan", table, compile=on, critic_hidden=(8,)) for on in (False, True))
    states = load(compiled.folder).state_dict(), eager.state_dict()
    # A bias before batch norm has no gradient but rounding error, which Adam scales up to a random walk.
    for index, layer in enumerate(eager.decoder):
        if isinstance(layer, torch.nn.BatchNorm1d):
            for state in states:
                del state[f"decoder.{index - 1}.bias"], state[f"decoder.{index}.running_mean"]
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)


def test_custom_networks_a_dataset_and_an_objective(train, table):
    class Shrinking(Autoencoder):
        def penalty(self, code):
            size = code.square().mean()
            return 100 * size, {"size": size}

    def networks():
        return {"encoder": nn.Linear(5, 3), "decoder": nn.Linear(3, 5)}

    data = TensorDataset(torch.tensor(table), torch.zeros(100))
    model = train("ae", data, objective=Shrinking, epochs=20, learning_rate=0.02, **networks())
    assert model.latent == 3 and read_metrics(model.folder)[-1]["size"] < 0.02
    assert torch.equal(load(model.folder, **networks()).encode(table), model.encode(table))
    with pytest.raises(ValueError, match=r"decoder=.*encoder="):
        load(model.folder)
    with pytest.raises(ValueError, match=r"decoder turns \[2, 3\] into \[2, 1\]"):
        train("ae", data, encoder=nn.Linear(5, 3), decoder=nn.Linear(3, 1))


def test_encoding_and_sampling(train, images):
    model = load(train("vae", images).folder)
    assert torch.equal(model.encode(images), model.encode((images / 255).numpy()))
    assert model.encode(images).shape == (40, 8)
    torch.manual_seed(3)
    first, second = model.sample(4), model.sample(4)
    assert torch.equal(first, model.sample(4, torch.Generator().manual_seed(3)))
    assert not torch.equal(first, second)
    with pytest.raises(ValueError, match=r"shape \[1, 8, 8\]"):
        model.encode(torch.rand(4, 64))


def test_training_and_loading_do_not_change_the_global_generator(train, images):
    state = torch.get_rng_state()
    load(train("vae", images, pictures=True).folder)
    assert torch.equal(state, torch.get_rng_state())


def test_parzen_score_matches_scikit_learn():
    samples, points = 50 + torch.randn(2, 300, 4, generator=torch.Generator().manual_seed(0))
    points = points.repeat_interleave(3, dim=0)  # equal folds, which choose one bandwidth
    score, _, width = parzen_log_likelihood(samples, points)
    lower, same, higher = (
        KernelDensity(bandwidth=width * factor).fit(samples).score(points) / 900 for factor in (0.95, 1, 1.05)
    )
    assert score == pytest.approx(same, abs=1e-4) and same > max(lower, higher)


def test_parzen_score_of_points_far_from_every_sample():
    # One sample has a closed form: the bandwidth is |x| / sqrt(D).
    score, _, width = parzen_log_likelihood(torch.zeros(1, 900), torch.full((3, 900), 50.0))
    assert width == pytest.approx(50) and score == pytest.approx(900 * stats.norm.logpdf(50, scale=50))


def test_frechet_distance_matches_the_matrix_root():
    a, b = torch.randn(300, 6).double().cumsum(1), 1 + torch.rand(200, 6).double()
    first, second = a.T.cov().numpy(), b.T.cov().numpy()
    spread = np.trace(first + second - 2 * linalg.sqrtm(first @ second).real)
    assert frechet_distance(a, b) == pytest.approx(float((a.mean(0) - b.mean(0)).square().sum()) + spread)
    assert frechet_distance(a[:3], a[:3]) == pytest.approx(0, abs=1e-12)  # singular covariances
    with pytest.raises(ValueError, match=r"\[300, 6\] and \[200, 5\]"):
        frechet_distance(a, b[:, :5])


def test_a_vae_is_also_scored_on_draws_from_its_posterior(train, table):
    # Five latents, decoded as they are: unit posterior noise adds 5 to the squared error.
    rows = np.random.default_rng(0).normal(size=(4000, 5))
    encoder, decoder = nn.Linear(5, 10, bias=False), nn.Linear(5, 5, bias=False)
    model = train("vae", table, encoder=encoder, decoder=decoder)
    nn.init.eye_(encoder.weight), nn.init.eye_(decoder.weight)
    scores = evaluate(model, rows, samples=10, points=10)
    assert scores["reconstruction"] == 0 and scores["sampled_reconstruction"] == pytest.approx(5, rel=0.05)


def test_the_critic_takes_the_datas_own_units(train, table):
    model = train("fgan", table)
    expected = model.critic(model.normalizer.normalize(torch.tensor(table)))[:, 0]
    torch.testing.assert_close(model.criticise(table), expected)
    with pytest.raises(ValueError, match="no critic"):
        train("ae", table).criticise(table)


def test_evaluation_keeps_to_the_held_out_rows(train, table):
    model = train("cwae", table)
    scores, last = evaluate(model, table, samples=100), read_metrics(model.folder)[-1]
    assert (scores["rows"], scores["reconstruction"]) == (10, last["held_out_reconstruction"])

    other = table[:50] + np.array([1, 0, 0, 0, 0])
    errors = (model.decode(model.encode(other)) - torch.tensor(other)) / model.normalizer.std
    scores = evaluate(model, other, samples=100)
    assert scores["rows"] == 50
    assert scores["reconstruction"] == pytest.approx(
        float(errors[:, [0, 1, 2, 4]].square().sum(1).mean()), rel=0.05
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"epochs": 0},
        {"latent": 10**6},
        {"learning_rate": float("nan")},
        {"statistic": "ks"},
        {"divergence": "kl"},
        {"hidden": (8, 0)},
        {"seed": 1.5},
    ],
)
def test_bad_settings_are_named(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        Config("cwae", **settings)
