"""The package as a user gets it: from an sdist, built in isolation, and used outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from .test_build import write_failing_nvcc

ROOT = Path(__file__).parents[1]
PROGRAM = """
import cwkernels, torch
from cwkernels.backends.native import make_plan
from cwkernels.formulas.reduction import Options, make_static_reduction
print(cwkernels.reference.__file__)
x = torch.tensor([[0.0, 0], [1, 0], [0, 2]])
print(round(cwkernels.ni_cw(x, profile="asymptotic").item(), 6), cwkernels.build_info()["cuda"])
try:
    reduction = make_static_reduction(Options("ni_cw"), 3, 0, 2, False)
    make_plan(reduction, x.shape, 0, x.dtype, torch.device("cuda", 0), False, False)
except ValueError as error:
    print(error)
"""


@pytest.mark.native
def test_an_sdist_builds_and_runs_though_nvcc_rejects_the_host_compiler(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(
        ROOT, checkout, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "runs")
    )
    nvcc = write_failing_nvcc(tmp_path, "host_config.h:143:2: error: #error -- unsupported GNU version!")
    # Optimising the kernels would be most of this test's time, and every other test runs the optimised ones.
    options = "-DCMAKE_CXX_FLAGS_RELEASE=-O0"
    environment = {**os.environ, "CMAKE_ARGS": options, "CUDACXX": nvcc, "PYTHONPATH": str(site)}

    def python(*arguments, directory=tmp_path):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=directory, env=environment, text=True
        )

    python("-m", "build", "--sdist", "--outdir", tmp_path, checkout)
    python("-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.tar.gz"))
    # The checkout has no kernels of its own, and must not hide the installed copy.
    for directory in tmp_path, checkout:
        source, result, cuda_error = python("-c", PROGRAM, directory=directory).splitlines()
        assert Path(source).is_relative_to(site)
        assert result == "0.074655 False"
        assert "built without CUDA" in cuda_error and "unsupported GNU version" in cuda_error
