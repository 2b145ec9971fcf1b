"""The `cwkernels` command."""

import atexit
import gc
import sys
from collections.abc import Sequence

from .. import train
from ..train.devices import is_out_of_memory
from .parser import build_parser

# Modules of the `train` extra. They are imported when a command first needs them.
EXTRA_MODULES = ("matplotlib", "PIL", "pooch", "pyarrow", "scipy", "sklearn", "tqdm")
INSTALL_HINT = (
    "install the train extra: pip install 'cwkernels[train]', or pip install '.[train]' in a checkout"
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. An error that the user can fix is reported in one line."""
    atexit.register(_skip_final_collection)
    options = vars(build_parser().parse_args(arguments))
    try:
        options.pop("command")(**options)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in EXTRA_MODULES:
            raise
        return _report_failure(f"error: {error.name} is missing; {INSTALL_HINT}")
    except (ValueError, OSError, FloatingPointError, train.CollapseError) as error:
        return _report_failure(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_failure(
            "error: out of memory; use a smaller --batch-size, smaller networks or less data"
        )
    except KeyboardInterrupt as interrupt:
        return _report_failure(f"interrupted; {interrupt}".removesuffix("; "), status=130)
    return 0


def _skip_final_collection() -> None:
    """Freeze the heap, so that the interpreter's exit does not search torch's objects for garbage.

    Not if a nanobind extension is loaded, as Triton and DuckDB are: it prints each uncollected object as a
    leak. Every such extension creates a metaclass in the module `nanobind`.
    """
    if not any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type)):
        gc.freeze()


def _report_failure(message: str, status: int = 1) -> int:
    print("cwkernels:", *message.splitlines(), file=sys.stderr)
    return status
