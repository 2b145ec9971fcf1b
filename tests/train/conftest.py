import numpy as np
import pytest
import torch

import cwkernels
from cwkernels.cli import main
from cwkernels.train import Config, fit


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def table():
    """100 x 5 with values in [2, 15], two correlated columns and a constant one."""
    values = np.random.default_rng(0).uniform(2, 15, (100, 5))
    values[:, 1] = (values[:, 0] + values[:, 1]) / 2
    values[:, 3] = 7.1
    return values


@pytest.fixture
def images():
    return torch.randint(256, (40, 1, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def train():
    """`fit` with small networks and no output. Settings of the Config go beside fit's own arguments."""

    def run(model, data, **settings):
        fit_arguments = {
            name: settings.pop(name) for name in list(settings) if name not in Config.__dataclass_fields__
        }
        config = Config(
            model, **{"epochs": 2, "hidden": (16,), "batch_size": 16, "device": "cpu", **settings}
        )
        return fit(config, data, **{"progress": False, "pictures": False, **fit_arguments})

    return run


@pytest.fixture
def cli(capsys):
    """Run a command and return its output. With `fails=True`, return its one line of error."""

    def run(*arguments, fails=False):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_error:
            status = exit_error.code
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if fails:
            assert len(err.splitlines()) == 1, err
        return err if fails else out

    return run


@pytest.fixture
def child_environment(monkeypatch):
    """Let a child process import the package under test from any directory."""
    monkeypatch.setenv("PYTHONPATH", cwkernels.__path__[0].removesuffix("cwkernels"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
