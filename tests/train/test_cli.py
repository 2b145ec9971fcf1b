import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cwkernels
from cwkernels.cli import EXTRA_MODULES
from cwkernels.train import load

PLOT_NAMES = {"curves", "samples", "reconstructions", "interpolations", "latents"}


def list_plot_names(directory):
    return {path.stem for path in Path(directory).glob("*.png") if np.asarray(Image.open(path)).std() > 0}


def test_from_training_to_evaluation_on_the_digits(cli):
    assert "runs/cwae" in cli("train", "cwae", "--epochs", 1)
    cli("train", "cwae", "--epochs", 2, "--resume", "--out", "runs/cwae", "--hidden", 200, 200, 200)
    assert list_plot_names("runs/cwae") == PLOT_NAMES
    model = load("runs/cwae")

    cli("sample", "runs/cwae", "-n", 7, "--seed", 5, "--out", "generated.npy")
    np.testing.assert_array_equal(np.load("generated.npy"), model.sample(7, torch.Generator().manual_seed(5)))
    assert "--force" in cli("sample", "runs/cwae", "--out", "generated.npy", fails=True)
    assert "drawn.png" in cli("sample", "runs/cwae") and "drawn-2.png" in cli("sample", "runs/cwae", "-n", 7)
    top_left = np.asarray(Image.open("runs/cwae/drawn.png"))[1:65:8, 1:65:8] / 255
    np.testing.assert_allclose(
        top_left, model.sample(100, torch.Generator().manual_seed(0))[0, 0], atol=0.003
    )

    cli("encode", "runs/cwae", "generated.npy")
    np.testing.assert_array_equal(np.load("runs/cwae/latents.npy"), model.encode(np.load("generated.npy")))

    scores = json.loads(cli("evaluate", "runs/cwae", "--json", "--samples", 200))
    assert (scores["epochs"], scores["rows"]) == (2, 180)
    assert scores["distance_null_mean"] == cwkernels.cw_null_mean(180)
    assert {"reconstruction", "mardia_skewness", "mardia_kurtosis", "parzen_log_likelihood"} < scores.keys()


def test_a_table_is_encoded_by_its_column_names(cli, table):
    names = [r"$\price$", "重さ", "c", "d", "id"]
    np.savetxt("t.csv", table, delimiter=",", header=",".join(names), comments="", encoding="utf-8")
    np.savetxt(
        "reversed.csv",
        table[:, ::-1],
        delimiter=";",
        header=";".join(names[::-1]),
        comments="",
        encoding="utf-8",
    )
    np.savetxt("other.csv", table, delimiter=",", header="v,w,x,y,z", comments="")
    cli("train", "vae", "--data", "t.csv", "--ignore", "id", "--epochs", 1, "--out", "run")
    assert list_plot_names("run") == PLOT_NAMES
    cli("encode", "run", "reversed.csv", "--out", "z.npy")
    np.testing.assert_allclose(np.load("z.npy"), load("run").encode(table[:, :4]), atol=1e-6)
    assert "price" in cli("encode", "run", "other.csv", fails=True)
    assert ".npy" in cli("sample", "run", "--out", "grid.png", fails=True)


def test_an_fgan_has_samples_but_no_encoder(cli, images):
    torch.save(images, "images.pt")
    cli("train", "fgan", "--data", "images.pt", "--epochs", 1, "--out", "run", "--divergence", "alpha")
    assert list_plot_names("run") == {"curves", "samples", "interpolations"}
    assert "parzen log likelihood" in cli("evaluate", "run", "--samples", 50)
    assert "no encoder" in cli("encode", "run", "images.pt", fails=True)
    assert "limit" in cli("sample", "run", "-n", 10**9, fails=True)
    assert "model fgan, not vae" in cli("train", "vae", "--resume", "--out", "run", fails=True)


def test_normality(cli):
    normal = np.random.default_rng(0).normal(5, 2, (80, 3))
    np.savetxt("normal.csv", normal, delimiter=";")
    np.save("skewed.npy", np.exp(normal))
    result = json.loads(cli("normality", "normal.csv", "--json"))
    assert result["statistic"] == pytest.approx(
        cwkernels.normality_test(normal, generator=torch.Generator().manual_seed(0)).statistic
    )
    assert result["pvalue"] > 0.05
    assert json.loads(cli("normality", "skewed.npy", "--json", "--draws", 99))["pvalue"] == 0.01
    assert json.loads(cli("normality", "normal.csv", "--json", "--no-whiten"))["pvalue"] == 0.001
    assert "draws" in cli("normality", "normal.csv", "--draws", 10**12, fails=True)


def test_info(cli):
    assert json.loads(cli("info", "--json")).keys() >= cwkernels.build_info().keys()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train cwae --data missing.csv", "missing.csv"),
        ("train cwae --data .", "no images"),
        ("train cwae --latent 0", "latent"),
        ("train ae --divergence kl", "--divergence"),
        ("train fgan --critic-steps 2", "alternating"),
        ("train cwae --network conv", "28 to 96"),
        ("train cwae --device cuda:99", "cuda:99"),
        ("train cwae --resume", "--out"),
        ("train cwae --resume --out typo", "not a run directory"),
        ("normality digits", "holds images"),
        ("sample .", "not a run directory"),
        ("", "COMMAND"),
    ],
)
def test_errors_are_one_line_and_create_no_files(cli, command, cause):
    assert cause in cli(*command.split(), fails=True)
    assert not os.listdir()


RUN_WITHOUT_EXTRA = f"""
import runpy, sys
import cwkernels
assert "cwkernels.train" not in sys.modules
sys.modules.update(dict.fromkeys({EXTRA_MODULES}))
runpy.run_module("cwkernels", run_name="__main__")
"""


def test_without_the_extra_the_command_says_what_to_install(child_environment, table):
    np.save("table.npy", table)
    command = [sys.executable, "-c", RUN_WITHOUT_EXTRA, "train", "cwae", "--data", "table.npy"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "[train]" in result.stderr
    assert os.listdir() == ["table.npy"]


REPORT_FROZEN_HEAP = """
import atexit, gc, importlib, sys
from cwkernels.cli import main
atexit.register(lambda: print("frozen:", gc.get_freeze_count() > 10_000))
importlib.import_module(sys.argv[1])
sys.exit(main(["info"]))
"""


@pytest.mark.parametrize(("module", "is_frozen"), [("torch", True), ("triton", False), ("duckdb", False)])
def test_the_exit_is_silent_and_skips_garbage_collection_where_it_can(child_environment, module, is_frozen):
    if importlib.util.find_spec(module) is None:
        pytest.skip(f"needs {module}")
    command = [sys.executable, "-c", REPORT_FROZEN_HEAP, module]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.endswith(f"frozen: {is_frozen}\n")
