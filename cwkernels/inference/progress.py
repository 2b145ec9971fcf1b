"""Reports how much of a long test is done."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

# Receives the completed fraction of the work, from 0 to 1.
ProgressCallback = Callable[[float], object]

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.2


def map_progress(callback: ProgressCallback, index: int, count: int) -> ProgressCallback:
    """Returns the callback for step `index` of `count` equal steps."""
    return lambda fraction: callback((index + fraction) / count)


@contextlib.contextmanager
def open_progress(progress: ProgressCallback | bool, label: str) -> Iterator[ProgressCallback]:
    """Yields `progress` if it is a callback. True selects a status line, if stderr is a terminal."""
    if not isinstance(progress, bool) and not callable(progress):
        raise TypeError(f"progress must be True, False or a function of one float, got {progress!r}")
    start = time.monotonic()
    next_refresh, line = start + DELAY_SECONDS, ""
    is_visible = progress is True and sys.stderr is not None and sys.stderr.isatty()

    def print_status(fraction: float) -> None:
        nonlocal next_refresh, line
        now = time.monotonic()
        if is_visible and fraction > 0 and now >= next_refresh:
            remaining_seconds = (now - start) * (1 - fraction) / fraction
            line = f"{label}: {fraction:.0%}, {remaining_seconds:.0f} s left".ljust(len(line))
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
            next_refresh = now + _REFRESH_SECONDS

    callback = print_status if isinstance(progress, bool) else progress
    try:
        yield callback
        callback(1.0)
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
