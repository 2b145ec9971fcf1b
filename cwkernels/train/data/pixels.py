"""Pixel values and the white level: the integer value that maps to 1.0.

A dtype does not give the white level, since masks and 12-bit scans are stored in wider integers. It is
inferred once for a data set, and a run stores it so that later inputs get the same scale.
"""

import torch
from torch import Tensor

# Format-1 runs store no white level: each input is scaled by its own range, as when they were trained.
NO_WHITE_LEVEL = 0
BYTE_WHITE_LEVEL = 255

_FLOAT_TOLERANCE = 1e-3  # resizing can overshoot [0, 1] by a rounding error


class WhiteLevelError(ValueError):
    """A pixel value exceeds the white level."""

    def __init__(self, max_value: int, white_level: int, source: str = "the data") -> None:
        self.max_value, self.white_level = max_value, white_level
        self.required_level = round_up_white_level(max_value)
        super().__init__(
            f"{source} has the pixel value {max_value}, above the white level {white_level}: clip the "
            f"values, or set the value of white with Reading(white_level={self.required_level}) "
            f"(--white-level {self.required_level})"
        )


def round_up_white_level(max_value: int) -> int:
    """The smallest 2^bits - 1 that is at least max_value, for bits = 1, 8, 10, 12 and so on.

    Sensors have even bit depths, so a training set that misses the top bit still gets its sensor's range.
    """
    bits = max_value.bit_length()
    return 1 if bits <= 1 else (1 << max(8, bits + bits % 2)) - 1


def validate_pixels(x: Tensor) -> Tensor:
    """Floats as float32 in [0, 1]. Integers are returned unchanged, for `scale_pixels`."""
    if not x.is_floating_point():
        return x
    pixels = x.float()
    low, high = map(float, pixels.aminmax())
    if not (low >= -_FLOAT_TOLERANCE and high <= 1 + _FLOAT_TOLERANCE):
        raise _create_range_error(x, low, high)
    return pixels.clamp(0, 1) if low < 0 or high > 1 else pixels


def _create_range_error(x: Tensor, low: float, high: float) -> ValueError:
    return ValueError(
        f"pixels must be floats in [0, 1] or non-negative integers, but these are {x.dtype} in "
        f"[{low:g}, {high:g}]: rescale them, or flatten the images to a table [N, D]"
    )


def find_max_value(x: Tensor) -> int:
    """The maximum of integer pixels, which must not be negative."""
    values = x.numpy(force=True)  # torch has no reductions for uint16, uint32 and uint64
    if values.dtype.kind == "i" and values.min() < 0:
        raise _create_range_error(x, values.min(), values.max())
    return int(values.max())


def infer_white_level(x: Tensor) -> int:
    """The white level of images [N, ...]. Floats are already scaled, and give that of their integer form."""
    if not x.is_floating_point():
        return round_up_white_level(find_max_value(x))
    is_mask = all(((chunk == 0) | (chunk == 1)).all() for chunk in x.split(64))
    return 1 if is_mask else BYTE_WHITE_LEVEL


def scale_pixels(x: Tensor, white_level: int) -> Tensor:
    """Integer pixels as uint8 if white is 255, otherwise as float32 in [0, 1]. Floats are unchanged."""
    if x.is_floating_point() or x.dtype == torch.bool:
        return x.float() if x.dtype == torch.bool else x
    if x.dtype == torch.uint8 and not 0 < white_level < BYTE_WHITE_LEVEL:
        return x
    max_value = find_max_value(x)
    if white_level == NO_WHITE_LEVEL:
        white_level = 1 if max_value <= 1 else BYTE_WHITE_LEVEL
    if max_value > white_level:
        raise WhiteLevelError(max_value, white_level)
    return x.byte() if white_level == BYTE_WHITE_LEVEL else x.float().div_(float(white_level))
