"""Every experiment's quick setting, and the one experiment that is cheap enough to check in full."""

import csv
import importlib
import math
from pathlib import Path

import pytest
import torch
from PIL import Image

from experiments import dimension, mixture
from experiments.harness import Results

# Each script's result file, its rows and a picture.
QUICK = {
    "autoencoders": ("autoencoders.csv", 10, "autoencoders.png"),
    "latent_clouds": ("latent_clouds.csv", 3, "latent_cloud_ni_cw.png"),
    "dimension": ("dimension_power.csv", 12, "dimension.png"),
    "fool_mardia": ("fool_mardia.csv", 3, "fool_mardia_mardia.png"),
    "mixture": ("mixture.csv", 5, "mixture.png"),
    "fgan_mnist": ("fgan_mnist.csv", 3, "fgan_mnist_kl.png"),
    "fgan_colour": ("fgan_colour.csv", 3, "fgan_colour_hellinger.png"),
    "mixed_tables": ("mixed_tables.csv", 8, None),
    "default_quality": ("default_quality.csv", 3, None),
}
LABELS = {"data", "model", "alternative", "loss", "name", "divergence", "defaults"}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_quick(script):
    importlib.import_module(f"experiments.{script}").main(["--quick", "--out", "out"])
    with Path("out", QUICK[script][0]).open() as file:
        return list(csv.DictReader(file))


def test_every_script_has_a_quick_test():
    scripts = Path(mixture.__file__).parent.glob("*.py")
    assert {path.stem for path in scripts if "def main(" in path.read_text(encoding="utf-8")} == set(QUICK)


@pytest.mark.parametrize("script", QUICK)
def test_a_quick_run_writes_its_results_and_nothing_else(script):
    _, count, picture = QUICK[script]
    rows = run_quick(script)
    assert len(rows) == count
    assert all(math.isfinite(float(v)) for row in rows for name, v in row.items() if v and name not in LABELS)
    if picture:
        with Image.open(Path("out", picture)) as image:
            darkest, lightest = image.convert("L").getextrema()
        assert darkest < lightest
    assert list(Path().iterdir()) == [Path("out")]


def test_an_interrupted_experiment_repeats_only_the_unfinished_run():
    calls = []

    def run(weight, model):
        calls.append(weight)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return {"score": weight / 3}

    def experiment():
        results = Results(Path("rows.csv"))
        return [results.measure(run, weight=weight, model="vae")["score"] for weight in (0.3, 6.0)]

    with pytest.raises(KeyboardInterrupt):
        experiment()
    assert experiment() == experiment() == [0.1, 2]
    assert calls == [0.3, 6, 6]


def test_an_optimiser_fools_mardia_but_not_the_cramer_wold_test():
    (row,) = (row for row in run_quick("fool_mardia") if row["loss"] == "mardia")
    assert min(float(row["mardia_skewness"]), float(row["mardia_kurtosis"])) > 0.5
    assert float(row["cw"]) <= 0.01


@pytest.mark.parametrize("name", ["heavy tails", "uniform cube", "sphere"])
def test_the_alternatives_of_shape_have_the_normals_covariance(name):
    x = dimension.ALTERNATIVES[name](torch.randn(100_000, 4))
    torch.testing.assert_close(x.T.cov(), torch.eye(4), atol=0.02, rtol=0)


def test_quadrature_finds_the_moments_for_kl():
    mean = 0.33 * -1 + 0.67 * 2
    variance = 0.33 * (0.0625 + 1) + 0.67 * (2 + 4) - mean**2
    best = mixture.best_fit("kl")
    assert (best["best_mu"], best["best_sigma"]) == pytest.approx((mean, variance**0.5), abs=1e-3)


def test_fgan_converges_to_the_best_fit_of_the_mixture():
    # Reverse KL: its best fit is the farthest from the start, and not the moments that standardising gives.
    learned, best = mixture.learned_fit("reverse_kl"), mixture.best_fit("reverse_kl")
    assert learned == pytest.approx(
        {name: best[f"best_{name}"] for name in ("bound", "mu", "sigma")}, abs=0.03
    )
