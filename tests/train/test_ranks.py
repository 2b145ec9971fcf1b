import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from cwkernels.train import load
from cwkernels.train.checkpoint import read_metrics

TWO_RANKS = """
from cwkernels.cli import main
from cwkernels.train import Config, fit, resume

small = {"hidden": (16,), "batch_size": 16, "device": "cpu"}
for statistic in ("cw", "ni_cw", "mardia"):
    fit(Config("cwae", statistic=statistic, epochs=1, **small), "table.npy", out=statistic, pictures=False)
    resume(statistic, epochs=2, pictures=False)
assert main("train fgan --data table.npy --epochs 1 --hidden 8 --device cpu".split()) == 0
assert main("train cwae --data table.npy --batch-size 15 --device cpu".split()) == 1
"""


def test_two_ranks_train_as_one_process_does(train, table, child_environment, monkeypatch):
    np.save("table.npy", table)
    Path("job.py").write_text(TWO_RANKS)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, "job.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=90)
        finally:
            job.terminate()  # not a kill, which would leave the ranks behind
    assert job.returncode == 0, output
    assert output.count("The run is in") == 1 and "multiple of 2" in output
    assert [path.name for path in Path("runs").iterdir()] == ["fgan"]

    for statistic in ("cw", "ni_cw", "mardia"):
        single_process = train("cwae", table, statistic=statistic)
        # Adam hides a gradient's scale from the weights, but its moments keep it.
        moments = [
            torch.load(Path(directory, "checkpoint.pt"))["optimisers"]["autoencoder"]["state"]
            for directory in (statistic, single_process.folder)
        ]
        torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)
        torch.testing.assert_close(
            load(statistic).state_dict(), single_process.state_dict(), atol=1e-5, rtol=0
        )
        assert read_metrics(Path(statistic))[-1]["index"] == pytest.approx(
            read_metrics(single_process.folder)[-1]["index"], rel=1e-4
        )
