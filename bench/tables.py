"""Times the reading of text tables beside pandas, pyarrow and DuckDB, and measures its peak memory."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow.csv

from cwkernels.train import Reading
from cwkernels.train.data import read_samples

from .report import Row, create_option_parser, report_rows
from .timing import Call, measure_interleaved

DISTINCT_CELL_COUNT = 400_000  # Longer files repeat their rows, which costs every parser the same.
MAX_DUCKDB_COLUMN_COUNT = 1000  # Its time grows steeply with the width.

# In a new process, so that no allocator holds pages from an earlier read. Linux only.
MEASURE_PEAK_BYTES = """
import re, sys
from pathlib import Path
from cwkernels.train import Reading
from cwkernels.train.data import read_samples
from cwkernels.train.data.readers import tables
def get_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
resident_bytes = get_bytes("VmRSS")
read_samples(sys.argv[1], Reading(decimal_comma=sys.argv[2] == "True"))
print(get_bytes("VmHWM") - resident_bytes)
"""


@dataclass(frozen=True)
class Case:
    name: str
    row_count: int
    column_count: int
    float_format: str = "%.6g"
    is_mixed: bool = False
    is_quoted: bool = False
    decimal_comma: bool = False

    @property
    def dialect(self) -> tuple[str, str]:
        """The separator and the decimal mark."""
        return (";", ",") if self.decimal_comma else (",", ".")


CASES = [
    Case("6 digits", 1_000_000, 20),
    Case("17 digits", 1_000_000, 20, float_format="%.17g"),
    Case("mixed", 1_000_000, 20, is_mixed=True),
    Case("quoted", 200_000, 20, is_quoted=True),
    Case("decimal commas", 200_000, 20, decimal_comma=True),
    Case("small", 200, 10),
    Case("wide", 3000, 784),
    Case("very wide", 8, 30_000),
]
QUICK_CASES = [Case("mixed", 200, 8, is_mixed=True), Case("decimal commas", 200, 8, decimal_comma=True)]


def write_table(path: Path, case: Case) -> None:
    """A mixed table has equal parts of floats, floats with 5% missing, integers and categories."""
    generator = np.random.default_rng(0)
    is_repeated = case.row_count * case.column_count > 10 * DISTINCT_CELL_COUNT - 1
    row_count = DISTINCT_CELL_COUNT // case.column_count if is_repeated else case.row_count
    shape = row_count, case.column_count
    separator, decimal_mark = case.dialect
    cells = np.char.replace(np.char.mod(case.float_format, generator.normal(size=shape)), ".", decimal_mark)
    if case.is_mixed:
        cells[:, 1::4] = np.where(generator.random(shape) < 0.05, "", cells)[:, 1::4]
        cells[:, 2::4] = generator.integers(1000, size=shape)[:, 2::4]
        cells[:, 3::4] = generator.choice(["north", "south", "east", "west", "far east"], shape)[:, 3::4]
    with path.open("w", newline="") as file:
        quoting = csv.QUOTE_ALL if case.is_quoted else csv.QUOTE_MINIMAL
        writer = csv.writer(file, delimiter=separator, quoting=quoting, lineterminator="\n")
        writer.writerows([[f"x{index}" for index in range(case.column_count)], *cells.tolist()])
    body = path.read_bytes().partition(b"\n")[2]
    with path.open("ab") as file:
        file.writelines([body] * (case.row_count // row_count - 1))


def create_baselines(path: Path, case: Case) -> dict[str, Call]:
    """Each library is told the dialect, and stops at its own table, without making one matrix of it."""
    separator, decimal_mark = case.dialect
    baselines: dict[str, Call] = {
        "pandas": partial(pd.read_csv, path, sep=separator, decimal=decimal_mark),
        "pyarrow": partial(
            pyarrow.csv.read_csv,
            path,
            pyarrow.csv.ReadOptions(block_size=max(1 << 20, 100 * case.column_count)),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(decimal_point=decimal_mark),
        ),
    }
    if case.column_count <= MAX_DUCKDB_COLUMN_COUNT:
        baselines["duckdb"] = lambda: duckdb.read_csv(path, sep=separator, decimal=decimal_mark).fetchnumpy()
    return baselines


def measure_case(path: Path, case: Case, quick: bool) -> Row:
    write_table(path, case)
    read_table = partial(read_samples, path, Reading(decimal_comma=case.decimal_comma))
    seconds = measure_interleaved(
        {"cwkernels": read_table, **create_baselines(path, case)}, 0 if quick else 1
    )
    elapsed = seconds.pop("cwkernels")
    fastest = min(seconds, key=seconds.__getitem__)
    memory_ratio = None
    if case.row_count >= 1_000_000 and sys.platform == "linux":
        command = [sys.executable, "-c", MEASURE_PEAK_BYTES, str(path), str(case.decimal_comma)]
        memory_ratio = int(subprocess.check_output(command)) / (8 * case.row_count * case.column_count)
    return {
        "file": case.name,
        "rows": case.row_count,
        "columns": case.column_count,
        "cwkernels_ms": 1e3 * elapsed,
        **{
            f"{name}_ms": 1e3 * seconds[name] if name in seconds else None
            for name in ("pandas", "pyarrow", "duckdb")
        },
        "time_ratio": elapsed / seconds[fastest],
        "memory_ratio": memory_ratio,
    }


def measure_cases(quick: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        for case in QUICK_CASES if quick else CASES:
            yield measure_case(Path(directory, "table.csv"), case, quick)


if __name__ == "__main__":
    options = create_option_parser(__doc__).parse_args()
    report_rows(measure_cases(options.quick), options.out / "tables.csv")
