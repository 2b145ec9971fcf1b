"""The commands `normality` and `two-sample`."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import cwkernels


@pytest.fixture
def frame():
    return pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["a", "$b$", "c"])


def test_normality_reports_and_plots_the_worst_column(cli, frame):
    frame["$b$"] += 10 * (frame.index % 2)
    frame.to_csv("t.csv", index=False)
    command = "normality", "t.csv", "--ignore", "a", "--draws", 99, "--plot", "plots/qq.svg"
    result = json.loads(cli(*command, "--json"))
    assert (result["pvalue"], result["part"], result["direction"]) == (0.01, "column", [1, 0])
    assert result["worst_axis"] == "column 2 ('$b$')"
    assert "Worst axis: column 2 ('$b$')" in Path("plots/qq.svg").read_text()
    assert "--force" in cli(*command, fails=True)
    assert "omit --statistic" in cli(*command, "--statistic", "cw", fails=True)


def test_normality_names_an_outlier(cli, frame):
    frame.iloc[4] = 1e9
    frame.to_csv("t.csv", index=False)
    assert re.search(r"outlier row +5\n", cli("normality", "t.csv", "--draws", 19))


def test_the_hint_for_dependent_columns_works(cli, frame):
    frame.assign(change=frame.c - frame.a).to_csv("t.csv", index=False, float_format="%.3f")
    error = cli("normality", "t.csv", fails=True)
    assert "column 1 ('a'), column 3 ('c'), column 4 ('change') are linearly dependent" in error
    assert "(--ignore change)" in error
    assert "pvalue" in cli("normality", "t.csv", "--ignore", "change", "--draws", 19)


def test_two_sample_matches_columns_by_name(cli, frame):
    x, y = frame[:70], frame[70:].assign(c=lambda part: part.c + 2)
    x.to_csv("x.csv", index=False)
    y[["c", "a", "$b$"]].to_csv("y.csv", index=False)
    result = json.loads(cli("two-sample", "x.csv", "y.csv", "--json", "--plot", "evidence.png"))
    assert (result["x_rows"], result["y_rows"], result["pvalue"]) == (70, 50, 0.001)
    assert result["statistic"] == pytest.approx(cwkernels.two_sample_test(x, y).statistic, rel=1e-5)
    with Image.open("evidence.png") as image:
        assert image.format == "PNG"
    assert json.loads(cli("two-sample", "x.csv", "y.csv", "--json", "--ignore", "c"))["pvalue"] > 0.05
    assert "omit --bandwidth" in cli(
        "two-sample", "x.csv", "y.csv", "--kernel", "energy", "--bandwidth", 1, fails=True
    )
    y.rename(columns={"c": "d"}).to_csv("y.csv", index=False)
    assert "differ in 'c', 'd'" in cli("two-sample", "x.csv", "y.csv", fails=True)
