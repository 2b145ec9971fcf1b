"""Damaged array files, unusual dtypes, and labels stored beside the samples."""

from pathlib import Path

import numpy as np
import pytest
import torch

from cwkernels.train import Reading, read_data, read_labels
from cwkernels.train.data import Normalizer, read_samples


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.pt"])
def test_a_damaged_header_gives_one_line_or_the_right_shape(name):
    values, path = np.arange(60.0).reshape(12, 5), Path(name)
    np.save("a.npy", values)
    np.savez("a.npz", values)
    torch.save(torch.tensor(values), "a.pt")
    content, generator, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for offset in [*range(0, 200, 2), *range(len(content) - 80, len(content), 4)]:
        damaged = bytearray(content)
        damaged[offset] = generator.choice(list(b"\0\1\x63({'1"))
        path.write_bytes(damaged)
        try:
            shape = read_samples(path).values.shape
        except ValueError as error:
            assert name in str(error) and "\n" not in str(error)
            error_count += 1
        else:
            assert shape == (12, 5) or name == "a.pt"  # torch.load verifies no checksum
    assert error_count > 20


def test_appended_arrays_are_not_dropped(table):
    with open("a.npy", "wb") as file:
        np.save(file, table)
        np.save(file, table)
    with pytest.raises(ValueError, match="several arrays"):
        read_samples("a.npy")
    assert len(read_samples("a.npy", normalizer=Normalizer((5,))).values) == len(
        table
    )  # as a format-1 run was trained


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("shape", [(8, 4), (2, 1, 4, 4)])
def test_float8_is_read(dtype, shape):
    expected = (torch.arange(32) % 5 / 4).view(shape)
    torch.save(expected.to(dtype), "a.pt")
    assert torch.equal(read_samples("a.pt").values, expected)
    assert torch.equal(read_samples(expected.to(dtype)).values, expected)


@pytest.mark.parametrize(
    "tensor",
    [torch.zeros(8, 4, device="meta"), torch.zeros(8, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)],
)
def test_a_tensor_without_usable_values_is_named(tensor):
    torch.save(tensor, "a.pt")
    with pytest.raises(ValueError, match=r"^cannot read a\.pt: .*$"):
        read_samples("a.pt")


@pytest.mark.parametrize(
    ("sample_key", "label_key", "other_keys", "key"),
    [
        ("x_train", "y_train", ("x_test", "y_test"), None),
        ("x_train", "y_train", ("x_test",), None),
        ("x_train", "y_train", ("x_test", "y_test"), "x_train"),
        ("X", "y", ("weights",), "X"),
        ("train_images", "train_labels", ("val_images", "val_labels"), "train_images"),
        ("arr_0", "arr_1", (), "arr_0"),
    ],
)
@pytest.mark.parametrize("label_shape", [(30,), (30, 1)])
def test_labels_follow_the_training_rows(sample_key, label_key, other_keys, key, label_shape):
    labels = np.random.default_rng(0).permutation(30).astype(np.uint8)
    arrays = {sample_key: np.c_[labels, labels], label_key: labels.reshape(label_shape)}
    np.savez("a.npz", **arrays, **dict.fromkeys(other_keys, np.zeros((7, 2), np.uint8)))
    expected = read_data("a.npz", Reading(key=key), 0.2)[0][:, 0].long()
    assert torch.equal(read_labels("a.npz", 0.2, Reading(key=key)), expected)


def test_labels_of_a_saved_tuple():
    torch.save((torch.arange(30.0), torch.arange(30)), "a.pt")
    expected = read_data("a.pt", Reading(key="0"))[0][:, 0].long()
    assert torch.equal(read_labels("a.pt", reading=Reading(key="0")), expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({}, "no labels for x_train"),
        ({"y_train": np.eye(9)}, r"shape \[9, 9\]"),
        ({"y_train": np.arange(9) / 2}, "integer classes"),
        ({"y_train": np.array(["a"] * 9)}, "integer classes"),
    ],
)
def test_unusable_labels(labels, message):
    np.savez("a.npz", x_train=np.zeros(9), x_test=np.zeros(9), **labels)
    with pytest.raises(ValueError, match=message):
        read_labels("a.npz")
