"""The path for devices without kernels, run on the CPU with and without float64, which Apple's GPUs lack."""

import pytest
import torch

import cwkernels

from ..accuracy import assert_accurate
from ..samples import SAMPLES


@pytest.mark.parametrize("accumulation_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", SAMPLES)
def test_hard_data(without_kernels, monkeypatch, kind, accumulation_dtype):
    for module in "backends.pairwise", "formulas.row_statistics":
        monkeypatch.setattr(f"cwkernels.{module}.get_accumulation_dtype", lambda _: accumulation_dtype)
    for statistic, row_counts, options in (
        ("ni_cw", [1100 if kind == "normal" else 300], {}),
        ("cw_exact", [30], {}),
        ("sigreg", [30], {"weights": torch.rand(30) * (torch.arange(30) % 3)}),
        ("bhep", [30], {}),
        ("cw_asymptotic", [300, 90], {}),
        *((f"mmd_{kernel}", [30, 21], {}) for kernel in ("gaussian", "laplacian", "imq")),
        ("energy", [30, 21], {"y_weights": torch.arange(21) % 3 > 0}),
    ):
        with torch.autocast("cpu"):
            assert_accurate(
                statistic, *SAMPLES[kind](sum(row_counts), 10).float().split(row_counts), **options
            )


def test_infinity_gives_nan(without_kernels):
    assert cwkernels.ni_cw(torch.tensor([[0.0], [float("inf")]])).isnan()
