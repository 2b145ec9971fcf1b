"""Writers for image files that Pillow cannot write, through pypng and tifffile."""

from pathlib import Path

import numpy as np
import png
import tifffile
from PIL import Image


def write_png_16(path, values, **options):
    """Write [H, W] or [H, W, C] values with 16 bits per channel."""
    height, width, channel_count = np.atleast_3d(values).shape
    writer = png.Writer(
        width, height, bitdepth=16, greyscale=channel_count < 3, alpha=channel_count % 2 == 0, **options
    )
    with open(path, "wb") as file:
        writer.write(file, values.reshape(height, -1).tolist())


def write_format_1_images(directory):
    """Files of each kind that format-1 runs decoded differently. tests/train/stored has runs on them."""
    directory = Path(directory)
    directory.mkdir()
    ramp = np.arange(64, dtype=np.uint16).reshape(8, 8)
    write_png_16(directory / "0.png", ramp * 65)
    write_png_16(directory / "1.png", np.dstack([ramp * 1000, ramp * 65, ramp]))
    write_png_16(directory / "2.png", ramp * 0, transparent=0)
    tifffile.imwrite(directory / "3.tif", ramp * 1000, photometric="miniswhite")
    tifffile.imwrite(directory / "4.tif", (ramp / 63).astype(np.float32))
    tifffile.imwrite(directory / "5.tif", np.uint8([ramp, ramp * 2]), photometric="minisblack")
    Image.fromarray(np.uint8(ramp % 2)).save(directory / "6.png")
