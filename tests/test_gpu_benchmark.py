"""The GPU benchmark's reference gradient, its order of saving, and its tables."""

import json
import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import gpu, gpu_precompile, gpu_setup, gpu_tables
from bench.baselines import dense
from bench.timing import compute_gradient
from cwkernels import reference

CRASHING_BENCHMARK = """
import os, pathlib, signal, sys
from bench import gpu, gpu_setup
from bench.baselines import dense

dense.compile_static = lambda function: function
gpu.SECONDS_EACH = 0
gpu_setup.BASELINES["eager_gram"] = lambda x: os.kill(os.getpid(), signal.SIGKILL)
gpu.run_benchmark(pathlib.Path(sys.argv[1]), True, float("inf"))
"""


@pytest.fixture
def run_rehearsal(monkeypatch, tmp_path):
    monkeypatch.setattr(dense, "compile_static", lambda function: function)
    monkeypatch.setattr(gpu, "SECONDS_EACH", 0)
    return lambda deadline: gpu.run_benchmark(tmp_path / "gpu.json", True, deadline)


@pytest.mark.parametrize("block_elements", [1, 70 * 32, 1 << 25])
def test_reference_gradient(block_elements):
    x = 2 * torch.randn(70, 9) + 1
    expected = compute_gradient(lambda x: reference.ni_cw(x, profile="asymptotic"), x.double())
    torch.testing.assert_close(
        gpu.compute_reference_gradient(x, block_elements), expected, rtol=0, atol=1e-15
    )


def test_baseline_crash_loses_no_cwkernels_result(tmp_path):
    path = tmp_path / "gpu.json"
    command = [sys.executable, "-c", CRASHING_BENCHMARK, path]
    process = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, timeout=300)
    assert process.returncode == -signal.SIGKILL, process.stderr
    results = json.loads(path.read_text())
    assert len(gpu_setup.REHEARSAL_SHAPES) > 1
    for section in "cwkernels", "interfaces":
        assert [(row["n"], row["d"]) for row in results[section]] == gpu_setup.REHEARSAL_SHAPES
        assert not any(row["failures"] for row in results[section])
    for row in results["cwkernels"]:
        assert set(row["wall_seconds"]) == {"float32", "bfloat16", "clustered", "empty_function"}
        assert row["gradient_errors"]["float32"] < 1e-4
    assert "70 x 20: baselines not measured" in gpu_tables.format_tables(results)


def test_baseline_exceptions_are_recorded(run_rehearsal, monkeypatch):
    def raise_out_of_memory(x):
        raise torch.OutOfMemoryError

    baselines = {
        "too_large": lambda x: raise_out_of_memory,
        "broken": lambda x: 1 / 0,
        "absent": lambda x: None,
        "doubled": lambda x: lambda x: 2 * dense.compute_ni_cw_by_gram(x),
    }
    monkeypatch.setattr(gpu_setup, "BASELINES", baselines)
    results = run_rehearsal(math.inf)
    assert not results["not_measured"]
    row = results["comparisons"][-1]
    assert set(row["wall_seconds"]) == {"cwkernels", "doubled"}
    assert row["gradient_errors"]["doubled"] == pytest.approx(1, abs=1e-3)
    assert list(row["skipped"]) == ["too_large"] and list(row["failures"]) == ["broken"]
    assert "broken FAILED: ZeroDivisionError" in gpu_tables.format_tables(results)


def test_deadline_skips_only_the_baselines(run_rehearsal):
    results = run_rehearsal(-math.inf)
    assert results["not_measured"] == gpu_setup.REHEARSAL_SHAPES
    assert not results["comparisons"] and not results["statistics"]
    assert len(results["cwkernels"]) == len(gpu_setup.REHEARSAL_SHAPES)


def test_every_statistic_is_timed_and_checked(monkeypatch):
    monkeypatch.setattr(gpu, "SECONDS_EACH", 0)
    rows = [{"n": 70, "d": 20} | row for row in gpu.measure_statistics(torch.randn(70, 20))]
    for row in rows:
        assert set(row["wall_seconds"]) == {"cwkernels", "eager_gram", "manual", "tiled"}
        assert 0 < row["gradient_errors"]["cwkernels"] < 1e-4
        assert max(row["gradient_errors"].values()) < 1e-2
    table = gpu_tables.format_statistic_table(rows, "wall")
    assert all(f"| {name} | 70 | 20 |" in table for name in ("sigreg", "mmd, imq", "energy_distance"))


def test_speedups_are_computed_per_kind_of_time():
    wall_seconds = {"cwkernels": 2e-4, "eager_gram": 8e-3, "tiled": 1e-3, "triton": 5e-4}
    row = {"n": 4096, "d": 64, "wall_seconds": wall_seconds, "device_seconds": {"cwkernels": 1, "tiled": 9}}
    times, speedups = gpu_tables.format_comparison_tables([row], "wall")
    assert times.endswith("| 4,096 | 64 | 200 | 8,000 | 1,000 | 500 |")
    assert "| N | D | fastest baseline | best torch form | eager | Triton |" in speedups
    assert speedups.endswith("| 4,096 | 64 | 2.50 | 5.00 | 40.0 | 2.50 |")
    assert gpu_tables.format_comparison_tables([row], "device")[1].endswith("| 64 | 9.00 | 9.00 | - | - |")


@pytest.mark.parametrize(("dim", "expected"), [(100, 0.25), (8, None)])
def test_peak_fraction(dim, expected):
    row = {"n": 1000, "d": dim, "device_seconds": {"float32": 1e-3}}
    assert gpu_tables.compute_peak_fraction(row, 4.8e12) == pytest.approx(expected)


def test_precompilation_covers_each_triton_width_once():
    tasks = gpu_precompile.list_tasks([(512, 8), (128, 8), (256, 64)], [])
    assert [shape for name, shape in tasks if name == "triton"] == [(256, 64), (128, 8)]


def test_only_autotuning_results_are_deleted(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_setup, "CACHE_DIRECTORY", tmp_path)
    (tmp_path / "ab").mkdir()
    for name in "kernel.best_config", "kernel.py":
        (tmp_path / "ab" / name).touch()
    gpu_setup.delete_autotuning_results()
    assert [path.name for path in (tmp_path / "ab").iterdir()] == ["kernel.py"]
