"""Times ni_cw in this checkout beside another checkout's build, each in its own processes."""

import contextlib
import functools
import json
import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor

from . import inputs
from .report import Row, create_option_parser, report_rows
from .timing import measure_rounds

ROOT = Path(__file__).resolve().parents[1]
GROUPS = ("benchmark", "random", "hard")
RANDOM_SHAPE_COUNT, HARD_SHAPE_COUNT = 10, 3
ROW_COUNT_RANGE, DIM_RANGE = (1000, 6000), (32, 600)
ROUND_COUNT = 8  # per case and process
DATA_GENERATORS: dict[str, Callable[[int, int], Tensor]] = {
    "normal": torch.randn,
    "clustered": inputs.draw_clusters,
    "rank 2": inputs.draw_low_rank,
    "repeated rows": inputs.draw_repeated_rows,
    "heavy tails": inputs.draw_heavy_tails,
}


class Case(NamedTuple):
    group: str
    data: str
    n: int
    d: int


def list_cases(seed: int, quick: bool) -> list[Case]:
    """The random shapes are log-uniform, so that a new `seed` gives shapes that no kernel was tuned on."""
    if quick:
        return [Case("benchmark", "normal", 128, 8), *(Case("hard", data, 50, 8) for data in DATA_GENERATORS)]
    generator = random.Random(seed)
    shapes = [
        [
            round(math.exp(generator.uniform(*map(math.log, bounds))))
            for bounds in (ROW_COUNT_RANGE, DIM_RANGE)
        ]
        for _ in range(RANDOM_SHAPE_COUNT)
    ]
    hard_data = [data for data in DATA_GENERATORS if data != "normal"]
    return [
        *(Case("benchmark", "normal", *shape) for shape in inputs.SHAPES),
        *(Case("random", "normal", *shape) for shape in sorted(shapes)),
        *(Case("hard", data, *shape) for data in hard_data for shape in sorted(shapes[:HARD_SHAPE_COUNT])),
    ]


class Worker:
    """A process of bench.build_worker, which imports cwkernels from `directory`."""

    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        command = [sys.executable, "-m", "bench.build_worker", directory]
        self.directory = directory
        self.process = stack.enter_context(
            subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def read_reply(self) -> str:
        if reply := self.process.stdout.readline().strip():
            return reply
        raise SystemExit(f"the worker for {self.directory} exited with status {self.process.wait()}")

    def measure_seconds(self, input_path: Path, call_count: int) -> float:
        print(json.dumps([str(input_path), call_count]), file=self.process.stdin, flush=True)
        return float(self.read_reply())


def measure_cases(
    cases: list[Case], other_directory: Path, process_count: int, seconds_each: float
) -> list[Row]:
    """Returns each build's minimum time. A process's memory layout biases its times, so each has several."""
    rounds: dict[tuple[Case, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as input_directory:
        paths = {case: Path(input_directory, f"{index}.pt") for index, case in enumerate(cases)}
        for case, path in paths.items():
            torch.save(DATA_GENERATORS[case.data](case.n, case.d), path)
        for process_index in range(process_count):
            with contextlib.ExitStack() as stack:
                workers = {"this": Worker(ROOT, stack), "other": Worker(other_directory, stack)}
                versions = {name: worker.read_reply() for name, worker in workers.items()}
                for case, path in paths.items():
                    names = sorted(workers, reverse=process_index % 2 == 1)
                    timers = {name: functools.partial(workers[name].measure_seconds, path) for name in names}
                    for name, seconds in measure_rounds(timers, seconds_each, ROUND_COUNT).items():
                        rounds.setdefault((case, name), []).extend(seconds)
            print(f"finished process pair {process_index + 1} of {process_count}", flush=True)
    return [
        case._asdict()
        | {f"{name}_ms": 1e3 * min(rounds[case, name]) for name in ("this", "other")}
        | {
            "speedup": min(rounds[case, "other"]) / min(rounds[case, "this"]),
            "other_version": versions["other"],
        }
        for case in cases
    ]


def summarize_groups(rows: list[Row]) -> Iterator[Row]:
    for group, data in dict.fromkeys((row["group"], row["data"]) for row in rows):
        speedups = [row["speedup"] for row in rows if (row["group"], row["data"]) == (group, data)]
        yield {
            "shapes": "benchmark" if group == "benchmark" else "random",
            "data": data,
            "shape_count": len(speedups),
            "other_version": rows[0]["other_version"],
            "min_speedup": min(speedups),
            "mean_speedup": geometric_mean(speedups),
            "max_speedup": max(speedups),
        }


def main() -> None:
    parser = create_option_parser(__doc__)
    parser.add_argument("directory", type=Path, help="a checkout whose cwkernels/ holds a built extension")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS, help="default: all")
    parser.add_argument("--seed", type=int, default=0, help="selects the random shapes and the data")
    parser.add_argument("--processes", type=int, default=3, help="processes per build (default: 3)")
    parser.add_argument("--seconds", type=float, default=0.1, help="per case and process (default: 0.1)")
    options = parser.parse_args()
    if options.processes < 1:
        parser.error(f"--processes must be at least 1, got {options.processes}")
    for directory in ROOT, options.directory:
        if not any(directory.glob("cwkernels/_C*.so")):
            parser.error(f"{directory} has no cwkernels/_C*.so; run `pip install -e .` in that checkout")
    torch.manual_seed(options.seed)
    cases = [case for case in list_cases(options.seed, options.quick) if case.group in options.groups]
    process_count, seconds_each = (1, 0) if options.quick else (options.processes, options.seconds)
    rows = measure_cases(cases, options.directory.resolve(), process_count, seconds_each)
    report_rows(rows, options.out / "builds.csv")
    report_rows(summarize_groups(rows), options.out / "builds_summary.csv")


if __name__ == "__main__":
    main()
