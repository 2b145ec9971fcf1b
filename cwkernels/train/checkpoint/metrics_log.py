"""metrics.jsonl: one JSON object per epoch."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..files import open_atomic_writer, report_write_errors
from .directory import METRICS_NAME


def _encode_line(metrics: Mapping[str, float]) -> bytes:
    return json.dumps(metrics).encode() + b"\n"


def read_metrics(run_directory: Path) -> list[dict[str, float]]:
    """The intact lines. A crash or a full disk can leave a line incomplete."""
    path, history = run_directory / METRICS_NAME, []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            metrics = json.loads(line)
            if isinstance(metrics, dict) and "epoch" in metrics:
                history.append(metrics)
    return history


def append_metrics(run_directory: Path, metrics: Mapping[str, float]) -> None:
    path = run_directory / METRICS_NAME
    with report_write_errors(path), path.open("ab") as file:
        file.write(_encode_line(metrics))
        file.flush()
        os.fsync(file.fileno())


def truncate_metrics(run_directory: Path, last_epoch: int) -> None:
    """Remove damaged lines, and those of epochs after `last_epoch`, which will be trained again."""
    lines = [_encode_line(each) for each in read_metrics(run_directory) if each["epoch"] <= last_epoch]
    with open_atomic_writer(run_directory / METRICS_NAME) as file:
        file.writelines(lines)
