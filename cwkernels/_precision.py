"""Which floating-point type each step works in."""

import contextlib

import torch


def get_result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def get_accumulation_dtype(device: torch.device) -> torch.dtype:
    """Returns float64 wherever the device has it: neither autocast nor TF32 affects that type."""
    if device.type == "xpu":
        return torch.float64 if torch.xpu.get_device_properties(device).has_fp64 else torch.float32
    return torch.float32 if device.type == "mps" else torch.float64


def disable_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """Turns autocast off on the device of `x`, unless `x` is float64, which autocast never converts."""
    if x.dtype is torch.float64 or not torch.amp.is_autocast_available(x.device.type):
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def concatenate_rows(x: torch.Tensor, y: torch.Tensor | None) -> torch.Tensor:
    """Returns the rows of `x` and then those of `y`. Autocast to one half type would reject the other."""
    if y is None:
        return x
    with disable_autocast(x):
        return torch.cat([x, y], -2)
