"""Arrays, DataFrames, dependent columns and progress reports."""

import io
import itertools
import pickle
import sys

import numpy as np
import pytest
import torch

from cwkernels import normality_test, two_sample_test
from cwkernels.inference import progress

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(40, 3))


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


@pytest.mark.parametrize(
    "array",
    [
        VALUES[::-1],
        VALUES.astype(">f4"),
        VALUES.astype(np.longdouble),
        VALUES.astype(object),
        np.broadcast_to(VALUES, VALUES.shape),
        (100 * VALUES).astype(np.int16),
        VALUES > 0,
        VALUES[:, 0],
    ],
)
def test_arrays_match_tensors(array):
    x = torch.tensor(array.astype(np.float64).reshape(40, -1).copy())
    assert normality_test(array, draws=19).pvalue == normality_test(x, draws=19).pvalue
    assert two_sample_test(array[:15], array[15:]).pvalue == two_sample_test(x[:15], x[15:]).pvalue


def test_a_masked_value_gives_no_pvalue():
    assert np.isnan(normality_test(np.ma.masked_greater(VALUES, 2), draws=19).pvalue)


@pytest.mark.parametrize("library", ["pandas", "pyarrow"])
def test_frames_name_their_columns(library):
    module = pytest.importorskip(library)
    make_frame = module.table if library == "pyarrow" else module.DataFrame
    columns = {"height": VALUES[:, 0], "flag": VALUES[:, 1] > 0, "count": (100 * VALUES[:, 2]).astype(int)}
    frame, reordered = make_frame(columns), make_frame(dict(reversed(columns.items())))
    result = normality_test(frame, draws=19)
    assert (result.pvalue, result.column) == (0.05, "flag")
    assert two_sample_test(frame, reordered).pvalue == 1
    with pytest.raises(ValueError, match="differ in 'flag', 'count', 'age'"):
        two_sample_test(frame, make_frame({"height": VALUES[:, 0], "age": VALUES[:, 1]}))
    for column in ["a"] * 40, [None, *range(39)]:
        with pytest.raises(ValueError, match="non-numeric values in column 'extra'"):
            normality_test(make_frame({**columns, "extra": column}))


def test_nullable_columns_and_series(pd):
    frame = pd.DataFrame({"a": VALUES[:, 0], "b": (100 * VALUES[:, 1]).astype(int)})
    assert normality_test(frame.convert_dtypes(), draws=19) == normality_test(frame, draws=19)
    assert normality_test(frame["a"], draws=19) == normality_test(VALUES[:, :1], draws=19)


def make_differences():
    before = 100 + 15 * torch.randn(300)
    after = before + torch.randn(300)
    return {"before": before, "age": torch.randn(300), "after": after, "change": after - before}


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame,
        lambda frame: frame.astype("float64"),
        lambda frame: frame.astype("float64").round(2),
        lambda frame: frame.map(lambda value: float(f"{value:.5g}")),
    ],
    ids=["float32", "widened", "two_decimals", "five_digits"],
)
def test_dependent_columns_are_named_in_any_order(pd, convert):
    frame = convert(pd.DataFrame({name: column.numpy() for name, column in make_differences().items()}))
    for order in map(list, itertools.permutations(frame.columns)):
        names = ", ".join(repr(name) for name in order if name != "age")
        with pytest.raises(ValueError, match=f"singular: columns {names} are linearly dependent") as error:
            normality_test(frame[order], statistic="cw")
    normality_test(frame[order].drop(columns=[order[i] for i in error.value.redundant]), draws=1)


def test_a_low_rank_product_is_singular(device):
    x = torch.randn(2000, 127) @ torch.randn(127, 128)
    for _ in range(3):
        with pytest.raises(ValueError, match=r"and \d+ more are linearly dependent"):
            normality_test(x[:, torch.randperm(128)].to(device))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_dropping_the_redundant_columns_works(dtype):
    x = torch.randn(100, 4, dtype=torch.float64)
    x[3] = 1e9
    x = torch.stack([x[:, 0], x[:, 0] + x[:, 1], x[:, 1], x[:, 2], x[:, 3], -3 * x[:, 3]], 1).to(dtype)
    with pytest.raises(ValueError, match=r"x\[1\] is singular: columns 0, 1, 2, 4, 5 are") as error:
        normality_test(torch.stack([torch.randn_like(x), x]))
    assert pickle.loads(pickle.dumps(error.value)).redundant == [2, 5]
    assert normality_test(x[:, [0, 1, 3, 4]], draws=19).row == 3


@pytest.mark.parametrize("column", [torch.zeros(50), 0.1 * torch.arange(1, 51) / torch.arange(1, 51)])
def test_a_constant_column_is_named(column):
    with pytest.raises(ValueError, match="column 1 is constant"):
        normality_test(torch.stack([torch.randn(50), column], 1))


def test_independent_columns_are_accepted():
    x = torch.randn(300, 4, dtype=torch.float64)
    for accepted in (
        (x + 1e5).float(),
        x + 1e12,
        (x + 1.7e7).round(),
        x.round(decimals=1),
        (x > 2).double(),
        (10 * x).exp(),
        x[:, :1] + 1e-4 * x,
        x[:6],
        torch.stack([1e8 + (torch.arange(30_000) == 9).double(), torch.randn(30_000)], 1),
    ):
        assert normality_test(accepted, draws=1).pvalue > 0


TESTS = [
    lambda **options: normality_test(torch.randn(600, 20), draws=99, **options),
    lambda **options: normality_test(torch.randn(2, 3000, 2), draws=19, **options),
    lambda **options: normality_test(
        torch.randn(600, 20), statistic="cw", draws=99, generator=torch.default_generator, **options
    ),
    lambda **options: two_sample_test(*torch.randn(2, 2, 50, 2), draws=3000, **options),
]


@pytest.mark.parametrize("run_test", TESTS)
def test_progress_rises_to_one(run_test):
    fractions = []
    run_test(progress=fractions.append)
    assert fractions == sorted(fractions)
    assert 0 < fractions[0] < fractions[-1] == 1


@pytest.mark.parametrize(("is_terminal", "is_enabled"), [(True, True), (True, False), (False, True)])
def test_progress_is_shown_only_in_a_terminal(monkeypatch, is_terminal, is_enabled):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    TESTS[0](progress=is_enabled)
    if is_terminal and is_enabled:
        assert stream.getvalue().startswith("\rnormality_test: ") and stream.getvalue().endswith(" \r")
    else:
        assert not stream.getvalue()
