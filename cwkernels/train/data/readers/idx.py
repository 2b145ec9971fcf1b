"""IDX, the format of MNIST."""

import gzip
import math
import os
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from ..samples import Samples, check_size, concatenate_test_set, convert_to_samples

_CHUNK_BYTES = 1 << 20
_IDX_NAME = re.compile(r"[^.].*[-.]idx[34]-ubyte(\.gz)?", re.IGNORECASE)
_IDX_TEST_NAME = re.compile("t10k|test", re.IGNORECASE)


def find_idx_files(directory: Path) -> list[Path]:
    """The directory's IDX images: a training file, a test file, or the two in that order."""
    # torchvision leaves each file both compressed and decompressed. The decompressed one is faster to read.
    paths = [directory / name for name in sorted(os.listdir(directory)) if _IDX_NAME.fullmatch(name)]
    found = {path.name.lower().removesuffix(".gz"): path for path in reversed(paths) if path.is_file()}
    tests = [path for name, path in found.items() if _IDX_TEST_NAME.search(name)]
    others = [path for path in found.values() if path not in tests]
    if len(tests) > 1 or len(others) > 1:
        raise ValueError(f"{directory} has IDX images of several sets, keep one: {', '.join(sorted(found))}")
    return others + tests


def read_idx(train: Path, test: Path | None = None) -> Samples:
    if test is None:
        return Samples(convert_to_samples(read_idx_bytes(train)))
    return concatenate_test_set(read_idx_bytes(train), read_idx_bytes(test))


def read_idx_bytes(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic, type_code, ndim = struct.unpack(">HBB", file.read(4))
            if (magic, type_code) != (0, 8):
                raise ValueError("it is not an IDX file of bytes")
            shape = struct.unpack(f">{ndim}I", file.read(4 * ndim))
            check_size("its content", math.prod(shape))
            content = np.empty(math.prod(shape), np.uint8)
            # Read in chunks, since gzip copies each request. The final read makes it verify its checksum.
            offsets = range(0, len(content), _CHUNK_BYTES)
            length = sum(file.readinto(content.data[k : k + _CHUNK_BYTES]) for k in offsets)
            if length != len(content) or file.read(1):
                raise ValueError(f"its length does not match its shape, {list(shape)}")
            return content.reshape(shape)
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
