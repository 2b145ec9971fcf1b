"""From the parsed cells of a file or a DataFrame to samples with a schema."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from ..columns import Column
from ..samples import Samples
from .cells import NumberFormat
from .selection import MAX_LISTED_COUNT, Selection
from .text_columns import ColumnError, TextColumn, TextConverter
from .totals import is_total_row

_ID_NAME_PATTERN = re.compile(r"(?i:(.*[\W_])?id|index|row_?(names?|number))|.*[a-z](Id|ID)")
_MIN_ID_ROW_COUNT = 6
_CHUNK_CELL_COUNT = 1 << 15


@dataclass(frozen=True)
class RawTable:
    """Columns are keyed by their position in `selection.indices`."""

    selection: Selection
    number_format: NumberFormat
    values: np.ndarray  # float64 [rows, selected columns], to be filled in for the text columns
    text_columns: dict[int, TextColumn]
    locate_row: Callable[[int], str]
    last_row_cells: Sequence[str]  # of every column, the ignored ones included
    empty_rows: tuple[int, ...] = ()
    errors: dict[int, str] = field(default_factory=dict)  # for columns of an unusable dtype


def convert_table(table: RawTable, keep_last_row: bool) -> Samples:
    """Overwrites `table.values`. One error names every column that cannot be used."""
    selection, number_format = table.selection, table.number_format
    header, values, errors = selection.header, table.values, dict(table.errors)
    text_columns = table.text_columns
    if not keep_last_row and is_total_row(
        values, table.last_row_cells, text_columns, selection, table.locate_row
    ):
        values = values[:-1]
        text_columns = {key: replace(column, codes=column.codes[:-1]) for key, column in text_columns.items()}

    names = [header.names[index] if header.names else None for index in selection.indices]
    columns: dict[int, Column] = {}
    left_out = set()
    for position, text_column in text_columns.items():
        if _is_row_index(selection, position) and _are_distinct(text_column.codes):
            left_out.add(position)
            continue
        try:
            converter = TextConverter(text_column, selection, position, number_format, table.locate_row)
            values[:, position], column = converter.convert(names[position])
        except ColumnError as error:
            errors[position] = str(error)
        else:
            columns |= {position: column} if column else {}
    numeric_positions = [
        k for k in range(len(names)) if k not in columns and k not in errors and k not in left_out
    ]
    for number in number_format.missing_numbers:
        for position in numeric_positions:
            values[values[:, position] == number, position] = np.nan

    has_fraction, has_finite, has_nan, has_infinity = _summarize_columns(values)
    for position in numeric_positions:
        columns[position] = Column(names[position], "float" if has_fraction[position] else "integer")
        try:
            if not (has_finite[position] or has_infinity[position] or selection.normalizer):
                if names[position]:
                    raise ColumnError(f"{header.describe_column(selection.indices[position])} has no values")
                left_out.add(position)
            elif has_infinity[position] or (has_nan[position] and selection.numeric_only):
                raise ColumnError(_describe_nonfinite(table, values[:, position], position))
            elif not has_fraction[position] and _check_identifier(selection, values[:, position], position):
                left_out.add(position)
        except ColumnError as error:
            errors[position] = str(error)
    if errors:
        raise ValueError(_describe_errors(selection, errors))

    kept = [position for position in range(len(names)) if position not in left_out]
    if not kept:
        raise ValueError("it has only a row index and empty columns")
    schema = tuple(selection.get_model_column(position) or columns[position] for position in kept)
    return Samples(
        torch.from_numpy(values.take(kept, axis=1) if left_out else values),
        tuple(names[position] or "" for position in kept) if header.names else None,
        schema=schema,
        empty_rows=table.empty_rows,
        source_columns=(header, [selection.indices[position] for position in kept]),
    )


def _summarize_columns(values: np.ndarray) -> list[list[bool]]:
    """For each column, whether it has a fraction, a finite number, NaN and an infinity."""
    width = values.shape[1]
    # NumPy reduces over rows quickly only if they are long, so the flags of a whole chunk are accumulated.
    chunk_row_count = min(len(values), max(1, _CHUNK_CELL_COUNT // width))
    flags = np.zeros((4, chunk_row_count, width), bool)
    for start in range(0, len(values), chunk_row_count):
        chunk = values[start : start + chunk_row_count]
        has_fraction, has_finite, has_nan, has_infinity = flags[:, : len(chunk)]
        is_finite = np.isfinite(chunk)
        has_finite |= is_finite
        if not has_fraction[0].all():
            has_fraction |= chunk > np.floor(chunk)
        if not is_finite.all():
            has_nan |= np.isnan(chunk)
            has_infinity |= np.isinf(chunk)
    return list(flags.any(1).tolist())


def _are_distinct(values: np.ndarray) -> bool:
    return len(np.unique(values)) == len(values)


def _is_row_index(selection: Selection, position: int) -> bool:
    return not selection.normalizer and selection.indices[position] < selection.header.leading_unnamed_count


def _describe_nonfinite(table: RawTable, numbers: np.ndarray, position: int) -> str:
    selection = table.selection
    row_index = int((~np.isfinite(numbers) if selection.numeric_only else np.isinf(numbers)).argmax())
    problem = "missing" if np.isnan(numbers[row_index]) else "infinite"
    return (
        f"{table.locate_row(row_index)}, {selection.header.describe_column(selection.indices[position])} is "
        f"{problem}: put a finite number there, or delete the row"
    )


def _check_identifier(selection: Selection, numbers: np.ndarray, position: int) -> bool:
    """Whether a column of integers is a row index to leave out. Raises if it only may be an identifier."""
    header, index = selection.header, selection.indices[position]
    if _is_row_index(selection, position):
        if not (numbers[1:] > numbers[:-1]).all():
            raise ColumnError(f"{header.describe_column(index)} has no name, like a row index: name it")
        return True
    has_id_name = header.names and _ID_NAME_PATTERN.fullmatch(header.names[index])
    if (
        has_id_name
        and not selection.normalizer
        and len(numbers) >= _MIN_ID_ROW_COUNT
        and _are_distinct(numbers)
    ):
        raise ColumnError(
            f"{header.describe_column(index)} is an identifier: rename it if it is a measurement"
        )
    return False


def _describe_errors(selection: Selection, errors: dict[int, str]) -> str:
    positions = sorted(errors)
    if selection.normalizer:  # A model needs all its columns.
        return errors[positions[0]]
    problems = [errors[position] for position in positions[:3]]
    if len(positions) > len(problems):
        problems.append(f"{len(positions) - len(problems):,} more columns cannot be read")
    if len(positions) <= MAX_LISTED_COUNT and len(positions) < len(selection.indices):
        option = selection.header.format_column_option("ignore", [selection.indices[k] for k in positions])
        problems.append(f"to leave {'them' if len(positions) > 1 else 'the column'} out, add {option}")
    return "; ".join(problems)
