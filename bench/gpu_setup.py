"""The shapes, baselines and compiler caches that the GPU benchmark shares with its precompilation."""

import importlib.util
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from . import comparison
from .baselines.external import create_cw_torch_loss
from .timing import Loss

CACHE_DIRECTORY = Path(__file__).resolve().parents[1] / "build" / "gpu-benchmark-cache"

# In order of importance, since a run may reach its deadline.
SHAPES = [
    *((16_384, 64), (256, 64), (4096, 64), (8192, 1024), (4096, 256), (1024, 64), (4096, 16), (128, 8)),
    *((16_384, 256), (16_384, 128), (16_384, 8), (512, 1024), (4096, 1024), (128, 12_288), (65_536, 16)),
]
INTERFACE_SHAPES = [(200, 24), (12_000, 48)]
STATISTIC_SHAPES = [(256, 16), (8192, 64)]
REHEARSAL_SHAPES = [(70, 20), (40, 8)]


def create_triton_baseline(x: Tensor) -> Loss | None:
    if importlib.util.find_spec("triton") is None:
        return None
    from .baselines.triton_kernel import MAX_DIM, create_triton_loss

    return create_triton_loss(x) if x.shape[1] <= MAX_DIM else None


def _get_ni_cw_factory(name: str) -> Callable[[Tensor], Loss | None]:
    return lambda x: comparison.BASELINES[name](comparison.NI_CW, [x])


# Each creates a loss for the shape of x, or returns None if it is not installed or does not support x.
BASELINES: dict[str, Callable[[Tensor], Loss | None]] = {
    **{
        name: _get_ni_cw_factory(name)
        for name in ("eager_gram", "eager_cdist", "compiled", "compiled_manual", "tiled")
    },
    "cw_torch": create_cw_torch_loss,
    "triton": create_triton_baseline,
}


def configure_environment(rehearse: bool) -> None:
    """Must precede the first use of CUDA, torch.compile and Triton, which read these variables."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE_DIRECTORY / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(CACHE_DIRECTORY / "triton")
    # Inductor's pool of compiler processes would start in the background, during a measurement.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Never split a cached block of over 2 GiB: one small tensor in it would keep an N x N matrix reserved.
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "max_split_size_mb:2048")
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"


def delete_autotuning_results() -> None:
    """Keeps the compiled kernels, but has Inductor choose among them again: precompilation shares the GPU."""
    for path in CACHE_DIRECTORY.rglob("*.best_config"):
        path.unlink()
