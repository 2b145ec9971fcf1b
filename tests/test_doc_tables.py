"""The manual's generated tables agree with their CSV files."""

import pytest

from bench.doc_tables import list_pages, render_page
from bench.markdown import format_number

RESULTS = "name,n,fast_ms,slow_ms,machine\na,1000,0.5,1.0,Zen\nb,20,250.0,2000.0,Zen\nc,3,1.0,,Zen\n"


def create_page(columns, body="stale\n"):
    return f"Before.\n<!-- table: times.csv\n{columns}\n-->\n{body}<!-- end table -->\nAfter.\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "times.csv").write_text(RESULTS)
    return tmp_path


@pytest.mark.parametrize("page", list_pages(), ids=lambda page: page.name)
def test_page_agrees_with_results(page):
    text = page.read_text(encoding="utf-8")
    assert render_page(text) == text, "run python -m bench.doc_tables"


def test_stale_table_is_replaced(root):
    columns = "Name = name\nN = n\nTime, ms = fast_ms\nSpeedup = slow_ms / fast_ms, summarized"
    expected = """
| Name | N | Time, ms | Speedup |
| --- | --- | --- | --- |
| a | 1,000 | 0.500 | 2.00 |
| b | 20 | 250 | 8.00 |
| c | 3 | 1.00 | - |
| Minimum |  |  | 2.00 |
| Geometric mean |  |  | 4.00 |

Measured on Zen.

"""
    assert render_page(2 * create_page(columns), root) == 2 * create_page(columns, expected)


@pytest.mark.parametrize(
    ("page", "message"),
    [
        (create_page("N = rows"), "has no field 'rows'"),
        (create_page("N: n"), "invalid column 'N: n'"),
        (create_page("N = n").replace("<!-- end table -->", "") + create_page("N = n"), "needs its own"),
    ],
)
def test_invalid_marker_raises(root, page, message):
    with pytest.raises(ValueError, match=message):
        render_page(page, root)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, "0"),
        (3.14e-7, "3.1e-07"),
        (0.02437, "0.0244"),
        (9.996, "10.0"),
        (99.96, "100"),
        (12345.6, "12,346"),
    ],
)
def test_number_format(value, expected):
    assert format_number(value) == expected
