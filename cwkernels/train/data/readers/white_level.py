"""Applies one white level to all images of a data set, whichever reader produced them."""

from dataclasses import replace

import torch

from ...config import Reading
from ..normalizer import Normalizer
from ..pixels import BYTE_WHITE_LEVEL, NO_WHITE_LEVEL, infer_white_level, scale_pixels
from ..samples import Samples, check_size


def get_white_level(read_options: Reading | None, normalizer: Normalizer | None) -> int | None:
    """The caller's white level, else the trained model's, else None: infer it from the data."""
    if read_options and read_options.white_level:
        return read_options.white_level
    return normalizer.white_level if normalizer and normalizer.is_image else None


def scale_images(samples: Samples, read_options: Reading | None, normalizer: Normalizer | None) -> Samples:
    """Images as uint8 with white at 255, or as float32 in [0, 1]. A table is unchanged."""
    pixels, white_level = samples.values, samples.white_level
    if pixels.ndim != 4:
        return samples
    if white_level is None:
        white_level = get_white_level(read_options, normalizer)
        white_level = infer_white_level(pixels) if white_level is None else white_level
        if white_level not in (NO_WHITE_LEVEL, BYTE_WHITE_LEVEL):
            _check_float_size(pixels)
        pixels = scale_pixels(pixels, white_level)
    # Under a stored white level below 255, Space.normalize would take scaled bytes for unscaled values.
    stored_level = normalizer.white_level if normalizer else white_level
    if pixels.dtype == torch.uint8 and 0 < stored_level < BYTE_WHITE_LEVEL:
        _check_float_size(pixels)
        pixels = Normalizer.convert_to_float(pixels)
    return replace(samples, values=pixels, white_level=white_level)


def _check_float_size(pixels: torch.Tensor) -> None:
    check_size("the data as float32", 4 * pixels.numel())
