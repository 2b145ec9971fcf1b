"""The types of a table's columns, from files, DataFrames and Datasets, and matching them to a model's."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cwkernels.cli.parser import build_parser
from cwkernels.train import Reading, read_data
from cwkernels.train.data import Column, Normalizer, read_samples
from cwkernels.train.data.export import write_csv
from cwkernels.train.data.readers import blocks

NAN = np.nan
MIXED = """mass,count,tagged,site
1.5,3,True,north
,4,False,south
2.25,NA,,north
4,6,True,
"""
SCHEMA = (
    Column("mass", "float"),
    Column("count", "integer"),
    Column("tagged", "boolean", ("False", "True")),
    Column("site", "categorical", ("north", "south")),
)
VALUES = [[1.5, 3, 1, 0], [NAN, 4, 0, 1], [2.25, NAN, NAN, 0], [4, 6, 1, NAN]]
MODEL_NORMALIZER = Normalizer((4,), tuple(column.name for column in SCHEMA), schema=SCHEMA)


def read_text(content, normalizer=None, **options):
    Path("t.csv").write_text(content, encoding="utf-8")
    return read_samples("t.csv", Reading(**options), normalizer)


def create_csv(cells, name="value"):
    """A column of floats, then `cells`."""
    return pd.DataFrame({"x": np.arange(len(cells)) + 0.5, name: cells}).to_csv(index=False)


def assert_is_mixed_table(table):
    assert table.schema == SCHEMA
    np.testing.assert_array_equal(table.values, VALUES)


@pytest.mark.parametrize(
    "content",
    [
        MIXED,
        MIXED.replace(",", ";"),
        MIXED.replace(",", " , "),
        MIXED.replace("NA", "n/a").replace("\n,", "\nNaN,"),
        MIXED.replace("NA", "?").replace("\n,", "\n ,"),
        MIXED.replace("3,", "3.0,"),
        MIXED.replace("\n", "\r\n"),
        MIXED + "\n,,,\n",
        "Survey,,,\n" + MIXED,
        re.sub(r"[^,\n]+", r'"\g<0>"', MIXED),
    ],
)
def test_mixed_file(content):
    assert_is_mixed_table(read_text(content))


def test_frames_give_the_same_table_as_their_file():
    read_text(MIXED)
    frame = pd.read_csv("t.csv")
    arrow_frame = pd.read_csv("t.csv", dtype_backend="pyarrow")
    for source in (frame, frame.convert_dtypes(), frame.astype(object), arrow_frame, pyarrow.table(frame)):
        assert_is_mixed_table(read_samples(source))
    assert_is_mixed_table(read_samples(frame.assign(note=list("abcd")), Reading(ignore=("note",))))
    assert read_samples(frame["site"]).schema == SCHEMA[3:]


def test_a_numeric_frame_gives_the_tensor_of_its_array():
    """Runs store a hash of these bytes."""
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)) * 50)
    for dtypes in ("float32", "float64", "int8", "int64", {0: "float32", 1: "int16"}):
        table, expected = (
            read_samples(frame.astype(dtypes)).values,
            read_samples(np.asarray(frame.astype(dtypes))).values,
        )
        assert table.dtype == expected.dtype and torch.equal(table, expected)


def test_read_data_takes_bool_and_nullable_columns():
    frame = pd.DataFrame({"flag": [True, False] * 4, "count": pd.array(range(8), "Int64")})
    assert sorted(torch.cat(read_data(frame)).tolist(), key=lambda row: row[1]) == [
        [1 - k % 2, k] for k in range(8)
    ]
    frame.loc[5, "count"] = pd.NA
    with pytest.raises(ValueError, match=r"position 5, column 2 \('count'\) is missing"):
        read_data(frame)


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["yes", "no", "YES", "yes"], ("no", "yes")),
        (["TRUE", "TRUE", "TRUE", "TRUE"], ("FALSE", "TRUE")),
        (["Y", "N", "N", "Y"], ("N", "Y")),
    ],
)
def test_a_boolean_keeps_its_spellings(cells, categories):
    table = read_text(create_csv(cells))
    assert table.schema[1] == Column("value", "boolean", categories)
    assert table.values[:, 1].tolist() == [cell.lower() == categories[1].lower() for cell in cells]


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["None", "Mild", "None", "NA"], ("Mild", "None")),
        (["Aa", "AA", "aa", "Aa"], ("AA", "Aa", "aa")),
        (["é", "e\u0301", " é ", "F"], ("F", "é")),
        (["18-25", "26-35", "18-25", "65+"], ("18-25", "26-35", "65+")),
        (["4", "f", "r", "f", "r"], ("4", "f", "r")),
        (["'=A1", "'-", "'tis", "A−"], ("'tis", "-", "=A1", "A−")),
    ],
)
def test_categories(cells, categories):
    assert read_text(create_csv(cells)).schema[1] == Column("value", "categorical", categories)


def test_numbers_are_categories_only_when_declared():
    content = create_csv(["02", "1", "02", "10"])
    assert read_text(content).schema[1].kind == "integer"
    assert read_text(content, categorical=("value",)).schema[1].categories == ("02", "1", "10")
    assert read_samples(pd.Series([3, 1, 3], dtype="category")).schema[0].categories == ("1", "3")


def test_missing_option_matches_text_and_numbers():
    table = read_text(create_csv(["1", "-999.0", "unknown", "2"]), missing=("-999", "unknown"))
    np.testing.assert_array_equal(table.values[:, 1], [1, NAN, NAN, 2])


@pytest.mark.parametrize("cells", [["1.5", "2.5"], ["north", "south"]])
def test_a_column_may_start_with_missing_cells(cells):
    column = read_text(create_csv([""] * 2000 + cells * 2)).values[:, 1]
    assert column[:2000].isnan().all() and column[2000:].tolist() in ([1.5, 2.5] * 2, [0, 1] * 2)


UNUSABLE_COLUMNS = {
    "stray text": (["1.5"] * 5 + ["broken"] + ["2"] * 6, "line 7, .* holds 'broken'"),
    "late stray text": (["1.5"] * 2000 + ["broken"], "line 2002, .* holds 'broken'"),
    "mostly censored": (["<0.5"] * 9 + ["0.7", "0.9"], "line 2, .* holds '<0.5'"),
    "open-ended count": (["0", "1", "2", "3+"] * 3, "line 5, .* holds '3\\+'"),
    "thousands": (["1,200", "950", "1,200", "12,000"], "--thousands"),
    "currency": (["$5.50", "$7.00"] * 3, "holds '\\$5.50'"),
    "units": ([f"{k % 20}.5 mm" for k in range(200)], "holds '0.5 mm'"),
    "two spellings": (
        ["Dream", "Dream", "dream", "Biscoe"],
        "line 4, .* 'dream' where other rows have 'Dream'",
    ),
    "identifier": ([f"K{k:05}" for k in range(12)], "identifier or free text"),
    "many identifiers": ([f"K{k:05}" for k in range(5000)], "5,000 distinct values"),
    "free text": ([f"seen on trip {k % 300}, twice" for k in range(1500)], "identifier or free text"),
    "ISO dates": (["2024-01-31", "2024-02-01 10:30:00"] * 3, "dates"),
    "local dates": (["31.01.2024", "1/2/24", "3 Mar 2024", "Jan 5, 2024"] * 3, "dates"),
}


@pytest.mark.parametrize(("cells", "message"), UNUSABLE_COLUMNS.values(), ids=UNUSABLE_COLUMNS)
def test_an_unusable_column_is_named_and_every_suggested_flag_works(cells, message):
    with pytest.raises(ValueError, match=message) as error:
        read_text(create_csv(cells))
    suggestions = re.findall(r"\((--[^)]*)\)", str(error.value))
    assert "--ignore value" in suggestions
    for suggestion in suggestions:
        options = vars(build_parser().parse_args(["normality", "t.csv", *shlex.split(suggestion)]))
        del options["command"], options["file"]
        assert len(read_samples("t.csv", Reading(**options)).values) == len(cells)


def test_one_error_names_every_unusable_column():
    frame = pd.DataFrame({"PassengerId": range(8), "year": range(2000, 2008), "name": list("abcdefgh")})
    frame = frame.assign(day=pd.date_range("2024-01-01", periods=8), tags=[[1]] * 8)
    with pytest.raises(ValueError, match=r"\(--ignore PassengerId name day tags\)"):
        read_samples(frame)
    assert read_samples(frame, Reading(ignore=("PassengerId", "name", "day", "tags"))).columns == ("year",)


def test_declared_categories_have_a_limit():
    with pytest.raises(ValueError, match="1,001 categories"):
        read_text(create_csv(range(1001)), categorical=("value",))


@pytest.mark.parametrize(
    "content",
    ["country,2019,2020\nPeru,1.5,2\nChad,3,4.5\n", "a,x\na,y\nb,x\n", "sex,5\n" + "m,1\nf,2\n" * 3],
)
def test_a_first_row_of_text_and_numbers_may_be_ambiguous(content):
    with pytest.raises(ValueError, match="line 1 may be names or data"):
        read_text(content)


def test_a_mixed_file_without_a_header_keeps_its_first_row():
    table = read_text("NA,north\n1.5,south\n2.5,north\n")
    np.testing.assert_array_equal(table.values, [[NAN, 0], [1.5, 1], [2.5, 0]])


def test_columns_are_matched_to_a_model_by_name():
    read_text(MIXED)
    frame = pd.read_csv("t.csv").iloc[:, ::-1].rename(columns=str.upper).assign(extra=list("abcd"))
    assert_is_mixed_table(read_samples(frame, normalizer=MODEL_NORMALIZER))
    assert_is_mixed_table(read_text(frame.to_csv(), MODEL_NORMALIZER))
    assert_is_mixed_table(read_text(MIXED.partition("\n")[2], MODEL_NORMALIZER))
    with pytest.raises(ValueError, match="one column named 'site'"):
        read_samples(frame.drop(columns="SITE"), normalizer=MODEL_NORMALIZER)


def test_names_that_differ_in_case_are_matched_exactly():
    normalizer = Normalizer((2,), ("p", "P"))
    assert read_text("P,p\n1.5,2\n", normalizer).values.tolist() == [[2, 1.5]]


def test_categories_take_the_indices_of_the_model():
    header = MIXED.partition("\n")[0]
    assert read_text(f"{header}\n1,2,yes,South\n", MODEL_NORMALIZER).values.tolist() == [[1, 2, 1, 1]]
    with pytest.raises(
        ValueError, match=r"line 3, column 4 .* 'east', a category that the model has not seen"
    ):
        read_text(f"{header}\n1,2,True,south\n1,2,True,east\n", MODEL_NORMALIZER)
    with pytest.raises(ValueError, match=r"line 2, column 1 .* 'heavy'"):
        read_text(f"{header}\nheavy,2,True,south\n", MODEL_NORMALIZER)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.text("ab1 ,;|\t\n\"'=-é", min_size=1, max_size=5).map(str.strip).filter(bool),
        min_size=1,
        max_size=4,
        unique=True,
    ),
    st.integers(1, 30),
    st.booleans(),
)
def test_written_samples_read_back(monkeypatch, categories, row_count, decimal_comma):
    monkeypatch.setattr(blocks, "MIN_BLOCK_LENGTH", 50)
    schema = (Column("=x", "float"), Column("kind", "categorical", tuple(categories)), Column("n", "integer"))
    normalizer, generator = (
        Normalizer((3,), ("=x", "kind", "n"), schema=schema),
        np.random.default_rng(row_count),
    )
    values = generator.integers(len(categories), size=(row_count, 3)).astype(float)
    values[:, 0] = generator.normal(size=row_count)
    values[:, 1:][generator.random((row_count, 2)) < 0.2] = NAN
    with open("t.csv", "wb") as file:
        write_csv(torch.from_numpy(values), normalizer, file, Reading(decimal_comma=decimal_comma))
    np.testing.assert_array_equal(
        read_samples("t.csv", Reading(decimal_comma=decimal_comma), normalizer).values, values
    )
