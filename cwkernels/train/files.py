"""File output that survives a kill, a full disk and concurrent writers."""

import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

TEMPORARY_FILE_PATTERN = ".*.partial"


def create_numbered_path(path: Path, create: Callable[[Path], object]) -> Path:
    """Call `create` on name, name-2, name-3 and so on until it raises no FileExistsError."""
    candidate, numbers = path, itertools.count(2)
    while True:
        try:
            create(candidate)
        except FileExistsError:
            candidate = path.with_stem(f"{path.stem}-{next(numbers)}")
        else:
            return candidate


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Name `path` in an OSError. That of a failed write has no file name."""
    try:
        yield
    except OSError as error:
        renamed = type(error)(f"cannot write {path}: {error.strerror or error}")
        renamed.errno = error.errno
        raise renamed from None


@contextmanager
def open_atomic_writer(path: Path, mode_source: Path | None = None) -> Iterator[BinaryIO]:
    """Replace the content of `path` so that a reader sees either all of the old or all of the new.

    A symbolic link is followed. The file keeps its mode; a new one takes that of `mode_source`, if given.
    """
    with report_write_errors(path):
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced by a file.
            with path.open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        mode_source = target if target.exists() else mode_source
        temporary_path = target.with_name(TEMPORARY_FILE_PATTERN.replace("*", secrets.token_hex(8)))
        try:
            with temporary_path.open("xb") as file:
                if mode_source:
                    shutil.copymode(mode_source, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
