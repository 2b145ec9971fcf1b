"""The names of a run's files, and creating and locking its directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..files import TEMPORARY_FILE_PATTERN, create_numbered_path

LAST_CHECKPOINT_NAME = "checkpoint.pt"
BEST_CHECKPOINT_NAME = "best.pt"
CONFIG_NAME = "config.json"
METRICS_NAME = "metrics.jsonl"
LOCK_NAME = ".lock"


def require_unused_directory(path: Path) -> None:
    """Accepts the files of a run that was killed before its first checkpoint."""
    if (path / LAST_CHECKPOINT_NAME).exists():
        raise FileExistsError(
            f"{path} already holds a run: continue it with resume() (--resume), or pass another out (--out)"
        )
    if path.exists() and (
        not path.is_dir()
        or any(
            entry.name != LOCK_NAME and not entry.match(TEMPORARY_FILE_PATTERN) for entry in path.iterdir()
        )
    ):
        raise FileExistsError(f"{path} exists and is not an empty directory: pass another out (--out)")


def create_default_directory(model_name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    return create_numbered_path(Path("runs", model_name), Path.mkdir)


@contextmanager
def lock_directory(run_directory: Path) -> Iterator[None]:
    """Exclude a second trainer.

    The system releases an flock when its holder dies. On a file system without flock, filelock uses the
    existence of the file instead, and cannot tell whether a holder on another host is alive.
    """
    lock_path = run_directory / LOCK_NAME
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout:
        raise BlockingIOError(
            f"another process is training in {run_directory}; if none is, on any host, delete {lock_path}"
        ) from None
    except OSError as error:
        raise OSError(
            f"cannot lock {lock_path}: {error.strerror or error}; keep the run on a writable file system "
            "that supports locks, with out (--out)"
        ) from None
    with lock:
        yield
