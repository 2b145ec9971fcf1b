"""The examples and benchmarks run, and the README's code does what it says."""

import contextlib
import csv
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import builds, doc_tables

ROOT = Path(__file__).parents[1]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d",
            "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]  # fmt: skip


def output_of(*arguments):
    environment = os.environ | {"PYTHONWARNINGS": "error::DeprecationWarning,error::FutureWarning"}
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "command",
    [
        ["examples/own_training_loop.py", "--steps=100"],
        [*TORCHRUN, "examples/global_batch.py"],
        ["examples/multi_view.py"],
    ],
    ids=["own_training_loop", "global_batch", "multi_view"],
)
def test_examples_reduce_their_loss(command):
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)", output_of(*command)).groups())
    assert after < before / 5


@pytest.mark.parametrize(
    ("command", "table", "column"),
    [
        ("bench", "ni_cw", "speedup"),
        ("bench.statistics", "statistics", "speedup"),
        ("bench.two_sample", "two_sample", "geomloss_speedup"),
        ("bench.sigreg", "sigreg", "sliced_error"),
        ("bench.weights", "weights", "mask_time_ratio"),
        ("bench.hypothesis_tests", "two_sample_time", "dense_s"),
        ("bench.paths", "paths", "float64"),
        ("bench.ranks", "ranks", "speedup"),
        ("bench.builds .", "builds_summary", "mean_speedup"),
        ("bench.tables", "tables", "time_ratio"),
        ("bench.trainer_paths", "trainer_paths", "ratio"),
    ],
)
@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
def test_benchmarks_save_the_columns_that_the_docs_show(tmp_path, monkeypatch, command, table, column):
    output_directory = tmp_path / "bench" / "results"
    module, *arguments = command.split()
    arguments += ["--quick", "--out", str(output_directory)]
    if module == "bench.ranks":  # Its subprocesses import their function from the main module.
        output_of("-m", module, *arguments)
    else:
        monkeypatch.chdir(ROOT)
        monkeypatch.setattr(sys, "argv", [module, *arguments])
        monkeypatch.delitem(sys.modules, module if "." in module else "bench.__main__", raising=False)
        runpy.run_module(module, run_name="__main__")
    with (output_directory / f"{table}.csv").open() as file:
        assert float(next(csv.DictReader(file))[column]) > 0
    for page in doc_tables.list_pages():
        doc_tables.render_page(page.read_text(), tmp_path)


def test_build_comparison_times_the_other_checkout(tmp_path):
    """The other build has version 0.1's signature, and the second input makes it exit."""
    (tmp_path / "cwkernels").mkdir()
    (tmp_path / "cwkernels" / "__init__.py").write_text(
        "__version__ = 'other'\ndef ni_cw(x): return x.sum() if x.ndim else exit(3)"
    )
    torch.save(torch.ones(2, 2), tmp_path / "matrix.pt")
    torch.save(torch.ones(()), tmp_path / "scalar.pt")
    with contextlib.ExitStack() as stack:
        worker = builds.Worker(tmp_path, stack)
        assert worker.read_reply() == "other"
        assert worker.measure_seconds(tmp_path / "matrix.pt", 2) > 0
        with pytest.raises(SystemExit, match="exited with status 3"):
            worker.measure_seconds(tmp_path / "scalar.pt", 1)


@pytest.mark.parametrize("page", ["README.md", "docs/interface.md", "docs/statistics.md"])
def test_python_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
