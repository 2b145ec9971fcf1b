"""The options, printed tables and CSV files that the benchmarks share."""

import argparse
import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .machine import describe_machine

Row = dict[str, Any]

# What a benchmark prints of the columns of comparison.summarize_times.
SPEEDUP_COLUMNS = ["cwkernels_ms", "fastest_baseline", "speedup", "public_speedup"]


def create_option_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).with_name("results"), help="the output directory"
    )
    parser.add_argument(
        "--quick", action="store_true", help="a smoke test, with small shapes and no torch.compile"
    )
    return parser


def parse_shape(text: str) -> tuple[int, int]:
    row_count, dim = map(int, text.split("x"))
    return row_count, dim


def _format_cell(value: object) -> str:
    """A float has 4 significant digits and keeps its decimal point, which tells it from a count."""
    return str(float(f"{value:.4g}")) if isinstance(value, float) else "" if value is None else str(value)


def report_rows(rows: Iterable[Row], path: Path, printed_columns: Iterable[str] | None = None) -> list[Row]:
    """Prints each row as it is measured, and then saves all columns with a description of the machine."""
    measured_rows: list[Row] = []
    description = describe_machine()
    print(f"\n{path.stem}: {description}")
    for row in rows:
        widths = {
            name: max(len(name), 26 if isinstance(row[name], str) else 8) for name in printed_columns or row
        }
        if not measured_rows:
            print(*(name.rjust(width) for name, width in widths.items()))
        print(*(_format_cell(row[name]).rjust(width) for name, width in widths.items()), flush=True)
        measured_rows.append(row)
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = list(dict.fromkeys(name for row in measured_rows for name in row))
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*columns, "machine"])
        for row in measured_rows:
            writer.writerow([*(_format_cell(row.get(name)) for name in columns), description])
    return measured_rows
