"""The validation and test splits, the best checkpoint, and the scores of sample quality."""

import json
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import cdist, pdist
from sklearn.decomposition import PCA
from torch import nn

from cwkernels.train import (
    CollapseError,
    Config,
    Reading,
    energy_distance,
    evaluate,
    frechet_distance,
    load,
    parzen_log_likelihood,
    read_data,
    resume,
)
from cwkernels.train.checkpoint import read_metrics
from cwkernels.train.data import read_samples, read_split
from cwkernels.train.data.splits import partition_samples

NO_OUTPUT = {"progress": False, "pictures": False}


def get_row_set(rows):
    return set(map(tuple, rows.tolist()))


def compute_squared_error(model, rows):
    normalize = model.normalizer.normalize
    z = model.encoder(normalize(torch.as_tensor(rows)))
    return (model.decoder(z) - normalize(torch.as_tensor(rows))).square().sum(1).mean().item()


def resume_with_excessive_learning_rate(run, data=None, **changes):
    with suppress(CollapseError):
        resume(run, data, learning_rate=3.0, **changes, **NO_OUTPUT)


def test_validation_rows_come_from_the_training_set(train, table):
    np.savez("data.npz", x_train=table[:80], x_test=table[80:])
    model = train("ae", "data.npz", held_out=0.25)
    training_rows, test_rows = model.read_data()
    held_out = sorted(get_row_set(table[:80]) - get_row_set(training_rows))
    assert (len(training_rows), len(held_out)) == (60, 20) and np.array_equal(test_rows, table[80:])
    logged = read_metrics(model.folder)[-1]["held_out_reconstruction"]
    assert logged == pytest.approx(compute_squared_error(model, np.array(held_out)), rel=1e-5)
    scores = evaluate(model, samples=10)
    assert scores["scored_on"] == "the test split"
    assert scores["reconstruction"] == pytest.approx(compute_squared_error(model, table[80:]), rel=1e-5)
    assert np.array_equal(read_data("data.npz")[0], table[:80])
    with pytest.raises(ValueError, match=r"own test set.*test_fraction"):
        train("ae", "data.npz", test_fraction=0.1)


def test_a_format_1_run_keeps_training_on_its_whole_training_set():
    stored_runs = Path(__file__).parent / "stored"
    model, rows = load(stored_runs / "cwae"), np.load(stored_runs / "cwae.npz")["data"]
    np.savez("data.npz", x_train=rows[:-5], x_test=rows[-5:])
    partition = partition_samples(read_samples("data.npz"), model.config)
    assert np.array_equal(partition.train, rows[:-5]) and np.array_equal(partition.held_out, rows[-5:])


def test_test_fraction_reserves_rows_that_training_never_sees(train, table):
    model = train("ae", table, test_fraction=0.2)
    training_rows, test_rows = map(get_row_set, model.read_data(table))
    held_out = get_row_set(read_data(table)[1])
    assert list(map(len, (training_rows, held_out, test_rows))) == [70, 10, 20]
    assert training_rows | held_out | test_rows == get_row_set(table)
    scores = evaluate(load(model.folder, best=True), table, samples=10)
    assert (scores["scored_on"], scores["rows"]) == ("the test split", 20)
    with pytest.raises(ValueError, match=r"too few.*test_fraction"):
        read_split(table, Reading(), Config(held_out=0.5, test_fraction=0.5))


@pytest.mark.parametrize(("name", "score"), [("cwae", "reconstruction"), ("fgan", "energy_distance")])
def test_the_best_checkpoint_has_the_lowest_validation_score(train, table, cli, name, score):
    np.save("table.npy", table)
    weights = {}

    def record_weights(model, metrics):
        weights[model.epoch] = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    train(name, "table.npy", epochs=3, out="run", on_epoch=record_weights)
    resume_with_excessive_learning_rate("run", epochs=4)
    expected = min(read_metrics(Path("run")), key=lambda metrics: metrics[f"held_out_{score}"])
    best = load("run", best=True)
    assert best.epoch == expected["epoch"] < load("run").epoch
    torch.testing.assert_close(dict(best.state_dict()), weights[best.epoch], rtol=0, atol=0)
    scores = json.loads(cli("evaluate", "run", "--best", "--json", "--samples", 500))
    assert scores[score] == pytest.approx(expected[f"held_out_{score}"])
    assert scores["scored_on"] == "the held-out split, which selected this checkpoint"
    cli("sample", "run", "--best", "--out", "best.npy")
    np.testing.assert_array_equal(np.load("best.npy"), best.sample(100, torch.Generator().manual_seed(0)))


def test_the_best_checkpoint_of_a_mixed_table_has_its_own_latent_mixture(train, table):
    def generate_samples(model):
        return model.sample(20, torch.Generator().manual_seed(0))

    def interrupt(model, metrics):
        raise KeyboardInterrupt

    rows = table.round()
    with pytest.raises(KeyboardInterrupt):
        train("ae", rows, epochs=2, out="run", on_epoch=interrupt)
    assert load("run", best=True).latent_mixture is None
    resume_with_excessive_learning_rate("run", rows)
    expected = generate_samples(train("ae", rows, epochs=1))
    assert torch.equal(generate_samples(load("run", best=True)), expected)
    assert load("run").latent_mixture and not torch.equal(generate_samples(load("run")), expected)


def test_a_collapsed_model_loses_on_embeddings(train):
    # Parzen prefers the mean row here: in 128 dimensions it is nearer to a point than any true sample is.
    rows = np.random.default_rng(0).normal(size=(1200, 128))
    model = train(
        "ae", rows, epochs=1, batch_size=512, encoder=nn.Linear(128, 128), decoder=nn.Linear(128, 128)
    )
    scores = []
    for scale in (1, 0.45**0.5, 0):
        model.decoder.load_state_dict({"weight": scale * torch.eye(128), "bias": torch.zeros(128)})
        scores.append(evaluate(model, rows, samples=500))
    exact, shrunk, collapsed = scores
    assert collapsed["parzen_log_likelihood"] > exact["parzen_log_likelihood"]
    assert abs(exact["energy_distance"]) < 0.1 < shrunk["energy_distance"] < collapsed["energy_distance"] / 5
    assert collapsed["energy_distance"] == pytest.approx(exact["mean_row_energy_distance"], rel=1e-4)


def test_baselines_match_scikit_learn(train):
    generator = np.random.default_rng(0)
    rows = generator.normal(size=(700, 100)) / np.arange(1, 101) ** 0.5 @ generator.normal(size=(100, 100))
    np.save("rows.npy", rows[:600])
    model = train("ae", "rows.npy", latent=6, epochs=1, batch_size=512)
    training_rows, held_out = (model.normalizer.normalize(x).numpy() for x in model.read_data())
    pca = PCA(6, svd_solver="full").fit(training_rows)
    for data, x in (
        (None, held_out),
        (rows[600:], model.normalizer.normalize(torch.tensor(rows[600:])).numpy()),
    ):
        scores = evaluate(model, data, samples=10)
        for name, output in (("pca", pca.inverse_transform(pca.transform(x))), ("mean_row", pca.mean_)):
            assert scores[f"{name}_reconstruction"] == pytest.approx(
                ((output - x) ** 2).sum(1).mean(), rel=1e-3
            )
    Path("rows.npy").unlink()
    assert "pca_reconstruction" not in evaluate(model, rows[600:], samples=10)


def test_energy_distance_matches_scipy():
    generator = np.random.default_rng(0)
    a, b = generator.normal(size=(700, 3)), generator.exponential(size=(90, 3))
    assert energy_distance(a, b) == pytest.approx(2 * cdist(a, b).mean() - pdist(a).mean() - pdist(b).mean())
    # SciPy's estimate is the root of the biased form, which counts each row's distance to itself.
    a, b = a[:, :1], b[:, :1]
    bias = pdist(a).mean() / len(a) + pdist(b).mean() / len(b)
    assert energy_distance(a, b) + bias == pytest.approx(stats.energy_distance(a[:, 0], b[:, 0]) ** 2)


SCORES = [energy_distance, frechet_distance, parzen_log_likelihood]


@pytest.mark.parametrize("score", SCORES)
def test_scores_take_arrays_and_leave_them_unchanged(score):
    a, b = np.random.default_rng(0).normal(size=(2, 30, 2, 3))
    expected = score(torch.tensor(a).flatten(1), torch.tensor(b).flatten(1))
    for _ in range(2):
        assert score(a[::-1], b) == pytest.approx(expected, rel=1e-4)
    assert score(a.tolist(), torch.tensor(b, requires_grad=True).flatten(1)) == pytest.approx(expected)


@pytest.mark.parametrize("score", SCORES)
def test_scores_reject_unequal_shapes_and_nan(score):
    for shapes in [((9, 4), (9, 5)), ((9, 4), (9, 1)), ((9, 3, 4, 4), (9, 4, 4, 3)), ((0, 4), (9, 4))]:
        with pytest.raises(ValueError, match="differ only in the row count"):
            score(*map(np.ones, shapes))
    with pytest.raises(ValueError, match="NaN"):
        score(np.ones((9, 2)), np.full((9, 2), np.nan))


@pytest.mark.parametrize("scale", [1e-100, 1e-8, 1e100])
def test_scores_follow_the_scale_of_the_data(scale):
    a, b = np.random.default_rng(0).normal(size=(2, 100, 4))
    score, error, bandwidth = parzen_log_likelihood(a * scale, b * scale)
    assert (score + 4 * math.log(scale), error, bandwidth / scale) == pytest.approx(
        parzen_log_likelihood(a, b), rel=1e-4
    )
    assert frechet_distance(a * scale, b * scale) / scale**2 == pytest.approx(frechet_distance(a, b))
    assert energy_distance(a * scale, b * scale) / scale == pytest.approx(energy_distance(a, b))
