"""A benchmark is fair only if its baselines compute the same statistic."""

import ast
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench import comparison
from bench.baselines import dense, external, tiled
from bench.comparison import NI_CW, Statistic
from bench.timing import compute_value_and_gradient
from cwkernels import reference

ONE_SAMPLE = {
    "ni_cw": NI_CW,
    "ni_cw_exact": Statistic("ni_cw", profile="exact"),
    "cw_exact": Statistic("cw_distance", profile="exact"),
    "cw_asymptotic": Statistic("cw_distance", profile="asymptotic"),
    "sigreg": Statistic("sigreg"),
    "bhep": Statistic("bhep", beta=0.7),
    "bowman_foster": Statistic("bowman_foster"),
}
DISTANCES = {
    "energy_distance": Statistic("energy_distance"),
    **{
        f"mmd_{kernel}_{bandwidth}": Statistic("mmd", kernel=kernel, bandwidth=bandwidth)
        for kernel in ("gaussian", "laplacian", "imq")
        for bandwidth in (2.5, None)
    },
}
TWO_SAMPLE = {f"two_sample_{name}": ONE_SAMPLE[name] for name in ("cw_exact", "cw_asymptotic")} | DISTANCES


def draw_inputs(*row_counts):
    return [1.2 * torch.randn(row_count, 9, dtype=torch.float64) + 0.3 for row_count in row_counts]


def assert_matches_reference(loss, statistic, inputs, tolerance):
    value, gradient = compute_value_and_gradient(loss, *inputs)
    expected = compute_value_and_gradient(statistic.reference, *(x.double() for x in inputs))
    assert abs(value - expected[0]) < tolerance * expected[0]
    assert (gradient - expected[1]).norm() < tolerance * expected[1].norm()


@pytest.mark.parametrize("name", [*ONE_SAMPLE, *TWO_SAMPLE])
def test_torch_baselines_match_reference(name):
    statistic = (ONE_SAMPLE | TWO_SAMPLE)[name]
    inputs = draw_inputs(40) if name in ONE_SAMPLE else draw_inputs(40, 21)
    formula = statistic.create_formula(*inputs)
    for loss in (
        *(comparison.BASELINES[form](statistic, inputs) for form in ("eager_gram", "eager_cdist", "manual")),
        *(tiled.create_tiled_loss(formula, inputs, block_size) for block_size in (16, 64)),
    ):
        assert_matches_reference(loss, statistic, inputs, 1e-6)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    ("name", "row_counts"), [*((name, [40]) for name in ONE_SAMPLE), ("cw_exact", [40, 21])]
)
def test_onednn_baseline_matches_reference_in_float32(name, row_counts):
    statistic, inputs = ONE_SAMPLE[name], [x.float() for x in draw_inputs(*row_counts)]
    loss = tiled.create_tiled_loss(statistic.create_formula(*inputs), inputs, 16, use_onednn=True)
    assert_matches_reference(loss, statistic, inputs, 1e-4)


@pytest.mark.parametrize("name", DISTANCES)
def test_geomloss_baseline_matches_reference(name):
    inputs = draw_inputs(40, 21)
    # geomloss clamps each distance to at least 1e-4, which shifts the diagonal's sum.
    loss = comparison.BASELINES["geomloss"](DISTANCES[name], inputs)
    assert_matches_reference(loss, DISTANCES[name], inputs, 1e-3)


def test_sliced_estimator_converges_to_sigreg():
    x = draw_inputs(30)[0].float()
    assert_matches_reference(external.create_sliced_sigreg(8192), ONE_SAMPLE["sigreg"], [x], 0.06)


@pytest.mark.parametrize(
    ("label", "loss"),
    [
        ("value", lambda x: dense.compute_ni_cw_by_gram(x) + 0.01),
        ("value", lambda x: dense.compute_ni_cw_by_gram(x) * torch.nan),
        ("gradient", lambda x: 1.05 * reference.ni_cw(x, **NI_CW.options) - 0.05 * NI_CW.loss(x.detach())),
    ],
)
@pytest.mark.parametrize("expected_name", ["the reference", "cwkernels"])
def test_wrong_baseline_raises_before_timing(monkeypatch, label, loss, expected_name):
    def create_loss(statistic, inputs):
        is_reference_check = len(inputs[0]) == comparison.REFERENCE_ROW_COUNT
        return loss if is_reference_check == (expected_name == "the reference") else statistic.loss

    monkeypatch.setitem(comparison.BASELINES, "wrong", create_loss)
    with pytest.raises(RuntimeError, match=f"the {label} of wrong differs from that of {expected_name}"):
        comparison.create_checked_baselines(NI_CW, [torch.randn(100, 9)], ["wrong"], quick=True)


def test_baselines_import_only_the_reference_from_cwkernels():
    modules = {
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for path in Path(dense.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert {name for name in modules if name and name.startswith("cwkernels")} == {"cwkernels.reference"}


def check_triton_kernel(device):
    from bench.baselines.triton_kernel import create_triton_loss

    torch.manual_seed(0)
    # Two splits and one, with ragged edges, at a D that the kernel pads.
    for row_count in 70, 300:
        x = (1.5 * torch.randn(row_count, 20) + 0.5).to(device)
        assert_matches_reference(create_triton_loss(x), NI_CW, [x], 1e-4)


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
def test_triton_kernel(device):
    """In a new process, since Triton reads TRITON_INTERPRET when it is imported."""
    code = f"from tests.test_baselines import check_triton_kernel; check_triton_kernel({device!r})"
    environment = os.environ | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    process = subprocess.run(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
