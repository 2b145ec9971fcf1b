"""Regenerates the tables of README.md and docs/*.md from CSV files: `python -m bench.doc_tables`.

A page marks a generated table with two comments. The first names the CSV file, relative to the repository,
and then has one line for each column:

    <!-- table: bench/results/ni_cw.csv
    N = n
    Time, ms = cwkernels_ms
    Speedup = tiled_ms / cwkernels_ms, summarized
    -->
    <!-- end table -->

A column is a field of the file or the ratio of two fields. ", summarized" adds its minimum and geometric mean
under the table. If the file has a `machine` field, it becomes the table's caption. Several files
with the same fields, separated by commas, make one table.
"""

import argparse
import csv
import re
from pathlib import Path
from statistics import geometric_mean

from .markdown import MISSING, format_number, format_table

ROOT = Path(__file__).resolve().parents[1]
TABLE_PATTERN = re.compile(
    r"^(?P<header><!-- table: (?P<path>\S+)\n(?P<columns>.*?)-->\n)(?P<body>.*?)^<!-- end table -->$",
    re.DOTALL | re.MULTILINE,
)
COLUMN_PATTERN = re.compile(
    r"(?P<heading>.+) = (?P<field>\w+)(?: / (?P<divisor>\w+))?(?P<summary>, summarized)?"
)

Value = str | int | float | None


def list_pages() -> list[Path]:
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def parse_cell(text: str) -> Value:
    for convert in int, float:
        try:
            return convert(text)
        except ValueError:
            continue
    return text or None


def format_value(value: Value) -> str:
    return (
        value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else format_number(value)
    )


def read_column(records: list[dict[str, str]], field: str, path: Path) -> list[Value]:
    if field not in records[0]:
        raise ValueError(f"{path} has no field {field!r}; it has {', '.join(records[0])}")
    return [parse_cell(record[field]) for record in records]


def render_table(paths: list[Path], column_lines: str) -> str:
    """Returns the Markdown table of the CSV files `paths`, followed by its caption."""
    records: list[dict[str, str]] = []
    for path in paths:
        with path.open(newline="", encoding="utf-8") as file:
            records += csv.DictReader(file)
    rows: list[dict[str, str]] = [{} for _ in records]
    summaries: dict[str, dict[str, str]] = {}
    for line in column_lines.splitlines():
        if not (column := COLUMN_PATTERN.fullmatch(line)):
            raise ValueError(f"invalid column {line!r} in the table of {path}; expected 'Heading = field'")
        values = read_column(records, column["field"], path)
        if column["divisor"]:
            pairs = zip(values, read_column(records, column["divisor"], path), strict=True)
            values = [None if None in pair else pair[0] / pair[1] for pair in pairs]
        for row, value in zip(rows, values, strict=True):
            row[column["heading"]] = format_value(value)
        if column["summary"]:
            numbers = [value for value in values if value is not None]
            for label, summarize in ("Minimum", min), ("Geometric mean", geometric_mean):
                cell = format_number(summarize(numbers)) if numbers else MISSING
                summaries.setdefault(label, {})[column["heading"]] = cell
    first_heading = next(iter(rows[0]))
    rows += [
        dict.fromkeys(rows[0], "") | {first_heading: label} | cells for label, cells in summaries.items()
    ]
    machines = dict.fromkeys(record["machine"] for record in records if "machine" in record)
    return format_table(rows) + (f"\n\nMeasured on {'; '.join(machines)}." if machines else "")


def render_page(text: str, root: Path = ROOT) -> str:
    """Returns `text` with every generated table replaced."""

    def replace_table(table: re.Match[str]) -> str:
        paths = [root / name for name in table["path"].split(",") if (root / name).exists()]
        body = render_table(paths, table["columns"]) if paths else "This has not been measured yet."
        return f"{table['header']}\n{body}\n\n<!-- end table -->"

    # Without its end marker, a table would replace the text up to the next table's.
    markers = re.findall(r"^<!-- (table:|end table)", text, re.MULTILINE)
    if markers != ["table:", "end table"] * len(TABLE_PATTERN.findall(text)):
        raise ValueError("each '<!-- table: PATH' comment needs its own '<!-- end table -->' line")
    return TABLE_PATTERN.sub(replace_table, text)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    for page in list_pages():
        text = page.read_text(encoding="utf-8")
        if (rendered := render_page(text)) != text:
            page.write_text(rendered, encoding="utf-8")
            print(f"updated {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
