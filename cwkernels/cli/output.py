"""A command's results on standard output and in files."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..train.files import create_numbered_path, open_atomic_writer


def print_values(values: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        nonfinite = [
            name for name, value in values.items() if isinstance(value, float) and not math.isfinite(value)
        ]
        print(json.dumps({**values, **dict.fromkeys(nonfinite)}, default=str))  # JSON has null, but no NaN
        return
    width = max(map(len, values))
    for name, value in values.items():
        print(f"{name.replace('_', ' '):{width}}  {f'{value:.6g}' if isinstance(value, float) else value}")


def write_array(file: BinaryIO, array: np.ndarray) -> None:
    """As `np.save`, which ignores a failed write of the last few kilobytes to a file."""
    array = np.ascontiguousarray(array)
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.data)


@dataclass
class OutputFile:
    path: Path
    is_default: bool  # If so, `open_writer` changes `path` to the first unused name.
    force: bool

    @classmethod
    def from_options(
        cls, out: Path | None, default_path: Path, suffixes: tuple[str, ...], force: bool, flag: str = "--out"
    ) -> "OutputFile":
        """Validates the path given to `flag`, before the command does its work."""
        if out is None:
            return cls(default_path, is_default=True, force=False)
        if out.suffix.lower() not in suffixes:
            raise ValueError(f"{flag} must end in {' or '.join(suffixes)} here, not {out.name}")
        if os.path.lexists(out) and not force:
            raise _create_exists_error(out)
        return cls(out, is_default=False, force=force)

    @contextmanager
    def open_writer(self) -> Iterator[BinaryIO]:
        """Without `force`, first reserves the name by exclusive creation, against concurrent commands."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if self.is_default:
            self.path = create_numbered_path(self.path, _create_empty_file)
        elif not self.force:
            _create_empty_file(self.path)
        try:
            with open_atomic_writer(self.path) as file:
                yield file
        except BaseException:
            if not self.force:
                self.path.unlink(missing_ok=True)
            raise


def _create_empty_file(path: Path) -> None:
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        raise _create_exists_error(path) from None


def _create_exists_error(path: Path) -> FileExistsError:
    return FileExistsError(f"{path} exists: pass --force to replace it, or choose another name")
