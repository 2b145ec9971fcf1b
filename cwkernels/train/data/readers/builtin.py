"""The built-in data sets."""

from pathlib import Path

import torch

from ..samples import Samples
from .idx import read_idx

IMAGE_FILES = ("train-images-idx3-ubyte.gz", "t10k-images-idx3-ubyte.gz")
LABEL_FILE = "train-labels-idx1-ubyte.gz"
FILES = (*IMAGE_FILES, LABEL_FILE)
# The base URL, and the MD5 that the authors publish for each file.
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "9fb629c4189551a2d022fa330f9573f3",
            "d53e105ee54ea40749a09fcbcd1e9432",
        ),
    ),
    "fashion-mnist": (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "bef4ecab320f06d8554ea6380940ec79",
            "25c81989df183df01b3e8a0aad5dffbe",
        ),
    ),
}
BUILTIN_NAMES = ("digits", *DOWNLOADS)


def read_builtin(name: str) -> Samples:
    if name == "digits":
        from sklearn.datasets import load_digits

        return Samples(torch.tensor(load_digits().images[:, None] / 16, dtype=torch.float32))
    return read_idx(*(download_file(name, file) for file in IMAGE_FILES))


def download_file(name: str, file: str) -> Path:
    """One of a built-in set's files, from the cache if it is there."""
    import pooch

    base_url, checksums = DOWNLOADS[name]
    checksum, cache = checksums[FILES.index(file)], pooch.os_cache("cwkernels") / name
    try:
        return Path(pooch.retrieve(base_url + file, f"md5:{checksum}", file, cache, progressbar=True))
    except (OSError, ValueError) as error:
        raise OSError(
            f"could not download {name}; data (--data) also takes a directory of its IDX files ({error})"
        ) from None
