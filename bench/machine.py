"""Describes the machine that a benchmark runs on, and measures its peak."""

import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import torch

import cwkernels


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    names = [
        match[1] for field in ("model name", "cpu family") if (match := re.search(rf"{field}\s*: (.*)", text))
    ]
    return (
        f"{', family '.join(names) or platform.machine()}, {torch.get_num_threads()} threads, "
        f"{cwkernels.build_info()['instruction_set']}, torch {torch.__version__}, "
        f"cwkernels {cwkernels.__version__}"
    )


def measure_peak_gflops() -> float:
    """Returns the float32 multiply-add rate on torch's threads, at the kernels' vector width."""
    width = {"avx512": 64, "avx2": 32}.get(cwkernels.build_info()["instruction_set"], 16)
    flags = [
        "-std=c++17",
        "-O3",
        "-march=native",
        "-ffp-contract=fast",
        "-pthread",
        f"-DVECTOR_BYTES={width}",
    ]
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "fma_peak")
        source = Path(__file__).with_name("fma_peak.cpp")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(torch.get_num_threads())]))
