"""Prints the Markdown tables for a result file of `bench.gpu`: `python -m bench.gpu_tables gpu.json`."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .markdown import format_number, format_table

Results = dict[str, Any]
Row = dict[str, Any]

MAX_SIMT_DIM = 8  # No tensor core is used up to this D.
INPUT_NAMES = ("float32", "bfloat16", "clustered")


def list_rows(results: Results) -> list[Row]:
    return [
        row
        for section in ("cwkernels", "interfaces", "statistics", "comparisons")
        for row in results[section]
    ]


def compute_speedups(seconds: dict[str, float]) -> dict[str, float | None]:
    """Each baseline's time over that of cwkernels. Every baseline but Triton's kernel is a torch form."""
    baselines = [name for name in seconds if name != "cwkernels"]
    groups = {
        "fastest baseline": baselines,
        "best torch form": [name for name in baselines if name != "triton"],
        "eager": ["eager_gram"],
        "Triton": ["triton"],
    }
    speedups = {}
    for label, names in groups.items():
        times = [seconds[name] for name in names if name in seconds]
        speedups[label] = min(times) / seconds["cwkernels"] if times and "cwkernels" in seconds else None
    return speedups


def compute_peak_fraction(row: Row, peak_flops: float) -> float | None:
    """Nominal work over device time and peak: 2 products x 3 float16 MMAs x 2 N² D flop in float32."""
    seconds = row["device_seconds"].get("float32")
    if seconds is None or row["d"] <= MAX_SIMT_DIM:
        return None
    return 12 * row["n"] ** 2 * row["d"] / seconds / peak_flops


def format_titled_table(title: str, rows: list[dict[str, str]]) -> str:
    return f"{title}:\n\n{format_table(rows)}" if rows else ""


def format_shape(row: Row) -> dict[str, str]:
    return {"N": f"{row['n']:,}", "D": f"{row['d']:,}"}


def format_microseconds(seconds: dict[str, float], names: Iterable[str], suffix: str = "") -> dict[str, str]:
    return {name + suffix: format_number(seconds.get(name), 1e6) for name in names}


def format_cwkernels_table(results: Results) -> str:
    rows = [
        format_shape(row)
        | format_microseconds(row["wall_seconds"], INPUT_NAMES, " wall")
        | format_microseconds(row["device_seconds"], INPUT_NAMES, " device")
        | {"empty Function wall": format_number(row["wall_seconds"]["empty_function"], 1e6)}
        | {"% of peak": format_number(compute_peak_fraction(row, results["peak_flops"]), 100)}
        for row in results["cwkernels"]
    ]
    return format_titled_table("cwkernels alone, in µs", rows)


def format_comparison_tables(comparisons: list[Row], kind: str) -> list[str]:
    """`kind` is "wall" or "device"."""
    times, speedups = [], []
    for row in comparisons:
        if seconds := row[f"{kind}_seconds"]:
            times.append(format_shape(row) | format_microseconds(seconds, seconds))
            ratios = {label: format_number(ratio) for label, ratio in compute_speedups(seconds).items()}
            speedups.append(format_shape(row) | ratios)
    return [
        format_titled_table(f"{kind.capitalize()} time in float32, in µs", times),
        format_titled_table(f"Speedup of cwkernels in {kind} time", speedups),
    ]


def format_interface_table(interfaces: list[Row]) -> str:
    names = dict.fromkeys(name for row in interfaces for name in row["wall_seconds"])
    columns = {f"{row['n']:,} x {row['d']:,}": row["wall_seconds"] for row in interfaces}
    rows = [
        {"Interface": name} | {label: format_number(times.get(name), 1e6) for label, times in columns.items()}
        for name in names
    ]
    return format_titled_table("Wall time by interface, in µs", rows)


def format_statistic_table(statistics: list[Row], kind: str) -> str:
    """`kind` is "wall" or "device"."""
    rows = [
        {"Statistic": row["statistic"]}
        | format_shape(row)
        | format_microseconds(seconds, seconds)
        | {"speedup": format_number(compute_speedups(seconds)["fastest baseline"])}
        | {"gradient error": format_number(row["gradient_errors"].get("cwkernels"))}
        for row in statistics
        if (seconds := row[f"{kind}_seconds"])
    ]
    return format_titled_table(f"{kind.capitalize()} time of the other statistics, in µs", rows)


def format_error_table(results: Results) -> str:
    rows: dict[tuple[int, int], dict[str, str]] = {}
    for row in results["cwkernels"] + results["comparisons"]:
        errors = {
            name: f"{error:.0e}" for name, error in row["gradient_errors"].items() if name != "cwkernels"
        }
        rows.setdefault((row["n"], row["d"]), format_shape(row)).update(errors)
    return format_titled_table(
        "Relative gradient error of cwkernels by input, then of each baseline", [*rows.values()]
    )


def format_notes(results: Results) -> str:
    notes = [
        f"- {row['n']:,} x {row['d']:,}, {row.get('statistic', 'ni_cw')}, "
        f"{name} {label}: {' '.join(message.split())}"
        for row in list_rows(results)
        for key, label in (("failures", "FAILED"), ("skipped", "skipped"), ("not_captured", "not captured"))
        for name, message in row.get(key, {}).items()
    ]
    return "\n".join(
        notes + [f"- {n:,} x {dim:,}: baselines not measured" for n, dim in results["not_measured"]]
    )


def format_tables(results: Results) -> str:
    parts = [
        f"GPU: {results['gpu']}. torch {results['torch']}. CUDA sources {results['cuda_sources_sha256']}. "
        f"Measured float16 peak: {format_number(results['peak_flops'], 1e-12)} TFLOP/s.",
        format_cwkernels_table(results),
        *format_comparison_tables(results["comparisons"], "wall"),
        *format_comparison_tables(results["comparisons"], "device"),
        format_interface_table(results["interfaces"]),
        *(format_statistic_table(results["statistics"], kind) for kind in ("wall", "device")),
        format_error_table(results),
        format_notes(results),
    ]
    return "\n\n".join(part for part in parts if part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="the JSON file that bench.gpu wrote")
    print(format_tables(json.loads(parser.parse_args().path.read_text())))


if __name__ == "__main__":
    main()
