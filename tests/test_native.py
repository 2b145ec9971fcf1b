"""The C++ alone: under sanitizers, from a second compiler, and NEON under emulation."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import cwkernels

pytestmark = pytest.mark.native


def require(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        # CI installs them all, so there a missing one must not pass unnoticed.
        (pytest.fail if os.environ.get("CWKERNELS_REQUIRE_TOOLS") else pytest.skip)(
            f"needs {', '.join(missing)}"
        )


def build_and_check(build_directory, compiler, flags, *options, launcher=(), only=()):
    require("cmake", "ninja", compiler, *launcher)
    source = Path(__file__).with_name("native")
    configure = ["cmake", "-GNinja", "-S", source, "-B", build_directory, f"-DCMAKE_CXX_COMPILER={compiler}"]
    subprocess.run([*configure, f"-DCMAKE_CXX_FLAGS={flags}", *options], check=True)
    subprocess.run(["cmake", "--build", build_directory], check=True)
    result = subprocess.run([*launcher, build_directory / "check", *only], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return [line.removeprefix("checked ") for line in result.stdout.splitlines()]


def test_every_instruction_set_under_sanitizers(tmp_path):
    # ASan detects what the two excluded checks would, and they are slow to compile.
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize=null,object-size -fno-sanitize-recover=all"
    assert build_and_check(tmp_path, "c++", flags) == cwkernels.build_info()["instruction_sets"]


def test_clang_and_the_vector_width_of_avx512(tmp_path):
    checked = build_and_check(tmp_path, "clang++", "-O2", "-DGENERIC_64_BYTE_VECTORS=ON")
    assert checked == cwkernels.build_info()["instruction_sets"]


def test_no_races(tmp_path):
    """The schedules are the same code for every instruction set."""
    name = cwkernels.build_info()["instruction_set"]
    option = f"-DONLY_INSTRUCTION_SET={name}"
    assert build_and_check(tmp_path, "c++", "-O1 -fsanitize=thread", option, only=[name]) == [name]


def test_neon(tmp_path):
    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    checked = build_and_check(
        tmp_path, "aarch64-linux-gnu-g++", "-O3 -static", *cross, launcher=["qemu-aarch64"]
    )
    assert checked == ["neon"]
