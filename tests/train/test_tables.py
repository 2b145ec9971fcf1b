"""Numeric text tables: every way to save one gives the same values, or an error that names the cause."""

import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cwkernels.train import Reading, read_data
from cwkernels.train.data import read_samples, samples
from cwkernels.train.data.readers import blocks

BODY = "1.5,-2,300\n4.25,5,6\n7,8.5,-9\n10,11,1.25\n"
CLEAN = "a,b,c\n" + BODY
VALUES = [[1.5, -2, 300], [4.25, 5, 6], [7, 8.5, -9], [10, 11, 1.25]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def read_text(content, name="t.csv", **read_options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_samples(name, Reading(**read_options))


@pytest.fixture
def small_blocks(monkeypatch):
    """Many blocks on several threads, even for a short file."""
    monkeypatch.setattr(blocks, "MIN_BLOCK_LENGTH", 2000)
    monkeypatch.setattr(blocks, "BLOCK_LENGTH_PER_COLUMN", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


SAME = {
    "clean": CLEAN,
    "no header": BODY,
    "BOM": "\ufeff" + CLEAN,
    "BOM, no header": "\ufeff" + BODY,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", ", "),
    "title": "Results, 2024\n\n" + CLEAN,
    "title, no header": "Results of 2024\n" + BODY,
    "padded title": "Results,,\n,,\n" + CLEAN,
    "title over semicolons": "Results\n\n" + CLEAN.replace(",", ";"),
    "blank rows": "\n" + CLEAN.replace("6\n", "6\n\n  \n,,\n") + "\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": "a,b,c\n" + BODY.replace("\n", ",\n"),
    "spaces around quotes": '"a" , "b" , "c"\n' + BODY,
    "quote in the title": '"Big" results\n' + CLEAN,
    "quoted numbers": CLEAN.replace("4.25", '"4.25"'),
    "long title": "A remark\n" * 300 + CLEAN,
    "numbered header": "0,1,2\n" + BODY,
    "line break in a name": '"a\n(mm)",b,c\n' + BODY,
    "CR": CLEAN.replace("\n", "\r"),
    "no final line break": CLEAN.rstrip(),
    "bars": CLEAN.replace(",", "|"),
    "single spaces": CLEAN.replace(",", " "),
    "aligned columns": "".join(f"{a:>9}{b:>9}{c:>9}  \n" for a, b, c in [list("abc"), *VALUES]),
    "NumPy's header": "# " + CLEAN.replace(",", " "),
    "U+2212": CLEAN.replace("-", "−"),
    "plus signs": CLEAN.replace("300", "+3E+2"),
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "some trailing separators": CLEAN.replace("6\n", "6,,\n").replace("300", "300,"),
    "title with a comma, no header": "Results, final\n" + BODY,
    "spaces and a trailing separator": BODY.replace("\n", ",\n").replace(",", ", ").replace(" \n", "\n"),
    "blank name": "a,,c\n" + BODY,
    "group names above the header": ",size,\n" + CLEAN,
    "padded metadata": "Exported,2024,\n" + CLEAN,
    "padded title, no header": "Results,,\n" + BODY,
    "pandas' index": pd.DataFrame(VALUES, columns=list("abc")).to_csv(),
    "pandas' index and names": pd.DataFrame(VALUES).to_csv(),
    "pandas' index of text": pd.DataFrame(VALUES, list("wxyz"), list("abc")).to_csv(),
    "pandas' index, saved twice": pd.DataFrame(VALUES, columns=list("abc"))
    .reset_index(names="Unnamed: 0")
    .to_csv(),
    "SQL in a name": 'a\'); DROP TABLE cells; --,"b""",c\n' + BODY,
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_files_as_people_save_them(content):
    assert read_text(content).values.tolist() == VALUES


DECIMAL_COMMAS = {
    "semicolons": EUROPEAN,
    "tabs": EUROPEAN.replace(";", "\t"),
    "title": "Results\n\n" + EUROPEAN,
    "no header": EUROPEAN.partition("\n")[2],
    "quoted": 'a,b,c\n"1,5",-2,300\n"4,25",5,6\n7,"8,5",-9\n10,11,"1,25"\n',
}


@pytest.mark.parametrize("content", DECIMAL_COMMAS.values(), ids=DECIMAL_COMMAS)
def test_decimal_commas_are_named_and_then_read(content):
    with pytest.raises(ValueError, match="--decimal-comma"):
        read_text(content)
    assert read_text(content, decimal_comma=True).values.tolist() == VALUES


def test_one_column_of_decimal_commas_is_not_taken_for_two():
    with pytest.raises(ValueError, match="--decimal-comma"):
        read_text("x\n1,5\n2,25\n")
    assert read_text("x\n1,5\n2,25\n", decimal_comma=True).values.tolist() == [[1.5], [2.25]]
    for content in ("1,5\n2,25\n", "1,5\n2\n3\n"):
        with pytest.raises(ValueError, match="--decimal-comma"):
            read_text(content)
    assert read_text("1,5\n2,25\n", decimal_comma=True).values.tolist() == [[1.5], [2.25]]
    assert read_text("1,5\n2,25\n", header=False).values.tolist() == [[1, 5], [2, 25]]
    assert read_text("x,y\n1,5\n2,25\n").values.tolist() == [[1, 5], [2, 25]]


def test_thousands_points_are_not_taken_for_decimals():
    with pytest.raises(ValueError, match=r"'1\.300'"):
        read_text(EUROPEAN.replace("300", "1.300"), decimal_comma=True)
    assert (
        read_text(EUROPEAN.replace("300", "1.300"), decimal_comma=True, thousands=True).values[0, 2] == 1300
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\n" + CLEAN.replace(",5,", ",five,"), r"line 5, column 2 \('b'\) holds 'five'"),
        (CLEAN.replace("4.25", "#DIV/0!"), "line 3.*#DIV/0!"),
        (CLEAN.replace("4.25", "inf"), "line 3, column 1 .* is infinite"),
        (CLEAN.replace("4.25", "1e999"), "line 3, column 1 .* is infinite"),
        (BODY.replace("1.5", "oops"), "line 1 may be names or data .'oops'"),
        ("a\tb\n# Exported today\n1\t2.5\t3\n2\t4\t5\n", "line 1 has 2 cells"),
        (CLEAN + "1,2,3,4\n", "line 6 has 4 cells, but the table has 3"),
        (CLEAN + "1,2", "line 6 has 2 cells"),
        (CLEAN.replace("4.25,5,6", "4.25,5"), "line 3 has 2 cells"),
        ("1,2\n" + BODY, "line 1 has 2 cells"),
        ("a,b,c,d\n" + BODY, "line 1 has 4 cells"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 1 has 2 cells"),
        ("a,b,c\nmm,kg,s\n" + BODY, "line 2, column 1 .* holds 'mm'"),
        (CLEAN + CLEAN, "line 6, column 1 .* holds 'a'"),
        (",a,b\n7,1.5,2\n1,3,4\n", "row index.*--ignore 1"),
        (",0,1\n7,1.5,2\n1,3,4\n", "row index.*--ignore column:1"),
        ("0,1,2\n3,4,5\n", "--header.*--no-header"),
        ("2019,2020,2021\n" + BODY, "--header.*--no-header"),
        ("1,2,3\n" + BODY, "--header.*--no-header"),
        (CLEAN.replace("300", "3_0"), "line 2.*3_0"),
        ("a,b\n1,\n2,\n", "column 2 .* has no values.*--ignore b"),
        ("a,b\n", "no rows"),
        ("\n", "empty"),
        (",,\n,,\n", "empty"),
        (CLEAN.encode("utf-16-le"), "--encoding"),
    ],
)
def test_malformed_or_ambiguous_file_is_rejected(content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace(",5,", ",,"), r"line 3, column 2 \('b'\) is missing"),
        (CLEAN.replace("4.25", "#N/A"), "line 3, column 1 .* is missing"),
        (BODY.replace("-2", ""), "line 1, column 2 is missing"),
        ("x,kind\n1,cat\n2,dog\n", r"line 2, column 2 \('kind'\) holds 'cat'.*--ignore kind"),
    ],
)
def test_read_data_and_normality_need_numbers(content, message, cli):
    Path("t.csv").write_text(content)
    with pytest.raises(ValueError, match=message) as error:
        read_data("t.csv")
    assert str(error.value) in cli("normality", "t.csv", fails=True)


def test_ignore_takes_a_name_or_a_number():
    content = "x,Species,y\n1,cat,2\n3,dog,4\n"
    for column in ("species", "2", "column:2"):
        table = read_text(content, ignore=(column,))
        assert (table.columns, table.values.tolist()) == (("x", "y"), [[1, 2], [3, 4]])
    with pytest.raises(ValueError, match="no column 'kind'"):
        read_text(content, ignore=("kind",))


def test_the_name_of_a_pandas_series_is_not_a_row():
    content = pd.Series([1.5, 2.5, 4.0]).to_csv(index=False)
    with pytest.raises(ValueError, match="line 1 may be names or data"):
        read_text(content)
    assert read_text(content, header=True).values.tolist() == [[1.5], [2.5], [4]]
    assert read_text(content, header=False).values.tolist() == [[0], [1.5], [2.5], [4]]


@pytest.mark.parametrize("column", ["4", "kind"])
def test_pandas_default_names_beside_a_label(column):
    content = pd.DataFrame(VALUES).assign(kind=list("uvuv")).to_csv(index=False)
    assert read_text(content, ignore=(column,)).values.tolist() == VALUES


@pytest.mark.parametrize(("separator", "line_end"), [("\t", "\n"), (" ", "\n"), (",", "\n"), (",", ",\n")])
@pytest.mark.parametrize("row_names", [["2", "5", "17", "3"], ["Fiat 128", "Volvo", "Merc", "Lotus"]])
def test_row_names_from_r_are_left_out(separator, line_end, row_names):
    rows = [['"a"', '"b"', '"c"']] + [
        [f'"{name}"', *row] for name, row in zip(row_names, VALUES, strict=True)
    ]
    table = read_text("".join(separator.join(map(str, row)) + line_end for row in rows))
    assert (table.columns, table.values.tolist()) == (("a", "b", "c"), VALUES)


@pytest.mark.parametrize("header", [None, True])
def test_a_blank_name_keeps_the_header(header):
    table = read_text("a,,c\n" + BODY, header=header)
    assert (table.columns, table.values.tolist()) == (("a", "", "c"), VALUES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_needs_the_option(encoding):
    content = ("höhe,b,c\n" + BODY).encode(encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read_text(content)
    table = read_text(content, encoding=encoding)
    assert (table.columns, table.values.tolist()) == (("höhe", "b", "c"), VALUES)
    with pytest.raises(ValueError, match="--encoding"):
        Reading(encoding="rot13")


def test_a_last_row_of_totals_is_left_out_or_rejected():
    content = "item,a,b,c\n" + pd.DataFrame(VALUES, list("wxyz")).to_csv(header=False)
    for last_row in ("Total,22.75,22.5,298.25", "TOTAL:,,,298.25\n,,,\n", "Mean,5.6875,5.625,74.56"):
        assert read_text(content + last_row, ignore=("item",)).values.tolist() == VALUES
    assert read_text(content + "Total,22.75,22.5,298.25").schema[0].categories == tuple("wxyz")
    for last_row in ("Total,1,2,3", ",22.75,22.5,298.25", "Razem,22.75,22.5,298.25"):
        with pytest.raises(ValueError, match=r"line 6 .*--keep-last-row"):
            read_text(content + last_row, ignore=("item",))
        assert len(read_text(content + last_row, ignore=("item",), keep_last_row=True).values) == 5


def test_total_may_be_an_ordinary_category():
    assert len(read_text("sex,n\nmale,1\nTotal,2\nmale,3\nTotal,6\n").values) == 4


def test_rows_of_empty_cells_are_recorded():
    table = read_text("a,b\n,\n1.5,2\n\n,\nNA,NA\n3,4\n,\n")
    np.testing.assert_array_equal(table.values, [[1.5, 2], [np.nan, np.nan], [3, 4]])
    assert table.empty_rows == (0, 2)
    assert read_text('x\n1.5\n\n""\n2\n\n').empty_rows == (1, 2)


def test_a_pipe_is_read(small_blocks):
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_text, args=(CLEAN + BODY * 999,))
    writer.start()
    assert read_samples("pipe").values.tolist() == VALUES * 1000
    writer.join()


@pytest.mark.parametrize("rows_before", [0, 1503])
@pytest.mark.parametrize(
    "notes",
    [("'tis", "dogs'"), ('"x, y"', '"a ""b"""'), ('"x\n"', '"y\n\nz"'), (' "x, 5"', "#"), ('5" disk', "")],
)
def test_no_text_in_an_ignored_column_costs_a_row(notes, rows_before, small_blocks):
    content = "a,note,b\n" + "0,x,0\n" * rows_before + "1,{},2\n3,{},4\n5,x,6\n".format(*notes)
    assert read_text(content, ignore=("note",)).values.tolist() == [[0, 0]] * rows_before + [
        [1, 2],
        [3, 4],
        [5, 6],
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,2\n", "line 3002 has 2 cells"),
        ("1,2,x,4\n", "line 3002 has 4 cells"),
        ('1,2,"x\n3,4,y\n', "quotes from line 3002"),
        ('1,2,"x\n3,4,"y\n', "quotes from line 3002"),
        ("1,inf,x\n", "line 3002, column 2 .* is infinite"),
        ('1,"2,5",x\n', "line 3002, column 2 .*--decimal-comma"),
        ('1,2,"x\ny"\n\n3,z,y\n', "line 3005, column 2"),
    ],
)
def test_a_fault_past_the_first_block_is_named(row, message, small_blocks):
    with pytest.raises(ValueError, match=message):
        read_text("a,b,note\n" + "1,2,x\n" * 3000 + row, ignore=("note",))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("row", ["3.5,NA,,", "  3.5 ,  NA  ", '3.5, ""', "3.5,\n \n"])
def test_padding_and_trailing_separators_may_start_late(row, line_end, small_blocks):
    content = "a,b\n" + "1.5,2\n" * 1500 + row + "\n1.5,2\n"
    values = read_text(content.replace("\n", line_end)).values
    np.testing.assert_array_equal(values[1499:], [[1.5, 2], [3.5, np.nan], [1.5, 2]])


def test_a_late_value_after_trailing_separators_is_not_dropped():
    with pytest.raises(ValueError, match="line 3001 has 3 cells"):
        read_text("1,2,\n" * 3000 + "1,2,3\n")


def test_a_long_title_over_a_wide_table():
    row = ",".join(["1.25"] * 5000) + "\n"
    assert read_text("A remark\n" * 50 + row * 30).values.shape == (30, 5000)


def test_numeric_names_need_the_header_option():
    assert read_text("2019,2020,2021\n" + BODY, header=True).values.tolist() == VALUES


def test_a_path_is_not_a_pattern():
    read_text("1.5,2\n3,4\n", name="t1.csv")
    assert read_text(CLEAN, name="t[1].csv").values.tolist() == VALUES


def test_a_long_file_keeps_its_order_and_names_a_late_fault():
    values = np.arange(300_000.0).reshape(-1, 2) + 0.5
    np.savetxt("long.csv", values, delimiter=",", fmt="%.1f")
    np.testing.assert_array_equal(read_samples("long.csv").values, values)
    with pytest.raises(ValueError, match="line 150001, column 2"):
        read_text(Path("long.csv").read_text() + "1,x\n")


@pytest.mark.parametrize("row_names", [["1", "2", "3"], ["Fiat", "Volvo", "Merc"], ['"1"', '"5"', '"3"']])
def test_row_names_from_r_before_an_empty_last_column_are_ambiguous(row_names):
    content = "a\tb\tc\n" + "".join(f"{name}\t1.5\t{k}\t\n" for k, name in enumerate(row_names))
    with pytest.raises(ValueError, match=r"line 1 has 3 names for rows of 4 cells.*--header.*separator"):
        read_text(content)
    assert read_text(content, header=True).values[:, 1].tolist() == [1.5] * 3
    table = read_text("\t" + content.replace('"5"', '"2"'), ignore=("c",))
    assert (table.columns, table.values[:, 0].tolist()) == (("a", "b"), [1.5] * 3)


def test_a_file_past_the_limit_is_refused(monkeypatch):
    for byte_count in (10, len(CLEAN)):  # the text, then the values
        monkeypatch.setattr(samples, "MAX_BYTES", byte_count)
        with pytest.raises(ValueError, match="limit"):
            read_text(CLEAN)


def test_a_line_of_over_2_mb():
    values = np.random.default_rng(0).normal(size=(2, 20_000))
    np.savetxt("t.csv", values, delimiter=",", fmt="%.100e")
    np.testing.assert_array_equal(read_samples("t.csv").values, values)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    arrays(float, st.tuples(st.integers(1, 6), st.integers(1, 4)), elements=st.floats(-1e300, 1e300)),
    st.sampled_from(",;\t "),
    st.booleans(),
)
def test_what_numpy_writes_comes_back_exactly(values, separator, has_header):
    header = separator.join("wxyz"[: values.shape[1]]) if has_header else ""
    np.savetxt("t.csv", values, delimiter=separator, header=header)
    assert read_samples("t.csv", Reading(keep_last_row=True)).values.numpy().tobytes() == values.tobytes()
