"""Datasets, built-in names, the input of `normality`, and the data of format-1 runs."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

from cwkernels.cli.output import print_values
from cwkernels.train import Config, Reading, evaluate, fit, read_data, read_labels, resume
from cwkernels.train.data import DatasetSource, Normalizer, read_samples, reread_split


class ListDataset(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def test_dataset_of_dicts(images):
    dataset = ListDataset({"image": image, "label": k, "path": f"{k}.png"} for k, image in enumerate(images))
    assert torch.equal(read_samples(dataset).values, images)
    assert torch.equal(read_data(dataset)[0], images[read_labels(dataset)] / 255)
    pairs = ListDataset({"image": image, "negative": 255 - image} for image in images)
    with pytest.raises(ValueError, match=r"key=.*'image', 'negative'"):
        read_samples(pairs)
    assert torch.equal(read_samples(pairs, Reading(key="negative")).values, 255 - images)


def test_dicts_of_scalars_are_a_table():
    table = read_samples(
        ListDataset([{"x": torch.tensor(0.5), "site": "b"}, {"site": "a", "x": 2}, {"site": "b"}])
    )
    assert [column.kind for column in table.schema] == ["float", "categorical"]
    np.testing.assert_array_equal(table.values, [[0.5, 1], [2, 0], [np.nan, 1]])


def test_palette_images_give_their_colors():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8) % 2).convert("P")
    image.putpalette([200, 10, 30, 0, 90, 250])
    expected = torch.tensor(np.array(image.convert("RGB"))).permute(2, 0, 1)
    assert expected[:, 0, 1].tolist() == [0, 90, 250]
    for item in (image, (image, 3), [image, 3], {"image": image}):
        assert torch.equal(read_samples(ListDataset([item] * 2)).values[1], expected)


def test_labels_of_a_tensor_dataset_follow_read_data(table):
    x = torch.tensor(table)
    dataset = TensorDataset(x, torch.arange(100))
    assert torch.equal(x[read_labels(dataset, 0.3)], read_data(dataset, held_out=0.3)[0])
    for source, message in [
        (TensorDataset(x), "no labels"),
        (TensorDataset(x, x[:, 0]), "integer"),
        (x, "no labels"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_labels(source)


def test_a_builtin_name_beside_a_directory_is_ambiguous(cli):
    os.mkdir("digits")
    Image.new("L", (5, 5)).save("digits/0.png")
    assert "builtin:digits or ./digits" in cli("train", "ae", "--data", "digits", fails=True)
    assert len(read_samples("./digits").values) == len(read_samples(Path("digits")).values) == 1
    assert len(read_samples("builtin:digits").values) == 1797


def test_the_default_data_and_a_stored_name_are_never_ambiguous():
    os.mkdir("digits")
    config = Config("ae", epochs=1, hidden=(4,), batch_size=512, device="cpu")
    model = fit(config, out="digits", progress=False, pictures=False)
    assert resume("digits", epochs=2, progress=False, pictures=False).dataset_source.source == "digits"
    assert evaluate(model, samples=10, points=10)["reconstruction"] > 0


def run_normality(cli, *arguments):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(cli("normality", *arguments, "--json", "--draws", 19), parse_constant=reject_constant)


def test_normality_names_a_constant_column(cli, table):
    pd.DataFrame(table, columns=list("abcde")).to_csv("t.csv")
    np.savetxt("t.txt", table)
    np.save("t.npy", table)
    for name, reference in [("t.csv", "d"), ("t.txt", "4"), ("t.npy", "4")]:
        assert f"(--ignore {reference})" in cli("normality", name, fails=True)
        assert run_normality(cli, name, "--ignore", reference)["columns"] == 4
    assert "(--ignore 4)" in cli("normality", "t.txt", "--ignore", 1, fails=True)


def test_normality_names_flags_for_dependent_columns(cli, table):
    np.save("t.npy", table[:, [0, 1, 1]])
    error = cli("normality", "t.npy", fails=True)
    assert "column 2, column 3 are linearly dependent" in error and "(--ignore 3)" in error


@pytest.mark.parametrize("scales", [1e200, 1e-200, [1e305, 1, 1e-310]])
def test_normality_is_independent_of_scale(cli, scales):
    x = np.random.default_rng(0).normal(size=(50, 3))
    np.save("unit.npy", x)
    np.savetxt("scaled.txt", x * scales)
    actual, expected = run_normality(cli, "scaled.txt"), run_normality(cli, "unit.npy")
    for name in "statistic", "pvalue", "part", "worst_axis":
        assert actual[name] == pytest.approx(expected[name])


def test_json_has_no_nan(cli, capsys):
    np.save("t.npy", np.random.default_rng(0).normal(size=(50, 3)) * 1e200)
    assert "overflow" in cli("normality", "t.npy", "--no-whiten", "--json", "--statistic", "cw", fails=True)
    print_values({"score": float("nan"), "rows": 3}, as_json=True)
    assert capsys.readouterr().out == '{"score": null, "rows": 3}\n'


def test_a_table_on_standard_input(child_environment, cli, table):
    np.savetxt("t.csv", table[:, :3], delimiter=",")
    command = [sys.executable, "-m", "cwkernels", "normality", "/dev/stdin", "--json", "--draws", "19"]
    output = subprocess.check_output(command, input=Path("t.csv").read_bytes())
    assert json.loads(output) == run_normality(cli, "t.csv")


ROWS = [[k + 0.5, 2.0 * k + 1] for k in range(7)]
BODY = "".join(f"{a},{b}\n" for a, b in ROWS)
# The file, then the names and the values that release 0.1.0 read from it.
FORMAT_1_TABLES = {
    "name of a Series": ("0\n" + "".join(f"{a}\n" for a, _ in ROWS), None, [[0]] + [row[:1] for row in ROWS]),
    "years as names": ("2019,2020\n" + BODY, None, [[2019, 2020], *ROWS]),
    "two integer columns": ("1,5\n2,25\n" * 4, None, [[1, 5], [2, 25]] * 4),
    "Latin-1": ("höhe,b\n" + BODY, ("h\ufffdhe", "b"), ROWS),
    "sums": ("a,b\n" + BODY + "24.5,49\n", ("a", "b"), [*ROWS, [24.5, 49]]),
    "identifier": ("id\n" + "".join(f"{k}\n" for k in range(7)), ("id",), [[k] for k in range(7)]),
    "old index": (
        "Unnamed: 0,b\n" + BODY.replace(".5", ""),
        ("Unnamed: 0", "b"),
        [[k, 2 * k + 1] for k in range(7)],
    ),
    "empty row": ("a,b\n,\n" + BODY, ("a", "b"), ROWS),
}


@pytest.mark.parametrize(("content", "names", "rows"), FORMAT_1_TABLES.values(), ids=FORMAT_1_TABLES)
def test_a_format_1_run_resumes_on_the_values_it_was_trained_on(content, names, rows):
    Path("t.csv").write_text(content, encoding="latin-1")
    values = np.array(rows, float)
    fingerprint = hashlib.sha256(str((*values.shape, 0)).encode() + values.tobytes()).hexdigest()
    dataset_source = DatasetSource(os.path.abspath("t.csv"), Reading(), fingerprint)
    split, stored_origin = reread_split(None, dataset_source, Normalizer(values.shape[1:], names), Config())
    assert sorted(torch.cat([split.train, split.held_out]).tolist()) == sorted(rows)
    assert stored_origin == dataset_source
