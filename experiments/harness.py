"""What the experiments share: their options, a result file that survives interruption, and training."""

import argparse
import csv
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cwkernels.train import CollapseError, Config, Model, fit

Row = dict[str, Any]

# These turn off the trainer's defaults that the papers do not have.
PLAIN_AUTOENCODER: Row = {"center_pixels": False, "linear_skip": False}
PLAIN_FGAN: Row = {"center_pixels": False, "gradient_penalty": 0, "ema_decay": 0}


def options(description: str | None, arguments: Sequence[str] | None, **data: str) -> argparse.Namespace:
    """Parse the command line. Each keyword adds an option for a data set, with that default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a few seconds, offline: only checks the script")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/experiments"), help="folder for results (default: %(default)s)"
    )
    for name, default in data.items():
        parser.add_argument(
            f"--{name.replace('_', '-')}", default=default, help="a name or a path (default: %(default)s)"
        )
    parsed = parser.parse_args(arguments)
    parsed.out.mkdir(parents=True, exist_ok=True)
    return parsed


def _parsed(cell: str) -> Any:
    for kind in (int, float):
        try:
            return kind(cell)
        except ValueError:
            pass
    return cell


class Results:
    """A CSV file with a row per run. Runs that it already has are not repeated."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[Row] = []  # those asked for this time
        self.stored: list[Row] = []
        if path.exists():
            with path.open(newline="") as file:
                self.stored = [{k: _parsed(v) for k, v in row.items() if v} for row in csv.DictReader(file)]

    def measure(self, run: Callable[..., Row], **settings: Any) -> Row:
        """The settings, what `run(**settings)` returns, and its CPU time."""
        row = next((row for row in self.stored if settings.items() <= row.items()), None)
        if row is None:
            start = time.process_time()
            scores = {k: float(f"{v:.5g}") if isinstance(v, float) else v for k, v in run(**settings).items()}
            row = settings | scores | {"cpu_seconds": round(time.process_time() - start, 1)}
            print(*(f"{name}={value}" for name, value in row.items()), flush=True)
            self.stored.append(row)
            self._save()
        self.rows.append(row)
        return row

    def _save(self) -> None:
        draft = self.path.with_suffix(".part")
        with draft.open("w", newline="") as file:
            names = list(dict.fromkeys(name for row in self.stored for name in row))
            writer = csv.DictWriter(file, names, lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.stored)
        draft.replace(self.path)


def train_and_diagnose(
    config: Config, data: Any, on_epoch: Callable[[Model, Row], object] | None = None, **networks: Any
) -> tuple[Model, bool]:
    """`fit` in a temporary directory. Returns the model even if it collapsed, and whether it did."""
    models: list[Model] = []

    def record_epoch(model: Model, metrics: Row) -> None:
        models.append(model)
        if on_epoch:
            on_epoch(model, metrics)

    with tempfile.TemporaryDirectory() as directory:
        try:
            fit(
                config, data, out=directory, on_epoch=record_epoch, progress=False, pictures=False, **networks
            )
        except CollapseError as error:
            print(error, file=sys.stderr)
            return models[-1], True
    return models[-1], False


def train(config: Config, data: Any, **arguments: Any) -> Model:
    return train_and_diagnose(config, data, **arguments)[0]
