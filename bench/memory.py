"""Peak memory of a call, as Linux counts it, so that allocations outside torch are seen too."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

CAN_MEASURE_MEMORY = Path("/proc/self/clear_refs").exists()


def _read_status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_bytes(call: Callable[[], object]) -> float:
    """Returns the rise of the resident set during `call`, or NaN on systems other than Linux."""
    if not CAN_MEASURE_MEMORY:
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # Freed pages that are still resident would hide the rise.
    Path("/proc/self/clear_refs").write_text("5")
    initial_bytes = _read_status_bytes("VmRSS")
    call()
    return _read_status_bytes("VmHWM") - initial_bytes
