import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from cwkernels.train import Autoencoder, evaluate, load, resume
from cwkernels.train.checkpoint import FORMAT, read_metrics

STORED_RUNS = Path(__file__).parent / "stored"
NO_OUTPUT = {"progress": False, "pictures": False}


def read_run_state(directory):
    checkpoint = torch.load(Path(directory, "checkpoint.pt"), weights_only=True)
    metrics = [line | {"seconds": 0} for line in read_metrics(Path(directory))]
    return checkpoint["weights"], [each["state"] for each in checkpoint["optimisers"].values()], metrics


def assert_bitwise_equal(first, second):
    torch.testing.assert_close(read_run_state(first), read_run_state(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("ae", {}),
        ("cwae", {}),
        ("vae", {}),
        ("wae", {}),
        ("fgan", {}),
        ("fgan", {"updates": "alternating", "critic_steps": 3}),
    ],
)
def test_resuming_is_bitwise_identical(train, images, model, settings):
    train(model, images, epochs=4, out="uninterrupted", **settings)
    train(model, images, epochs=2, out="resumed", **settings)
    resume("resumed", images, epochs=4, **NO_OUTPUT)
    assert_bitwise_equal("uninterrupted", "resumed")
    assert json.loads(Path("resumed/config.json").read_text())["config"]["epochs"] == 4


@pytest.mark.parametrize("model", ["cwae", "fgan"])
@pytest.mark.parametrize("settings", [{"network": "conv", "channels": 4}, {"hidden": (64, 32)}])
def test_resuming_is_bitwise_identical_with_cpu_optimized_networks(train, model, settings):
    images = torch.rand(40, 3, 28, 28)
    train(model, images, epochs=2, out="uninterrupted", **settings)
    train(model, images, epochs=1, out="resumed", **settings)
    resume("resumed", images, epochs=2, **NO_OUTPUT)
    assert_bitwise_equal("uninterrupted", "resumed")


def test_different_seeds_give_different_models(train, images):
    first, second = (train("ae", images, seed=seed).encode(images) for seed in (0, 1))
    assert not torch.allclose(first, second)


KILLED_WHILE_SAVING = """
import os, signal
from pathlib import Path
from cwkernels.train import resume

def fsync(descriptor, fsync=os.fsync):
    content = Path("killed/metrics.jsonl").read_text()
    if content.count("epoch") == 3 and os.fstat(descriptor).st_size > len(content):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)

os.fsync = fsync
resume("killed", epochs=4)
"""


def test_a_kill_during_a_save_loses_one_epoch(train, table, child_environment):
    np.save("table.npy", table)
    train("fgan", "table.npy", epochs=4, out="uninterrupted")
    train("fgan", "table.npy", epochs=2, out="killed")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING]).returncode == -signal.SIGKILL
    assert load("killed").epoch == 2
    resume("killed", **NO_OUTPUT)
    assert_bitwise_equal("uninterrupted", "killed")
    assert not list(Path("killed").glob(".*.partial"))


def create_failing_objective(failing_step, compute_penalty):
    class Failing(Autoencoder):
        def step(self, x, number):
            self.should_fail = number == failing_step
            return super().step(x, number)

        def penalty(self, code):
            extra = compute_penalty(code) if self.should_fail else torch.zeros(())
            return extra, {"extra": extra}

    return Failing


def test_a_nan_stops_before_the_update_and_names_the_term(train, table):
    encoder = torch.nn.Linear(5, 2)
    with pytest.raises(FloatingPointError, match=r"extra is nan at step 3 of epoch 2.*checkpoint of epoch 1"):
        train(
            "ae",
            table,
            out="run",
            encoder=encoder,
            objective=create_failing_objective(7, lambda z: z.sum() * torch.nan),
        )
    assert encoder.weight.isfinite().all()
    assert load("run", encoder=encoder).epoch == len(read_metrics(Path("run"))) == 1


def test_a_nan_gradient_in_the_last_step_is_not_saved(train, table):
    with pytest.raises(FloatingPointError, match="gradient norm is nan"):
        train("ae", table, out="run", objective=create_failing_objective(9, lambda z: (0 * z).sum().sqrt()))
    assert load("run").epoch == 1 and load("run").encode(table).isfinite().all()


def test_an_interrupt_in_the_first_epoch_can_be_resumed(train, table):
    def interrupt(code):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="--resume --out run"):
        train("ae", table, out="run", objective=create_failing_objective(2, interrupt))
    with pytest.raises(ValueError, match="objective=Failing"):
        resume("run", table)
    resume("run", table, objective=create_failing_objective(None, None), **NO_OUTPUT)
    assert_bitwise_equal("run", train("ae", table, objective=create_failing_objective(None, None)).folder)


def test_an_existing_directory_is_never_overwritten(train, table):
    assert [str(train("ae", table).folder) for _ in range(2)] == ["runs/ae", "runs/ae-2"]
    with pytest.raises(FileExistsError, match="--resume"):
        train("cwae", table, out="runs/ae")
    with pytest.raises(FileExistsError, match="not an empty directory"):
        train("cwae", table, out="runs")
    assert load("runs/ae").config.model == "ae"


def test_two_trainers_cannot_share_a_directory(train, table):
    with pytest.raises(BlockingIOError, match="another process"):
        train("ae", table, on_epoch=lambda model, metrics: resume(model.folder, table))


def test_resuming_rejects_changed_settings_and_data(train, table):
    np.save("table.npy", table)
    train("cwae", "table.npy", out="run")
    with pytest.raises(ValueError, match="latent 5, not 3"):
        resume("run", latent=3)
    with pytest.raises(ValueError, match="already has 2 epochs"):
        resume("run", epochs=1)
    np.save("table.npy", table[::-1])
    for use in (resume, lambda run: evaluate(load(run))):
        with pytest.raises(ValueError, match="differs from the run's training data"):
            use("run")
    np.save("moved.npy", table)
    Path("table.npy").unlink()
    with pytest.raises(FileNotFoundError, match=r"not found at .*--data"):
        resume("run")
    assert resume("run", "moved.npy", epochs=3, latent=5, **NO_OUTPUT).epoch == 3


def test_a_later_format_and_a_damaged_checkpoint_are_named(train, table):
    path = train("ae", table).folder / "checkpoint.pt"
    torch.save(torch.load(path) | {"format": FORMAT + 1}, path)
    with pytest.raises(ValueError, match="upgrade cwkernels"):
        load(path.parent)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ValueError, match="damaged"):
        load(path.parent)


@pytest.mark.parametrize("name", ["cwae", "fgan"])
def test_runs_of_format_1_still_open_and_resume(name):
    """The first release wrote these runs. Never regenerate them; add one for a new format."""
    stored = np.load(STORED_RUNS / f"{name}.npz")
    shutil.copytree(STORED_RUNS / name, "run")
    np.testing.assert_allclose(load("run").decode(stored["latents"]), stored["decoded"], atol=1e-5)
    assert resume("run", stored["data"], epochs=2, **NO_OUTPUT).epoch == 2


def test_a_table_run_of_format_1_gives_the_same_outputs_before_and_after_migration():
    stored, data = np.load(STORED_RUNS / "vae-table.npz"), STORED_RUNS / "vae-table.csv"
    shutil.copytree(STORED_RUNS / "vae-table", "run")
    for expected_format in (1, FORMAT):
        assert torch.load("run/checkpoint.pt")["format"] == expected_format
        model = load("run")
        outputs = {
            "encoded": model.encode(stored["inputs"]),
            "decoded": model.decode(stored["latents"]),
            "sampled": model.sample(5, torch.Generator().manual_seed(0)),
            "reconstruction": evaluate(model, data, samples=10)["reconstruction"],
        }
        for name, output in outputs.items():
            np.testing.assert_allclose(output, stored[name], rtol=1e-5, atol=1e-5)
        resume("run", data, **NO_OUTPUT)  # Rewrites the checkpoint, with no epoch left to train.
    resumed = resume("run", data, epochs=3, **NO_OUTPUT)
    np.testing.assert_allclose(resumed.decode(stored["latents"]), stored["resumed"], rtol=1e-4)
    assert list(resumed.to_frame(resumed.sample(1))) == ["amount", "day", "rate", "flag"]


@pytest.mark.parametrize("name", ["digits", "builtin:digits"])
def test_a_run_on_a_builtin_data_set_finds_it_beside_a_directory_of_that_name(train, name):
    model = train("ae", name, epochs=1, batch_size=512)
    Path("digits").mkdir()
    assert evaluate(model, samples=10)["scored_on"] == "the held-out split"
