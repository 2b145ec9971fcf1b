"""The CMake logic of the CUDA backend: which nvcc, which architectures, and why a build has no CUDA."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from .test_native import require

ROOT = Path(__file__).parents[1]
BUILD_VARIABLES = ("CUDAARCHS", "TORCH_CUDA_ARCH_LIST", "CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS")
NVCC_ARCHITECTURES = " ".join(f"compute_{number}" for number in (52, 75, 80, 86, 87, 89, 90, 103, 100))

# cmake/cuda.cmake, with a program that prints the extension's compile definition in the extension's stead.
PROJECT = f"""
cmake_minimum_required(VERSION 3.24)
project(stand_in LANGUAGES CXX)
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM ${{PROGRAM_SEARCH_MODE}})
add_executable(_C main.cpp)
include("{ROOT}/cmake/cuda.cmake")
"""
MAIN = """
#include <cstdio>
#ifdef CW_WITH_CUDA
int main() { std::fputs("with CUDA", stdout); }
#else
int main() { std::fputs(CW_CUDA_UNAVAILABLE_REASON, stdout); }
#endif
"""


@pytest.fixture(autouse=True)
def default_build_settings(monkeypatch):
    require("cmake", "ninja")
    for name in BUILD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def write_failing_nvcc(directory, message, release="12.4"):
    """An nvcc that reports `release`, and fails every compilation with `message`."""
    banner = f"Cuda compilation tools, release {release}, V{release}.1"
    body = f"[ $1 = --version ] && echo {banner} && exit\ncat >&2 <<'END'\n{message}\nEND\nexit 1"
    return write_script(directory / "nvcc", body)


def run_cmake(*arguments, **environment):
    """Return the exit status, and the output without CMake's line wrapping."""
    result = subprocess.run(
        ["cmake", *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    return result.returncode, " ".join((result.stdout + result.stderr).split())


def configure_project(directory, *options, **environment):
    (directory / "CMakeLists.txt").write_text(PROJECT)
    (directory / "main.cpp").write_text(MAIN)
    return run_cmake("-GNinja", "-S", directory, "-B", directory / "build", *options, **environment)


def build_and_run_project(directory, *options, **environment):
    status, output = configure_project(directory, *options, **environment)
    assert status == 0, output
    subprocess.run(["cmake", "--build", directory / "build"], check=True)
    return subprocess.check_output([directory / "build" / "_C"], text=True)


def choose_architectures(directory, cards, environment):
    write_script(directory / "nvcc", f"echo {NVCC_ARCHITECTURES}")
    write_script(directory / "nvidia-smi", f"echo {cards}")
    (directory / "choose.cmake").write_text(
        f'cmake_minimum_required(VERSION 3.24)\ninclude("{ROOT}/cmake/cuda_architectures.cmake")\n'
        'choose_cuda_architectures(nvcc chosen names)\nmessage("<${chosen}> <${names}>")'
    )
    return run_cmake(
        "-P", directory / "choose.cmake", PATH=f"{directory}:{os.environ['PATH']}", **environment
    )


ALL = "sm_75 sm_80 sm_86 sm_87 sm_89 sm_90 sm_100 sm_103 compute_100"
COMMON = "sm_75 sm_80 sm_90 sm_100 compute_100"


@pytest.mark.parametrize(
    ("environment", "cards", "expected"),
    [
        ({}, "", COMMON),
        ({}, "9.0 8.6 9.0", "sm_86 sm_90 compute_90"),
        ({}, "13.0", COMMON),
        ({"CUDAARCHS": "80-real;90-virtual", "TORCH_CUDA_ARCH_LIST": "7.5"}, "8.6", "sm_80 compute_90"),
        ({"CUDAARCHS": "native", "TORCH_CUDA_ARCH_LIST": "7.5"}, "8.6", "sm_86 compute_86"),
        ({"CUDAARCHS": "all"}, "8.6", ALL),
        ({"CUDAARCHS": "all-major"}, "8.6", COMMON),
        ({"TORCH_CUDA_ARCH_LIST": "5.2 8.0;9.0+PTX"}, "8.6", "sm_80 sm_90 compute_90"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere"}, "7.5", "sm_80 sm_86 compute_86"),
        ({"TORCH_CUDA_ARCH_LIST": "Ampere+Tegra"}, "7.5", "sm_87"),
        ({"TORCH_CUDA_ARCH_LIST": "Pascal Turing;8.0 Ada"}, "", "sm_75 sm_80 sm_89 compute_75 compute_89"),
        ({"TORCH_CUDA_ARCH_LIST": "Hopper Blackwell"}, "", "sm_90 sm_100 sm_103 compute_90"),
        ({"TORCH_CUDA_ARCH_LIST": "All"}, "8.6", ALL),
        ({"TORCH_CUDA_ARCH_LIST": "Auto"}, "8.6", "sm_86 compute_86"),
    ],
)
def test_the_choice_of_architectures(tmp_path, environment, cards, expected):
    status, output = choose_architectures(tmp_path, cards, environment)
    assert status == 0 and f"<{expected}>" in output


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "90"),
        ({"CUDAARCHS": "75;90"}, "75;90"),
        ({"CUDAARCHS": "90a-real"}, "90a-real"),
        ({"CUDAARCHS": "90a"}, "90a-real;90-virtual"),
        ({"CUDAARCHS": "90a-virtual"}, "90-virtual"),
        ({"CUDAARCHS": "all-major"}, "75-real;80-real;90-real;100"),
        ({"TORCH_CUDA_ARCH_LIST": "9.0 9.0a"}, "90a-real"),
        ({"TORCH_CUDA_ARCH_LIST": "Hopper"}, "90"),
    ],
)
def test_sm_90a_is_built_only_on_request_and_its_ptx_is_compute_90(tmp_path, environment, expected):
    status, output = choose_architectures(tmp_path, "9.0", environment)
    assert status == 0 and f"<{expected}>" in output


@pytest.mark.parametrize(
    ("environment", "named"), [({"CUDAARCHS": "52"}, "52"), ({"TORCH_CUDA_ARCH_LIST": "Amper"}, "Amper")]
)
def test_a_list_without_a_supported_architecture_is_an_error(tmp_path, environment, named):
    status, output = choose_architectures(tmp_path, "8.6", environment)
    assert status != 0 and f"cannot be built for the CUDA architectures '{named}'" in output


@pytest.mark.native
def test_a_build_with_cuda_off_records_that(tmp_path):
    assert build_and_run_project(tmp_path, "-DCW_CUDA=off") == "CW_CUDA=OFF was set"


@pytest.mark.native
def test_a_build_without_nvcc_records_that(tmp_path):
    hide_programs = f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DPROGRAM_SEARCH_MODE=ONLY"
    assert build_and_run_project(tmp_path, *hide_programs).startswith("nvcc was not found")


@pytest.mark.native
@pytest.mark.parametrize(
    ("release", "message", "expected"),
    [
        ("11.8", "", "is release 11.8, and 12.0 or later is required"),
        ("unknown", "", "reports no nvcc release"),
        ("12.4", "nvcc fatal   : Unsupported host compiler", "'fatal : Unsupported host compiler'"),
        ("12.4", 'a.h(3): error: "b" in #c; $<d> ${e} [f \\ ‘g’\nline 2', "'error: b in c d e f g '"),
        ("12.4", "Segmentation fault", "'exit status 1 Segmentation fault'"),
    ],
    ids=["too_old", "no_release", "fatal", "special_characters", "crash"],
)
def test_an_unusable_nvcc_gives_a_cpu_build_unless_cuda_is_on(tmp_path, release, message, expected):
    nvcc = write_failing_nvcc(tmp_path, message, release)
    assert expected in build_and_run_project(tmp_path, CUDACXX=nvcc)
    status, output = configure_project(tmp_path, "-DCW_CUDA=ON", CUDACXX=nvcc)
    assert status != 0 and "CW_CUDA is ON, but" in output and "nvcc" in output


@pytest.mark.native
def test_a_real_nvcc_that_rejects_the_host_compiler_gives_a_cpu_build(tmp_path):
    require("nvcc", "g++")
    compiler = write_script(tmp_path / "g++", f'exec {shutil.which("g++")} -U__GNUC__ -D__GNUC__=99 "$@"')
    reason = build_and_run_project(tmp_path, CUDAHOSTCXX=compiler)
    assert "unsupported GNU version" in reason and "CUDAHOSTCXX" in reason


@pytest.mark.native
def test_the_check_of_nvcc_takes_the_users_flags(tmp_path):
    """Otherwise CUDAFLAGS=-allow-unsupported-compiler could not override a rejection."""
    body = '[ $1 = --version ] && echo release 12.4 && exit\necho "error: $*"\nexit 1'
    nvcc = write_script(tmp_path / "nvcc", body)
    reason = build_and_run_project(
        tmp_path, "-DCMAKE_CUDA_HOST_COMPILER=g++-9", CUDACXX=nvcc, CUDAFLAGS="-allow-unsupported-compiler"
    )
    assert "-allow-unsupported-compiler -ccbin=g++-9" in reason


@pytest.mark.native
def test_the_cuda_backend_builds_with_the_oldest_supported_toolkit(tmp_path):
    nvcc = os.environ.get("CWKERNELS_OLDEST_NVCC", "nvcc-12.0")
    require(nvcc)
    assert "release 12.0" in subprocess.check_output([nvcc, "--version"], text=True)
    output = build_and_run_project(tmp_path, "-DCW_CUDA=ON", CUDACXX=shutil.which(nvcc), CUDAARCHS="90a-real")
    assert output == "with CUDA"
