"""Device selection, and what differs between devices: random state, float64 and allocation errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

# The allocators of the CPU and of Apple GPUs raise a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = ("DefaultCPUAllocator", "std::bad_alloc", "MPS backend out of memory")


def select_device(name: str) -> torch.device:
    """The default GPU is LOCAL_RANK, if that is set and several are visible, or else the current one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = (accelerator or torch.device("cpu")) if name == "auto" else torch.device(name)
    except RuntimeError:
        raise ValueError(
            f"device (--device) must be auto or a torch device such as cpu or cuda:1, not {name!r}"
        ) from None
    if device.type == "cpu":
        return device
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    index = device.index
    if index is None:
        # A scheduler such as Slurm may show each rank only its own GPU.
        index = (
            int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index())) if count > 1 else 0
        )
    if index >= count:
        raise ValueError(
            f"torch finds {count} {device.type} devices, so no {device.type}:{index}: "
            "pass device='cpu' (--device cpu)"
        )
    return torch.device(device.type, index)


@contextmanager
def seed_generators(device: torch.device, *key: int) -> Iterator[None]:
    """Seed the global generators of the CPU and `device` from `key`, and restore both on exit.

    Each epoch is seeded anew, so exact resumption needs no stored generator state.
    """
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            # torch.manual_seed would also reseed every other GPU.
            with torch.accelerator.device_index(device.index):
                torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def use_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Set torch's default dtype temporarily. The trainer computes in float32 whatever the caller's is."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous_dtype)


def move_to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, rounded to float32 for an Apple GPU, which has no float64."""
    return (x.float() if device.type == "mps" and x.dtype == torch.float64 else x).to(device)


def move_to_float64_device(x: Tensor) -> Tensor:
    """`x` on its own device if that has float64, else on the CPU."""
    return x.cpu() if x.device.type == "mps" else x


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)
    )
