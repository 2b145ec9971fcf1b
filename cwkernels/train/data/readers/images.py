"""A directory of image files as one tensor, with a sample for each page or frame."""

import logging
import math
import os
import statistics
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin
from tqdm.auto import tqdm

from ..pixels import BYTE_WHITE_LEVEL, NO_WHITE_LEVEL, WhiteLevelError, infer_white_level
from ..samples import Samples, check_size
from .image_decoding import decode_image, get_channel_count

FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MAX_NATIVE_SIDE, MAX_RESIZED_SIDE = 96, 64

_SUFFIXES = tuple(suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS)
_TIFF_THUMBNAIL_OR_MASK = 0b101  # bits of the NewSubfileType tag
_logger = logging.getLogger(__name__)


class _NeedsResizeError(Exception):
    """The images do not share one size of at most MAX_NATIVE_SIDE."""


def read_images(
    directory: Path, side: int | None, shape: tuple[int, ...] | None, white_level: int | None
) -> Samples:
    """Images sorted by path, at `shape` [C, H, W], `side` square, or a size that suits them.

    A `white_level` of None is inferred from all the files.
    """
    paths = _find_image_paths(directory)
    if shape and shape[0] not in (1, 3):
        raise ValueError(f"the model takes {shape[0]} channels, but image files give 1 or 3")
    level = 1 if white_level is None else white_level
    level_error = None
    if side and not shape:
        shape = _choose_square_shape(paths, side, level)
    # Decoding restarts at the first file that contradicts the assumed size or white level. That is nearly
    # always the first file, so this is faster than a separate pass over all pixels.
    while True:
        try:
            pixels = torch.from_numpy(_decode_files(directory, paths, shape, level))
            break
        except _NeedsResizeError:
            shape = _choose_square_shape(paths, None, level)
        except WhiteLevelError as error:
            level, level_error = error.required_level, error
    if level_error and white_level is not None:
        raise level_error  # the last one, whose required level covers every file
    if len(pixels) > len(paths):
        _logger.warning(
            "%d image file(s) gave %d samples: each page or frame is a sample", len(paths), len(pixels)
        )
    if white_level is None and level == 1 and pixels.is_floating_point():
        level = infer_white_level(pixels)
    return Samples(pixels, white_level=level)


def _find_image_paths(directory: Path) -> list[str]:
    files, visited = [], set()
    for root, subdirectories, names in os.walk(directory, followlinks=True):
        if {"checkpoint.pt", "metrics.jsonl"} <= set(names):
            continue  # a run directory inside the data: its plots are not samples
        # Hidden entries are thumbnails and the like; a directory visited before is a cycle of links.
        visited.add(os.path.realpath(root))
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if name[0] != "." and os.path.realpath(Path(root, name)) not in visited
        ]
        files += [os.path.join(root, name) for name in names if name[0] != "."]
    paths = sorted((f for f in files if f.lower().endswith(_SUFFIXES)), key=lambda path: path.split(os.sep))
    if not paths:
        raise ValueError(f"{directory} has no IDX files and no images ({', '.join(FORMATS)})")
    if skipped := sorted(set(files) - set(paths)):
        _logger.warning("Left out %d file(s) of no known image type, such as %s", len(skipped), skipped[0])
    return paths


@contextmanager
def _open_pages(path: str, white_level: int) -> Iterator[Iterable[Image.Image]]:
    """A file's pages or frames. Any decoding error in the block becomes a ValueError that names the file."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            # An MPO is a JPEG whose further frames are previews or depth maps. Format 1 read only one page.
            is_sequence = white_level != NO_WHITE_LEVEL and getattr(image, "is_animated", False)
            yield _iterate_pages(image) if is_sequence and image.format != "MPO" else (image,)
    except WhiteLevelError as error:
        raise WhiteLevelError(error.max_value, error.white_level, path) from None
    except (_NeedsResizeError, MemoryError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own exception types
        raise ValueError(f"cannot read the image {path}: {error}") from None


def _iterate_pages(image: Image.Image) -> Iterator[Image.Image]:
    for page in ImageSequence.Iterator(image):
        tags = page.tag_v2 if isinstance(page, TiffImagePlugin.TiffImageFile) else {}
        if not tags.get(ExifTags.Base.NewSubfileType, 0) & _TIFF_THUMBNAIL_OR_MASK:
            yield page


def _choose_square_shape(paths: list[str], side: int | None, white_level: int) -> tuple[int, int, int]:
    sides, channel_count = [], 1
    for path in paths:
        with _open_pages(path, white_level) as pages:
            for page in pages:
                sides.append(min(page.size))
                channel_count = max(channel_count, get_channel_count(page))
    side = side or min(MAX_RESIZED_SIDE, statistics.median_low(sides))
    return channel_count, side, side


def _decode_file(path: str, shape: tuple[int, ...] | None, white_level: int) -> list[np.ndarray]:
    images = []
    with _open_pages(path, white_level) as pages:
        for page in pages:
            if shape:
                page.draft(None, (2 * max(shape[1:]),) * 2)  # a JPEG can skip most of its decoding
            elif max(page.size) > MAX_NATIVE_SIDE:
                raise _NeedsResizeError
            images.append(decode_image(page, white_level, shape))
            _check_image_size("its content", len(images) * images[-1].nbytes)
        if not images:
            raise ValueError("it holds only thumbnails or masks")
    return images


def _decode_files(
    directory: Path, paths: list[str], shape: tuple[int, ...] | None, white_level: int
) -> np.ndarray:
    """All pages [N, C, H, W]: float32 in [0, 1] if any needs more than 8 bits, otherwise uint8."""
    if shape:
        _check_image_size(directory, len(paths) * math.prod(shape))
    decode = partial(_decode_file, shape=shape, white_level=white_level)
    images: list[np.ndarray] = []
    channel_count, item_size = shape[0] if shape else 1, 1
    # Pillow decodes and resizes outside the GIL, but for small images threads cost more than they save.
    thread_count = torch.get_num_threads() if shape else 1
    pool = ThreadPoolExecutor(thread_count)
    try:
        results = pool.map(decode, paths) if thread_count > 1 else map(decode, paths)
        with tqdm(results, "reading images", len(paths), delay=2, leave=False, disable=None) as progress:
            for file_count, pages in enumerate(progress, 1):
                images += pages
                for page in pages:
                    if page.shape[1:] != images[0].shape[1:]:
                        raise _NeedsResizeError
                    channel_count, item_size = max(channel_count, len(page)), max(item_size, page.itemsize)
                min_sample_count = len(images) + len(paths) - file_count
                _check_image_size(directory, min_sample_count * channel_count * images[0][0].size * item_size)
    finally:
        pool.shutdown(cancel_futures=True)
    pixels = np.empty((len(images), channel_count, *images[0].shape[1:]), "u1" if item_size == 1 else "f4")
    for index, image in enumerate(images):
        # Gray among color broadcasts to all three channels.
        pixels[index] = image if image.itemsize == item_size else image / np.float32(BYTE_WHITE_LEVEL)
    return pixels


def _check_image_size(source: object, byte_count: int) -> None:
    check_size(source, byte_count, "pass a smaller Reading(image_size=) (--image-size), or take a subset")
