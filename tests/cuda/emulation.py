"""Builds csrc/cuda for the host, with emulator/ replacing the CUDA toolkit, and runs it."""

import copy
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from cwkernels import _C

SOURCE_DIRECTORY = Path(__file__).parents[2] / "csrc"
EMULATOR_DIRECTORY = Path(__file__).parent / "emulator"

SANITIZER_FLAGS = {
    "address": [
        "-fsanitize=address,alignment,bounds,shift,signed-integer-overflow",
        "-fno-sanitize-recover=all",
    ],
    "thread": ["-fsanitize=thread"],
}
COMMON_FLAGS = [
    "-std=c++17",
    "-march=native",
    "-fno-strict-aliasing",
    "-Wno-unknown-pragmas",
    "-fcf-protection=none",
    '-DCW_CUDA_ARCHITECTURES="sm_80 sm_90"',
]
UNSANITIZED_FLAGS = ["-O3", "-fopenmp-simd", "-fno-trapping-math", "-fno-tree-loop-distribute-patterns"]
ENVIRONMENT = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1 history_size=0"}


class Gpu(NamedTuple):
    """The default has few SMs, so that small problems already take several splits, waves and tile chunks."""

    architecture: int = 80
    code_architecture: int = 80
    has_warpgroup_mma: bool = False
    sm_count: int = 4
    blocks_per_sm: int = 2
    shared_bytes: int = 99 << 10
    load_error: int = 0
    has_old_driver: bool = False
    adder_term_count: int = 8
    adder_bit_count: int = 24


AMPERE = Gpu()
TURING = Gpu(architecture=75, code_architecture=75, shared_bytes=64 << 10)
HOPPER = Gpu(90, 90, has_warpgroup_mma=True, shared_bytes=227 << 10, adder_term_count=16, adder_bit_count=25)
H100 = HOPPER._replace(sm_count=132, blocks_per_sm=3)
GPUS_BY_MMA = {"warp": AMPERE, "warpgroup": HOPPER}


def get_error_code(name):
    """Returns the value of a cudaError_t in emulator/gpu.h."""
    header = (EMULATOR_DIRECTORY / "gpu.h").read_text()
    return re.findall(r"^  (cuda[A-Z]\w+),$", header, re.MULTILINE).index(name)


class Result(NamedTuple):
    value: torch.Tensor | None
    grad_x: torch.Tensor | None
    grad_y: torch.Tensor | None
    workspace_bytes: int
    mma_count: int
    fallback_count: int  # warp tiles that failed the cancellation check
    bank_conflict_count: int
    query_count: int  # runtime calls other than launches and device selection, once the plan exists
    thread_count: int  # per block of Plan::pair_kernel
    shared_bytes: int  # likewise
    launch_counts: dict[str, int]
    block_counts: dict[str, int]  # over all launches of each kernel


class EmulationError(Exception):
    """The error output of a sanitizer, the emulator or the host code."""


class StaleBugError(Exception):
    """An injected bug no longer matches the source. No test expects this exception."""


class Bug(NamedTuple):
    """Replaces `old` by `new` in a file of csrc/cuda, whatever the file's comments and whitespace."""

    file_name: str
    old: str
    new: str

    def apply(self, source):
        code = re.sub(r"//.*", "", source)
        pattern = r"\s*".join(map(re.escape, re.findall(r"\w+|\S", self.old)))
        code, match_count = re.subn(pattern, lambda _: self.new, code)
        if match_count != 1:
            raise StaleBugError(
                f"expected {self.old!r} once in {self.file_name}, found {match_count} matches"
            )
        return code


def run_commands(commands):
    def run_command(command):
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode != 0:
            raise RuntimeError(process.stderr)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run_command, commands))


def serialize_tensors(tensors):
    return b"".join(tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for tensor in tensors)


def deserialize_tensors(data, tensors):
    """Fills `tensors` from the bytes in `data`."""
    targets = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    sources = torch.frombuffer(bytearray(data), dtype=torch.uint8).split([len(target) for target in targets])
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def stack_coefficients(coefficients, batch_size):
    """Returns the [batch_size, 7] array of Buffers::coefficients."""
    return torch.stack([torch.as_tensor(c, dtype=torch.float64).expand(batch_size) for c in coefficients], 1)


class Emulator:
    def __init__(self, build_directory, sanitizer):
        self.sanitizer, self.object_paths = sanitizer, {}
        self._build_executable(build_directory)

    def inject_bugs(self, build_directory, *bugs, rebuilt_file=None):
        """Returns a build with `bugs` in one translation unit: `rebuilt_file`, or the first bug's file."""
        emulator = copy.deepcopy(self)
        emulator._build_executable(build_directory, bugs, rebuilt_file or bugs[0].file_name)
        return emulator

    def _build_executable(self, build_directory, bugs=(), rebuilt_file=None):
        source_directory = shutil.copytree(SOURCE_DIRECTORY, build_directory / "csrc")
        shutil.copy(EMULATOR_DIRECTORY / "ptx.cuh", source_directory / "cuda" / "common")
        shutil.copy(EMULATOR_DIRECTORY / "portability.h", source_directory)
        paths = [*source_directory.glob("cuda/*/*"), *EMULATOR_DIRECTORY.glob("*.cpp")]
        paths_by_name = {path.name: path for path in sorted(paths)}
        for bug in bugs:
            path = paths_by_name[bug.file_name]
            path.write_text(bug.apply(path.read_text()))

        sanitizer_flags, commands = SANITIZER_FLAGS[self.sanitizer], []
        compiler = ["g++", *COMMON_FLAGS, f"-I{EMULATOR_DIRECTORY}", f"-I{source_directory}", "-xc++", "-c"]
        for name in [rebuilt_file] if bugs else [n for n in paths_by_name if n.endswith((".cu", ".cpp"))]:
            self.object_paths[name] = build_directory / f"{name}.o"
            is_unsanitized = name in ("simt.cpp", "collectives.cpp")
            flags = UNSANITIZED_FLAGS if is_unsanitized else ["-O1", "-g1", *sanitizer_flags]
            commands.append([*compiler, *flags, paths_by_name[name], "-o", self.object_paths[name]])
        run_commands(commands)
        self.executable = build_directory / "emulate"
        run_commands([["g++", *sanitizer_flags, *self.object_paths.values(), "-o", self.executable]])

    def run_reduction(
        self,
        reduction,
        x,
        y=None,
        needs_grad=(True, True),
        *,
        has_float64_value=False,
        gpu=AMPERE,
        seed=0,
        **plan_options,
    ):
        """For inputs of shape [B, N, D]. For meta tensors the launches are validated, but not run."""
        function, (batch_size, x_row_count, dim) = reduction.function, x.shape
        needs_grad = needs_grad[0], needs_grad[1] and y is not None
        arguments = {
            **gpu._asdict(),
            **{f"plan.{name}": value for name, value in plan_options.items()},
            "pairing": getattr(_C.Pairing, reduction.pairing),
            "dtype": getattr(_C.Dtype, str(x.dtype).removeprefix("torch.")),
            "input_bytes": x.element_size(),
            "radial_function": _C.radial_functions.index(function.name),
            "parameter_count": len(function.parameters),
            "batch_size": batch_size,
            "x_row_count": x_row_count,
            "y_row_count": 0 if y is None else y.shape[1],
            "dim": dim,
            "needs_grad_x": needs_grad[0],
            "needs_grad_y": needs_grad[1],
            "has_x_weights": reduction.x_weights is not None,
            "has_y_weights": reduction.y_weights is not None,
            "has_device_coefficients": reduction.is_dynamic,
            "has_float64_value": has_float64_value,
            "is_nonnegative": reduction.is_nonnegative,
            "runs_kernels": not x.is_meta,
            "seed": seed,
        }
        result_dtype = torch.promote_types(x.dtype, torch.float32)
        constants = [function.cancellation_tolerance, *(p for pair in function.parameters for p in pair)]
        inputs = [torch.tensor(constants, dtype=torch.float64)]
        inputs.append(stack_coefficients(reduction.coefficients, batch_size if reduction.is_dynamic else 1))
        outputs = [None] * 3
        if not x.is_meta:
            inputs += [x] if y is None else [x, y]
            inputs += [
                w.to(result_dtype) for w in (reduction.x_weights, reduction.y_weights) if w is not None
            ]
            outputs[0] = torch.empty(batch_size, dtype=torch.float64 if has_float64_value else result_dtype)
            for index, rows in enumerate([x, y]):
                outputs[1 + index] = (
                    torch.empty(rows.shape, dtype=result_dtype) if needs_grad[index] else None
                )

        command = [self.executable, *(f"{name}={int(value)}" for name, value in arguments.items())]
        process = subprocess.run(
            command, input=serialize_tensors(inputs), capture_output=True, env=ENVIRONMENT
        )
        if process.returncode != 0:
            raise EmulationError(f"exit status {process.returncode}: {process.stderr.decode()[:4000]}")
        report, _, data = process.stdout.partition(b"\n")
        if not x.is_meta:
            deserialize_tensors(data, [output for output in outputs if output is not None])
        return Result(*outputs, **json.loads(report))
