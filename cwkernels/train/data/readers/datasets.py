"""Reads a torch Dataset into memory once."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from ...config import Reading
from ..normalizer import Normalizer
from ..pixels import BYTE_WHITE_LEVEL, NO_WHITE_LEVEL, infer_white_level, scale_pixels
from ..samples import Samples, check_size, convert_to_samples
from .frames import read_columns
from .white_level import get_white_level

LABEL_KEYS = ("label", "labels", "target", "y")


def read_dataset(
    dataset: Dataset[Any], read_options: Reading, normalizer: Normalizer | None, numeric_only: bool
) -> Samples:
    """The items without their labels. Dicts of scalars are the rows of a table."""
    # Runs of format 1 were trained on the stored values of Pillow images, palette indices included.
    decode_images = not (normalizer and normalizer.is_image and normalizer.white_level == NO_WHITE_LEVEL)
    has_images = False

    def convert_item(item: Any) -> np.ndarray | dict[Any, Any]:
        nonlocal has_images
        item = item[0] if _has_label(item) else item
        if isinstance(item, Mapping):
            if (key := _find_sample_key(item, read_options.key)) is None:
                return {name: _convert_to_array(cell).item() for name, cell in item.items()}
            item = item[key]
        if decode_images and _is_pillow_image(item):
            from .image_decoding import convert_image_to_array

            has_images = True
            return convert_image_to_array(item)
        return _convert_to_array(item)

    rows = _collect_items(dataset, convert_item)
    if not isinstance(rows[0], dict):
        if has_images and len({row.dtype for row in rows}) > 1:
            return _stack_mixed_depths(rows, get_white_level(read_options, normalizer))
        return Samples(convert_to_samples(np.stack(rows)).cpu())
    names = list(dict.fromkeys(name for row in rows for name in row))
    arrays = [np.array([row.get(name) for row in rows], dtype=object) for name in names]
    return read_columns(names, arrays, read_options, normalizer, numeric_only)


def _stack_mixed_depths(images: list[np.ndarray], white_level: int | None) -> Samples:
    """As in a directory, 8-bit images have white at 255 even if the others have a higher white level."""
    check_size("the Dataset as float32", 4 * len(images) * images[0].size, "pass a Subset")
    tensors = list(map(torch.tensor, images))
    white_level = white_level or max(infer_white_level(x[None]) for x in tensors if not x.is_floating_point())
    scaled = [
        scale_pixels(x, min(white_level, BYTE_WHITE_LEVEL) if x.dtype == torch.uint8 else white_level)
        for x in tensors
    ]
    if any(x.is_floating_point() for x in scaled):
        scaled = list(map(Normalizer.convert_to_float, scaled))
    return Samples(torch.stack(scaled), white_level=white_level)


def read_dataset_labels(dataset: Dataset[Any]) -> Tensor:
    """The second element of each item, or its entry under one of `LABEL_KEYS`."""

    def get_label(item: Any) -> np.ndarray:
        if isinstance(item, Mapping):
            labels = [item[key] for key in LABEL_KEYS if key in item]
        else:
            labels = item[1:] if _has_label(item) else []
        if not labels:
            raise ValueError(
                "the Dataset has no labels: expected items (sample, label), or dicts with one of the keys "
                + ", ".join(LABEL_KEYS)
            )
        label = _convert_to_array(labels[0])
        if label.size != 1 or label.dtype.kind not in "biuf" or label.item() % 1 != 0:
            raise ValueError(
                f"each label of the Dataset must be one integer class, not {label.tolist()!r:.60}"
            )
        return label.reshape(()).astype(np.int64)

    return torch.from_numpy(np.stack(_collect_items(dataset, get_label)))


def _collect_items(dataset: Dataset[Any], convert_item: Callable[[Any], Any]) -> list[Any]:
    count = len(dataset) if isinstance(dataset, Sized) else 0
    items: Iterable[Any] = (
        dataset if isinstance(dataset, IterableDataset) else (dataset[k] for k in range(count))
    )
    rows: list[Any] = []
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # random transforms must give a resumed run the same data
        for item in items:
            rows.append(convert_item(item))
            byte_count = 8 * len(rows[0]) if isinstance(rows[0], dict) else rows[0].nbytes
            check_size("the Dataset", max(count, len(rows)) * byte_count, "pass a Subset")
            if np.shape(rows[-1]) != np.shape(rows[0]):
                raise ValueError(
                    f"item {len(rows) - 1} of the Dataset has shape {list(np.shape(rows[-1]))} "
                    f"but item 0 has {list(np.shape(rows[0]))}: resize them alike"
                )
    if not rows:
        raise ValueError("the Dataset is empty, or has no length")
    return rows


def _has_label(item: Any) -> bool:
    return isinstance(item, tuple) or (isinstance(item, list) and _is_array(item[0]))


def _is_pillow_image(item: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # Without this module there are no images, and it is optional.
    return pillow is not None and isinstance(item, pillow.Image)


def _is_array(item: Any) -> bool:
    return _is_pillow_image(item) or np.ndim(item) > 0


def _convert_to_array(item: Any) -> np.ndarray:
    if isinstance(item, Tensor):
        item = (item.float() if item.dtype == torch.bfloat16 else item).numpy(force=True)
    return np.array(item)


def _find_sample_key(item: Mapping[Any, Any], key: str | None) -> Any:
    """The entry that holds the sample: `key`, or the only array. None if all entries are scalars."""
    array_keys = [name for name, entry in item.items() if _is_array(entry)]
    if key is None and not array_keys:
        return None
    matches = [name for name in item if str(name) == key]
    if key is None:
        matches = [name for name in array_keys if name not in LABEL_KEYS]
    if len(matches) != 1:
        raise ValueError(
            f"choose an entry of the Dataset's items with Reading(key=...): {', '.join(map(repr, item))}"
        )
    return matches[0]
