import functools
import gzip
import hashlib
import http.server
import os
import struct
import threading
from pathlib import Path

import numpy as np
import pooch
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from cwkernels.train import Config, Reading, read_data, read_labels
from cwkernels.train.data import read_samples, read_split, samples
from cwkernels.train.data.readers import builtin


def encode_idx(images):
    return struct.pack(">4I", 0x803, len(images), *images.shape[2:]) + images.numpy().tobytes()


@pytest.fixture
def idx_directory(images):
    directory = Path("idx").absolute()
    directory.mkdir()
    for name, part in zip(builtin.IMAGE_FILES, images.split(30), strict=True):
        (directory / name).write_bytes(gzip.compress(encode_idx(part)))
    (directory / builtin.LABEL_FILE).write_bytes(
        gzip.compress(struct.pack(">2I", 0x801, 30) + bytes(range(30)))
    )
    return directory


def test_an_idx_directory_keeps_its_own_test_set(idx_directory, images):
    (idx_directory / "train-images-idx3-ubyte").write_bytes(encode_idx(images[:30]))
    split, _ = read_split(idx_directory, Reading(), Config(validate_on_test=True))
    assert torch.equal(split.train, images[:30]) and torch.equal(split.held_out, images[30:])


def test_read_data_gives_both_splits_in_data_units(idx_directory, images, table):
    train, held_out = read_data(idx_directory)
    assert torch.equal(train, images[:30] / 255) and torch.equal(held_out, images[30:] / 255)
    split, _ = read_split(table, Reading(), Config(held_out=0.2))
    assert torch.equal(split.normalizer.normalize(read_data(table, held_out=0.2)[1]), split.held_out)


def test_labels_follow_the_training_samples(idx_directory):
    digits = load_digits()
    label_of = {tuple(row / 16): label for row, label in zip(digits.data, digits.target, strict=True)}
    rows = read_data("digits")[0].flatten(1).tolist()
    assert read_labels("digits").tolist() == [label_of[tuple(row)] for row in rows]
    assert read_labels(idx_directory).tolist() == list(range(30))
    (idx_directory / builtin.IMAGE_FILES[1]).unlink()  # the split would now shuffle the images
    with pytest.raises(ValueError, match="test images"):
        read_labels(idx_directory)


@pytest.mark.parametrize(
    ("content", "message"),
    [(struct.pack(">4I", 0x803, 9, 8, 8), "length"), (struct.pack(">4I", 0x803, 2**31, 28, 28), "limit")],
)
def test_the_error_names_an_invalid_idx_file(content, message):
    Path("train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(ValueError, match=f"train-images.*{message}"):
        read_samples(".")


def test_idx_files_under_other_spellings(images):
    directory = Path("données (copy 2)")
    directory.mkdir()
    (directory / "TRAIN-IMAGES.IDX3-UBYTE.GZ").write_bytes(gzip.compress(encode_idx(images)))
    assert torch.equal(read_samples(directory).values, images)
    (directory / "train-images.idx3-ubyte").write_bytes(encode_idx(images))
    assert torch.equal(read_samples(directory).values, images)


def test_a_download_is_checked_and_cached(idx_directory, images, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=idx_directory)
    checksums = [hashlib.md5((idx_directory / name).read_bytes()).hexdigest() for name in builtin.FILES]
    monkeypatch.setattr(pooch, "os_cache", lambda name: Path("cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        monkeypatch.setattr(builtin, "DOWNLOADS", {"mnist": (address, checksums[::-1])})
        with pytest.raises(OSError, match=r"could not download mnist.*MD5"):
            read_samples("mnist")
        assert not os.listdir("cache/mnist")
        builtin.DOWNLOADS["mnist"] = (address, checksums)
        assert torch.equal(read_samples("mnist").values, images)
        assert not Path("cache/mnist", builtin.LABEL_FILE).exists()
        assert read_labels("mnist").tolist() == list(range(30))
        server.shutdown()
    assert torch.equal(read_samples("mnist").values, images)


def test_arrays_in_every_container(table):
    np.save("a.npy", table)
    np.save("big-endian.npy", np.asfortranarray(table.astype(">f8")))
    np.savez_compressed("a.npz", anything=table)
    torch.save(torch.tensor(table), "a.pt")
    labelled = TensorDataset(torch.tensor(table), torch.arange(100))
    for source in ("a.npy", "big-endian.npy", "a.npz", "a.pt", table[::-1][::-1], labelled):
        np.testing.assert_array_equal(read_samples(source).values, table)


def test_several_arrays_need_a_key(table):
    np.savez("a.npz", x=table, y=np.arange(100))
    with pytest.raises(ValueError, match="--key: x, y"):
        read_samples("a.npz")
    assert read_samples("a.npz", Reading(key="x")).values.shape == (100, 5)
    np.savez("keras.npz", x_train=table[:70], x_test=table[70:], y_train=np.arange(70))
    assert read_samples("keras.npz").test_row_count == 30


def test_a_key_may_be_a_number():
    for content in ({0: torch.zeros(4), 1: torch.ones(3)}, [torch.zeros(4), torch.ones(3)]):
        torch.save(content, "a.pt")
        assert read_samples("a.pt", Reading(key="1")).values.tolist() == [[1]] * 3


def test_tensors_that_numpy_cannot_view():
    x = torch.arange(20.0).view(10, 2)
    assert torch.equal(read_samples(TensorDataset(x.bfloat16())).values, x)
    negated = torch.complex(x, -x).conj().imag
    assert read_split(negated, Reading(), Config())[1] == read_split(x, Reading(), Config())[1]


def test_finite_values_whose_sum_overflows():
    assert read_samples(torch.full((9, 2), 60_000.0).half()).values.unique().tolist() == [60_000]


class CreatesDirectory:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
def test_nothing_is_unpickled(name):
    objects = np.array([CreatesDirectory()])
    np.save("a.npy", objects)
    np.savez("a.npz", objects)
    torch.save(CreatesDirectory(), "a.pt")
    with pytest.raises(ValueError, match="never loaded"):
        read_samples(name)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
@pytest.mark.parametrize("keep", [0, 20, 2000])
def test_the_error_names_a_truncated_file(name, keep, table):
    np.save("a.npy", table)
    np.savez("a.npz", table)
    torch.save(torch.tensor(table), "a.pt")
    os.truncate(name, keep)
    with pytest.raises(ValueError, match=name):
        read_samples(name)


def test_the_size_limit_counts_unpacked_bytes(monkeypatch):
    np.savez_compressed("a.npz", np.zeros((1000, 100)))
    monkeypatch.setattr(samples, "MAX_BYTES", 100_000)
    with pytest.raises(ValueError, match=r"its content.*limit"):
        read_samples("a.npz")


def test_image_layouts():
    color = torch.randint(256, (5, 3, 9, 7), dtype=torch.uint8)
    assert torch.equal(read_samples(color.permute(0, 2, 3, 1).numpy()).values, color)
    assert torch.equal(read_samples(color[:, 0].long()).values, color[:, :1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [3, np.inf]]), r"inf at index \[1, 1\]"),
        (np.full((9, 8, 8), 255.0), r"\[0, 1\]"),
        (np.ma.masked_equal([[1, -999]], -999), "masked"),
        (np.zeros((0, 3)), "shape"),
        (np.array([["a"]]), "real numbers"),
        (np.zeros((5, 2)), "too few"),
    ],
)
def test_unusable_arrays(array, message):
    with pytest.raises(ValueError, match=message):
        read_split(array, Reading(), Config())


def test_held_out_rows_are_excluded_from_training_and_normalization():
    split, _ = read_split(np.arange(100.0) ** 2, Reading(), Config(held_out=0.2))
    train, held_out = (
        split.normalizer.denormalize(x).abs().sqrt().round() for x in (split.train, split.held_out)
    )
    assert len(held_out) == 20
    assert sorted(torch.cat([train, held_out]).flatten().tolist()) == list(range(100))
    assert float(split.normalizer.mean) == pytest.approx(float(train.square().mean()))


def test_an_image_directory_with_mixed_files(caplog):
    Path("images/sub").mkdir(parents=True)
    Image.new("L", (50, 30), 100).save("images/a.PNG")
    Image.new("RGBA", (20, 20), (255, 0, 0, 0)).save("images/b.png")
    Image.fromarray(np.full((40, 40), 100 * 257, np.uint16)).save("images/c.png")
    rotated_image, exif = Image.new("RGB", (32, 32)), Image.Exif()
    rotated_image.paste("white", (0, 0, 16, 32))
    exif[0x112] = 6  # a quarter turn clockwise brings the white left half to the top
    rotated_image.save("images/sub/d.JPG", exif=exif)
    Path("images/notes.txt").write_text("stray")
    Path("images/._a.png").write_text("a resource fork")
    Path("images/run").mkdir()
    for name in ("checkpoint.pt", "metrics.jsonl", "curves.png"):
        Path("images/run", name).touch()
    Path("images/sub/loop").symlink_to("..")

    gray, transparent, sixteen_bit, rotated = (read_samples("images").values * 255).round()
    assert gray.shape == (3, 30, 30)
    assert (gray == 100).all() and (sixteen_bit == 100).all() and (transparent == 255).all()
    assert rotated[:, :10].min() > 240 and rotated[:, -10:].max() < 15
    assert "notes.txt" in caplog.text
    assert read_samples("images", Reading(image_size=28)).values.shape == (4, 3, 28, 28)

    Path("images/cut.png").write_bytes(Path("images/c.png").read_bytes()[:60])
    with pytest.raises(ValueError, match=r"cut\.png"):
        read_samples("images")


def test_image_files_of_one_size_are_read_exactly(images):
    for k, image in enumerate(images[:, 0, :, :5]):
        Image.fromarray(image.numpy()).save(f"{k:02}.png")
    assert torch.equal(read_samples(".").values, images[..., :5])


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_a_rotated_image_keeps_its_size_and_gray_converts_to_color(suffix):
    gray, exif = np.arange(60, dtype=np.uint8).reshape(6, 10), Image.Exif()
    exif[0x112] = 6
    Image.fromarray(gray).save(f"a.{suffix}", exif=exif)
    Image.new("RGB", (6, 10), (1, 2, 3)).save("b.png")
    rotated, color = read_samples(".").values
    np.testing.assert_array_equal(rotated, [np.rot90(gray, -1)] * 3)
    assert color[:, 0, 0].tolist() == [1, 2, 3]
