"""Checks the machine code from nvcc, and compares the PTX wrappers and emulated layouts with CuTe's."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from ..test_native import require
from . import sass
from .assertions import create_reduction
from .emulation import EMULATOR_DIRECTORY, H100, SOURCE_DIRECTORY, Gpu

pytestmark = pytest.mark.native

CUTE_DIRECTORY = Path(__file__).with_name("cute")
WITH_TENSOR_CORES = [name for name in sass.get_architectures() if name != "sm_75"]


@pytest.fixture(autouse=True)
def require_tools():
    if not shutil.which("nvcc") or not sass.get_architectures():
        pytest.skip("needs nvcc, and a build with CUDA")
    if not sass.has_tools():
        require("cuobjdump", "nvdisasm")


@pytest.fixture
def run_nvcc():
    cute = sass.find_package_directory("nvidia-cutlass", "include/cute/tensor.hpp")
    if cute is None:
        pytest.skip("needs nvidia-cutlass, from the cuda-test extra")
    command = ["nvcc", "-std=c++17", "-w", f"-I{cute.parent}", f"-I{SOURCE_DIRECTORY}"]
    return lambda *arguments: subprocess.run([*command, *arguments], check=True)


def test_the_emulated_layouts_are_those_of_cute(run_nvcc, tmp_path):
    objects = tmp_path / "collectives.o"
    subprocess.run(
        ["g++", "-std=c++17", "-c", EMULATOR_DIRECTORY / "collectives.cpp", "-o", objects], check=True
    )
    run_nvcc(
        f"-Xcompiler=-iquote{EMULATOR_DIRECTORY}",
        CUTE_DIRECTORY / "layouts.cpp",
        objects,
        "-o",
        tmp_path / "layouts",
    )
    counts = subprocess.check_output([tmp_path / "layouts"], text=True).splitlines()[-1].split()
    assert counts == ["256", "256", "128", "128", "1024", "1024", "5120"]


def test_the_ptx_wrappers_compile_as_those_of_nvidia(run_nvcc, tmp_path):
    cubin = tmp_path / "wrappers.cubin"
    run_nvcc(
        "-gencode=arch=compute_90a,code=sm_90a",
        "--use_fast_math",
        "-cubin",
        CUTE_DIRECTORY / "wrappers.cu",
        "-o",
        cubin,
    )
    kernels = sass.disassemble("sm_90a", cubin)
    functions = (SOURCE_DIRECTORY / "cuda" / "common" / "ptx.cuh").read_text().split("__forceinline__")[1:]
    wrappers = [
        re.search(r"(\w+)\(", text)[1] for text in functions if re.search(r'\basm[ \w]*\(\s*"[^"]', text)
    ]
    assert all(f"ptx::{name}" in (CUTE_DIRECTORY / "wrappers.cu").read_text() for name in wrappers)
    names = [name.removesuffix("_cwkernels") for name in kernels if name.endswith("_cwkernels")]
    assert len(names) >= len(wrappers) > 10
    for name in names:
        assert kernels[f"{name}_cwkernels"] == kernels[f"{name}_nvidia"], name


@pytest.mark.parametrize("architecture", sass.get_architectures())
def test_no_spills_and_no_atomics(architecture):
    """Without atomics, sums have a fixed order and no block can wait for another."""
    resources = sass.get_resource_usage(architecture)
    assert set(sass.MMA_KERNELS) < set(resources)
    assert {name: used["STACK"] for name, used in resources.items() if used["STACK"] or used["LOCAL"]} == {}
    for name, code in sass.disassemble(architecture).items():
        assert not any(re.match(r"(ATOM[GS]?|REDG?)\.", i.opcode) for i in code), name


@pytest.mark.parametrize("architecture", sass.get_architectures())
def test_a_direct_kernel_reads_back_its_own_gradient(architecture):
    """A load through the read-only path could miss the block's earlier stores."""
    for name, code in sass.disassemble(architecture).items():
        if name.startswith("simt"):
            assert not any(re.match(r"LDG\..*CONSTANT", i.opcode) for i in code), name


@pytest.mark.parametrize("architecture", WITH_TENSOR_CORES)
@pytest.mark.parametrize("name", sass.MMA_KERNELS)
def test_the_mainloops_have_the_intended_instructions(architecture, name):
    mma_count, pair_count = sass.get_expected_counts(architecture, name)
    loop = sass.find_mainloop(sass.disassemble(architecture)[name])
    assert sass.count_mmas(loop) == mma_count
    expected_mma = "HGMMA.64x" if architecture == "sm_90a" else "HMMA.16816.F32"
    assert all(opcode.startswith(expected_mma) for opcode in loop if "MMA" in opcode)
    assert any(opcode.startswith("LDGSTS.E.BYPASS") for opcode in loop)
    assert loop["MUFU.RSQ"] == (pair_count if name.startswith("fused") else 0)
    assert not any(opcode.startswith(("LDG.", "LD.", "STG")) for opcode in loop)
    # Where ptxas cannot pipeline wgmma, it waits after every one.
    assert 3 * loop["WARPGROUP.DEPBAR.LE"] <= sum(n for opcode, n in loop.items() if "MMA" in opcode)


@pytest.mark.parametrize("architecture", WITH_TENSOR_CORES)
@pytest.mark.parametrize("dim", [16, 32, 64, 128])
def test_the_fused_kernel_has_eight_warps_per_sm(emulator, architecture, dim):
    """For mma.sync code, on the GPUs with the least shared memory: 100 KB per SM, less 1 KB per block."""
    gpu, shared_bytes = (H100, 228 << 10) if architecture == "sm_90a" else (Gpu(), 100 << 10)
    x = torch.empty(1, 4096, dim, device="meta")
    plan = emulator.run_reduction(create_reduction("ni_cw", x), x, gpu=gpu)
    register_count = -(-sass.get_resource_usage(architecture)[f"fused {dim}"]["REG"] // 8) * 8
    block_count = min(
        65_536 // (register_count * plan.thread_count), shared_bytes // (plan.shared_bytes + 1024)
    )
    assert block_count * plan.thread_count // 32 >= 8
