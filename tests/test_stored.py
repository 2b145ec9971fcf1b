"""Pickled modules and exported programs of version 0.1 load, and give the results that they gave then."""

from pathlib import Path

import pytest
import torch

import cwkernels

from .accuracy import compute_value_and_grad

STORED = Path(__file__).parent / "stored"


def assert_matches_stored_result(name, module):
    stored = torch.load(STORED / "expected.pt")
    actual = compute_value_and_grad(module, stored["x"])
    torch.testing.assert_close(actual, stored["results"][name], rtol=1e-10, atol=1e-12)


def test_pickled_modules():
    with torch.serialization.safe_globals([cwkernels.NICWLoss, cwkernels.CramerWoldLoss, set]):
        modules = torch.load(STORED / "modules.pt")
    assert repr(modules["ni_cw"]) == "NICWLoss(gamma=None, profile='asymptotic')"
    for name, module in modules.items():
        assert_matches_stored_result(name, module)


@pytest.mark.parametrize("name", ["losses", "decomposed", "hessian"])
def test_exported_programs(name):
    """Together they call every operator of that version."""
    assert_matches_stored_result(name, torch.export.load(STORED / f"{name}.pt2").module())
