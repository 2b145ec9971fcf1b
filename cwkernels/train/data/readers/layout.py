"""What the first lines of a text file say about its table: the separator, the title and the header."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from ...config import Reading
from ..normalizer import Normalizer
from .cells import MISSING_TOKENS, NUMBER_PATTERN, NUMERIC_MISSING_TOKENS, normalize_text, unescape_formula
from .selection import Header, get_name_key

SEPARATORS = "\t;|,"  # in order of preference
NO_SEPARATOR = "\x1f"  # for a single column, whose cells may contain commas
SAMPLE_ROW_COUNT = 100  # rows that decide the header, and which columns are parsed as numbers
_TAIL_ROW_COUNT = 5  # the last rows of the head, which are past any title
_SAMPLE_COLUMN_COUNT = 256
_MISSING = frozenset(MISSING_TOKENS + NUMERIC_MISSING_TOKENS)
_HEADER_HINT = "pass header=True (--header) if it holds names, or header=False (--no-header) if not"


class Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    header: Header
    sample_rows: list[Row]  # the first rows of data
    first_line_number: int  # of the data
    has_row_names: bool  # the header is one cell short, as R writes it
    has_trailing_separators: bool


def iterate_rows(lines: Sequence[str], separator: str, first_line_number: int = 1) -> Iterator[Row]:
    """Each row with the line that it starts on. A quoted cell may span lines."""
    reader, offset = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            yield Row(first_line_number + offset, cells)
            offset = reader.line_num
    except csv.Error as error:
        raise ValueError(f"check the quotes from line {first_line_number + offset} on ({error})") from None


def describe_row_width(row: Row, width: int) -> str:
    return f"line {row.line_number} has {len(row.cells)} cells, but the table has {width} columns"


def find_layout(lines: list[str], read_options: Reading, normalizer: Normalizer | None) -> Layout:
    filled_lines = [line for line in map(str.strip, lines) if line.strip(SEPARATORS + " ")]
    if not filled_lines:
        raise ValueError("the file is empty")
    if "\0" in filled_lines[0]:
        raise ValueError(
            "line 1 has NUL bytes: if it is text, pass its encoding (--encoding), such as utf-16-le"
        )
    separator = _find_separator(lines, filled_lines, read_options, normalizer)
    if separator == " ":
        lines = [line.replace("\t", " ").strip().removeprefix("# ") + "\n" for line in lines]
    rows = [row for row in iterate_rows(lines, separator) if "".join(row.cells).strip()]
    if not rows:
        raise ValueError("the file has only empty cells")
    # A separator after the last cell leaves a column with neither a name nor a value.
    cell_count = _find_cell_count(rows)
    width = max(_count_used_cells(row) for row in rows if len(row.cells) == cell_count)
    start = next(k for k, row in enumerate(rows) if _count_used_cells(row) <= width <= len(row.cells))
    first_row = rows[start]
    is_short = len(first_row.cells) == cell_count - 1 and _count_used_cells(first_row) < width
    start += is_short and not any(map(_is_number, first_row.cells))  # R's header, with a trailing separator
    title_rows, raw_rows = rows[:start], rows[start : start + SAMPLE_ROW_COUNT]
    rows = [Row(number, [cell.strip() for cell in cells[:width]]) for number, cells in raw_rows]
    for row in raw_rows:
        if len(row.cells) < width and row is not raw_rows[-1]:  # The head may end inside its last row.
            raise ValueError(describe_row_width(row, width))
    rows = [row for row in rows if len(row.cells) == width]

    if not any(", " in lines[row.line_number - 1] for row in rows[:1]):  # A comma in prose is no separator.
        title_rows = [row for row in title_rows if ", " not in lines[row.line_number - 1]]

    header_row, data_rows = _find_header(rows, read_options, normalizer)
    has_row_names = False
    if not header_row and title_rows:
        has_row_names = read_options.header is not False and _is_short_header(
            title_rows[-1], data_rows, lines
        )
        if has_row_names:
            header_row = Row(title_rows[-1].line_number, ["", *title_rows.pop().cells[: width - 1]])
    elif header_row and len(first_row.cells) == width == cell_count - 1 > 1 and _are_row_names(data_rows):
        is_format_1 = (
            normalizer and not normalizer.schema
        )  # Such a run read the names from the first cell on.
        if read_options.header is None and not is_format_1:
            raise ValueError(
                f"line {header_row.line_number} has {width} names for rows of {cell_count} cells, of which "
                "the last is empty: pass header=True (--header) if the names start at the first cell, or "
                "start the line with a separator if that cell is a row name"
            )
    _check_title(title_rows, width, has_header=bool(header_row), read_options=read_options)
    if not data_rows:
        raise ValueError("it has a header but no rows")
    first_line_number = data_rows[0].line_number
    if header_row:  # Rows of empty cells may come before the first row of `data_rows`.
        first_line_number = next(
            row.line_number
            for row in iterate_rows(lines, separator)
            if row.line_number > header_row.line_number
        )
    names = [unescape_formula(normalize_text(cell)) for cell in header_row.cells] if header_row else None
    has_trailing_separators = any(len(row.cells) > width for row in raw_rows)
    return Layout(
        separator, Header(width, names), data_rows, first_line_number, has_row_names, has_trailing_separators
    )


def _is_number(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return cell not in _MISSING and not _is_number(cell)


def _count_used_cells(row: Row) -> int:
    return next((k + 1 for k in reversed(range(len(row.cells))) if row.cells[k].strip()), 0)


def _find_cell_count(rows: list[Row]) -> int:
    """The most frequent number of cells in the last rows."""
    counts = Counter(len(row.cells) for row in rows[-_TAIL_ROW_COUNT:])
    return max(counts, key=lambda count: (counts[count], count))


def _score_separator(lines: list[str], separator: str) -> tuple[int, float]:
    """The number of rows that it splits into equally many cells, then the fraction of numbers in the last."""
    try:
        rows = [row for row in iterate_rows(lines, separator) if "".join(row.cells).strip()]
    except ValueError:
        return 0, 0
    cell_count = _find_cell_count(rows) if rows else 0
    if cell_count < 2:
        return 0, 0
    regular_rows = [row for row in rows if len(row.cells) == cell_count]
    cells = [cell.strip() for row in regular_rows[-3:] for cell in row.cells[:_SAMPLE_COLUMN_COUNT]]
    return len(regular_rows), sum(map(_is_number, cells)) / max(
        1, sum(cell not in _MISSING for cell in cells)
    )


def _find_separator(
    lines: list[str], filled_lines: list[str], read_options: Reading, normalizer: Normalizer | None
) -> str:
    tail_lines = filled_lines[-SAMPLE_ROW_COUNT:]
    tail = "\n".join(tail_lines[-_TAIL_ROW_COUNT:])
    candidates = [
        separator for separator in SEPARATORS if separator in "".join(lines[-SAMPLE_ROW_COUNT:]) + tail
    ]
    text_lines = [line for line in filled_lines if not re.fullmatch(r"[-+−]?\d+(,\d+([eE][-+]?\d+)?)?", line)]
    is_title = text_lines == filled_lines[: len(text_lines)] and len(text_lines) < len(filled_lines)
    if "," in candidates and is_title and not (text_lines and "," in text_lines[-1]):
        # Every row is like 1,5, and no header has two names.
        if read_options.decimal_comma or any("," not in line for line in filled_lines[len(text_lines) :]):
            return NO_SEPARATOR
        if (
            read_options.header is not False
            and not (normalizer and normalizer.shape == (2,))
            and (text_lines or not read_options.header)
        ):
            raise ValueError(
                f"{filled_lines[len(text_lines)]!r} may be one number or two: pass decimal_comma=True "
                "(--decimal-comma) for one column, or header=False (--no-header) for two"
            )
    scores = {separator: _score_separator(lines, separator) for separator in candidates}
    if read_options.decimal_comma and any(scores[separator][0] for separator in scores if separator != ","):
        scores.pop(",", None)
    best = max(scores, key=scores.__getitem__, default=NO_SEPARATOR)
    row_count, number_fraction = scores.get(best, (0, 0))
    # Text contains spaces too, so they separate only if that gives more numbers and no column of units.
    if " " in tail and number_fraction < 1 and not (read_options.thousands and _is_number(tail_lines[-1])):
        space_row_count, space_fraction = _score_separator([f"{line}\n" for line in filled_lines], " ")
        is_regular = space_row_count >= max(row_count, len(tail_lines) - 1, 1)
        if space_fraction > number_fraction and (is_regular or space_fraction == 1):
            return " "
    return best if row_count else NO_SEPARATOR


def _find_header(
    rows: list[Row], read_options: Reading, normalizer: Normalizer | None
) -> tuple[Row | None, list[Row]]:
    """The row of names, if any, and the rows of data. Earlier rows are a title padded with empty cells."""
    width = len(rows[0].cells)
    tail_rows = rows[1:][-2 * _TAIL_ROW_COUNT :] or rows
    numeric_indices = []
    for index in range(min(width, _SAMPLE_COLUMN_COUNT)):
        cells = [row.cells[index] for row in tail_rows if row.cells[index] not in _MISSING]
        if cells and 2 * sum(map(_is_number, cells)) >= len(cells):
            numeric_indices.append(index)

    def is_data(row: Row) -> bool:
        cells = [row.cells[index] for index in numeric_indices]
        return any(map(_is_number, cells)) and not any(map(_is_text, cells))

    def is_title(row: Row) -> bool:
        if width > 1 and _count_used_cells(row) == 1 and _is_text(row.cells[0]):
            return all(each.cells[0] != row.cells[0] for each in rows[1:])
        has_text = any(_is_text(row.cells[index]) for index in numeric_indices)
        return (
            read_options.header is False
            and has_text
            and "" in row.cells
            and not any(map(_is_number, row.cells))
        )

    while len(rows) > 1 and is_title(rows[0]):
        rows = rows[1:]
    if read_options.header is False:
        return None, rows
    # Of the rows down to the first row of data, the header is the first with the fewest empty cells.
    data_index = next((k for k, row in enumerate(rows) if is_data(row)), 0)
    index = min(range(data_index or 1), key=lambda k: rows[k].cells.count(""))
    if index + 1 == data_index and _has_default_names(rows[data_index].cells) and "" in rows[index].cells[1:]:
        index = data_index
    row, later_rows = rows[index], rows[index + 1 :]
    keys = (
        {get_name_key(unescape_formula(cell)) for cell in row.cells}
        if normalizer and normalizer.columns
        else set()
    )
    is_model_header = bool(
        normalizer and normalizer.columns and keys.issuperset(map(get_name_key, normalizer.columns))
    )
    if read_options.header or is_model_header or _is_header(row, later_rows, numeric_indices):
        return row, later_rows
    return None, rows


def _has_default_names(cells: list[str]) -> bool:
    """Whether the numbers among the cells are 0, 1, 2 and so on, as pandas names columns."""
    numbers = (cell for cell in cells if _is_number(cell))
    return "0" in cells and all(cell == str(k) for k, cell in enumerate(numbers))


def _is_header(row: Row, later_rows: list[Row], numeric_indices: list[int]) -> bool:
    """Whether `row` holds names. Raises if it could be either names or data."""
    example = ", ".join(repr(cell[:20]) for cell in row.cells[:3])
    ambiguous = ValueError(f"line {row.line_number} may be names or data ({example}): {_HEADER_HINT}")
    cells = row.cells[:_SAMPLE_COLUMN_COUNT]
    numbers = [cell for cell in cells if _is_number(cell)]
    columns = {
        index: [each.cells[index] for each in later_rows]
        for index, cell in enumerate(cells)
        if _is_text(cell)
    }
    has_text_over_numbers = any(index in columns for index in numeric_indices)
    is_repeated = any(cells[index] in column for index, column in columns.items())
    if not numbers:
        if numeric_indices and not has_text_over_numbers and (is_repeated or not columns):
            return False
        if not has_text_over_numbers and is_repeated:
            raise ambiguous
        return True
    if is_repeated and not has_text_over_numbers:
        return False
    has_non_indices = any(
        re.search("[-.,]", each.cells[index]) for each in islice(later_rows, 20) for index in numeric_indices
    )
    if _has_default_names(cells):
        if has_text_over_numbers or (has_non_indices and len(numbers) > 1):
            return True
        raise ambiguous
    if all(cell.isdecimal() and len(cell) < 5 for cell in numbers):
        integers = list(map(int, numbers))
        is_sequence = len(integers) > 1 and integers == sorted(set(integers))
        are_years = is_sequence and integers[0] >= 1900 and integers[-1] <= 2100
        are_ordinals = has_non_indices and len(integers) > 2 and integers == list(range(1, len(integers) + 1))
        is_over_categories = any(2 * len(set(column)) <= len(column) for column in columns.values())
        if are_years or are_ordinals or is_over_categories:
            raise ambiguous
    if has_text_over_numbers:
        raise ambiguous
    return False


def _are_row_names(data_rows: list[Row], is_quoted: bool = False) -> bool:
    """Whether the first column may hold R's row names: distinct, and all integers or all text if unquoted."""
    names = [row.cells[0] for row in data_rows]
    is_uniform = all(map(str.isdecimal, names)) or all(map(_is_text, names))
    return len(set(names)) == len(names) > 0 and (is_quoted or is_uniform)


def _is_short_header(row: Row, data_rows: list[Row], lines: list[str]) -> bool:
    """Whether `row` names every column but the first, which holds R's row names."""
    is_quoted = lines[data_rows[0].line_number - 1].startswith('"')
    return (
        _count_used_cells(row) == len(data_rows[0].cells) - 1
        and row.line_number + 1 == data_rows[0].line_number
        and (is_quoted or _count_used_cells(row) > 1)
        and _are_row_names(data_rows, is_quoted)
    )


def _check_title(title_rows: list[Row], width: int, has_header: bool, read_options: Reading) -> None:
    """Raises if a row above the table may be data, or a header of another width."""
    for row in title_rows:
        is_number = [_is_number(cell.strip()) for cell in row.cells if cell.strip()]
        if all(is_number) or (any(is_number) and not has_header):
            raise ValueError(describe_row_width(row, width))
        may_be_header = len(is_number) > 1 and (row is title_rows[-1] or len(is_number) == width - 1)
        if may_be_header and not has_header and read_options.header is None:
            raise ValueError(
                f"{describe_row_width(row, width)}: correct it, or pass header=False (--no-header) "
                "if it is a title"
            )
