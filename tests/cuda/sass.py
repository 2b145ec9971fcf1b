"""Reads machine code. `python -m tests.cuda.sass` prints the instructions per pair of each mainloop."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from cwkernels import _C

KERNEL_NAME = re.compile(
    r"\d(simt_small_dim|simt_tiled|fused|unfused_derivatives|unfused_gradient)"
    r"I([fd]?)(?:(?:\w+MmaE)?Li(\d+))?"
)
MMA_KERNELS = [*(f"fused {dim}" for dim in (16, 32, 64, 128)), "unfused_derivatives", "unfused_gradient"]


def get_expected_counts(architecture, name):
    """Returns a lane's 16 x 8 x 16 MMAs and pairs in one mainloop iteration, for float32 with a gradient.

    The pairs of an unfused kernel count once per 32 coordinates.
    """
    if name.startswith("fused"):
        return 3 * int(name.split()[1]), 32
    return (192, 128) if architecture == "sm_90a" else (96, 64)


class Instruction(NamedTuple):
    address: int
    opcode: str
    text: str


def find_package_directory(package, file_pattern):
    """Returns the directory in which an installed package has a file, or None."""
    try:
        files = importlib.metadata.files(package)
    except importlib.metadata.PackageNotFoundError:
        return None
    return next(Path(path.locate()).parent for path in files if path.match(file_pattern))


def get_search_path():
    directories = [find_package_directory(f"nvidia-cuda-{t}", f"bin/{t}") for t in ("cuobjdump", "nvdisasm")]
    return os.pathsep.join([*map(str, filter(None, directories)), os.environ["PATH"]])


def has_tools():
    return all(shutil.which(tool, path=get_search_path()) for tool in ("cuobjdump", "nvdisasm"))


def run_cuobjdump(*arguments):
    return subprocess.check_output(["cuobjdump", *arguments], text=True, env={"PATH": get_search_path()})


def get_short_name(symbol):
    match = KERNEL_NAME.search(symbol)
    return " ".join(filter(None, match.groups())) if match else symbol


def is_compiled(symbol, architecture):
    """The kernels for the MMA instruction that an architecture does not use are empty."""
    return ("WarpMma" if architecture == "sm_90a" else "WarpgroupMma") not in symbol


def get_architectures():
    return [name for name in _C.cuda_architectures.split() if name.startswith("sm_")]


@functools.cache
def disassemble(architecture, binary=_C.__file__):
    kernels = {}
    for section in run_cuobjdump("-sass", "-arch", architecture, binary).split("Function : ")[1:]:
        symbol = section.split(maxsplit=1)[0]
        if is_compiled(symbol, architecture):
            lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+((?:@\S+ )?([\w.]+).*?)\s*;", section)
            kernels[get_short_name(symbol)] = [Instruction(int(a, 16), op, text) for a, text, op in lines]
    return kernels


@functools.cache
def get_resource_usage(architecture, binary=_C.__file__):
    """Returns figures such as REG and STACK for each kernel."""
    entries = re.findall(r"Function (\S+):\n(.*)", run_cuobjdump("-res-usage", "-arch", architecture, binary))
    return {
        get_short_name(symbol): {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", line)}
        for symbol, line in entries
        if is_compiled(symbol, architecture)
    }


def _get_branch_target(instruction):
    return int(instruction.text.split()[-1], 16) // 16 if instruction.opcode.startswith("BRA") else None


def _find_hot_path(code, first, last):
    """Returns the opcodes that inverse_sqrt without row weights executes from index `first` to `last`.

    That path has no other special function, the most MMAs and copies, and then the fewest instructions.
    """

    def rank_path(path):
        return (
            -path["MUFU.EX2"] - path["MUFU.RCP"],
            sum(count for opcode, count in path.items() if opcode.startswith(("HMMA", "HGMMA", "LDGSTS"))),
            path["MUFU.RSQ"] > 0,
            -path.total(),
        )

    paths = {first: Counter()}
    for index in range(first, last):
        if index not in paths:
            continue
        instruction, target = code[index], _get_branch_target(code[index])
        path = paths[index] + Counter([instruction.opcode])
        successors = [] if re.fullmatch(r"BRA 0x\w+|EXIT", instruction.text) else [index + 1]
        if target and target > index:
            successors.append(target)
        for successor in successors:
            paths[successor] = max(paths.get(successor, path), path, key=rank_path)
    return paths.get(last, Counter()) + Counter([code[last].opcode])


def count_mmas(opcodes):
    """In units of one warp's 16 x 8 x 16 product."""
    widths = {opcode: re.match(r"HMMA\.16(8)16|HGMMA\.64x(\d+)x16", opcode) for opcode in opcodes}
    return sum(opcodes[opcode] * int(match[1] or match[2]) // 8 for opcode, match in widths.items() if match)


def find_mainloop(code):
    """Returns the opcodes of one iteration of the loop around a barrier, if no column takes the fallback."""
    targets = [(_get_branch_target(instruction), index) for index, instruction in enumerate(code)]
    loops = [(first, last) for first, last in targets if first is not None and first < last]
    paths = [_find_hot_path(code, *loop) for loop in loops]
    with_barrier = [path for path in paths if any(opcode.startswith("BAR") for opcode in path)]
    return max(with_barrier, key=lambda path: (count_mmas(path), -path.total()))


if __name__ == "__main__":
    for architecture in get_architectures():
        for name in MMA_KERNELS if int(re.sub(r"\D", "", architecture)) >= 80 else ():
            loop = find_mainloop(disassemble(architecture)[name])
            pair_count = get_expected_counts(architecture, name)[1]
            other_count = sum(count for opcode, count in loop.items() if "MMA" not in opcode)
            mma_count = count_mmas(loop)
            register_count = get_resource_usage(architecture)[name]["REG"]
            print(
                f"{architecture} {name:20} {register_count} registers; per pair {mma_count / pair_count:.1f} "
                f"MMA and {other_count / pair_count:.1f} other instructions"
            )
