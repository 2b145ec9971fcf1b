"""A table in the data's units as a CSV file or a DataFrame."""

import csv
import io
import re
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from torch import Tensor

from ..config import Reading
from .column_statistics import UNROUNDED
from .columns import Column
from .normalizer import Normalizer

if TYPE_CHECKING:
    import pandas

CHUNK_CELL_COUNT = 1 << 18
MAX_EXACT_INTEGER = 2**53


def _get_schema(normalizer: Normalizer) -> tuple[Column, ...]:
    """The stored schema; for an array or a run of format 1, numeric columns."""
    if normalizer.is_image:
        raise ValueError(f"the model gives images of shape {list(normalizer.shape)}, not a table")
    if normalizer.schema:
        return normalizer.schema
    decimals = (
        normalizer.marginals.decimals.tolist() if normalizer.marginals else [UNROUNDED] * normalizer.shape[0]
    )
    return tuple(
        Column(normalizer.columns[index] if normalizer.columns else None, "float" if count else "integer")
        for index, count in enumerate(decimals)
    )


def _is_integer(column: Column, cells: np.ndarray) -> bool:
    present = cells[~np.isnan(cells)]
    return column.kind == "integer" and bool(((present % 1 == 0) & (abs(present) <= MAX_EXACT_INTEGER)).all())


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate. A negative number is no formula."""
    if re.fullmatch(r"-[0-9]+([.,][0-9]+)?", text):
        return text
    return f"'{text}" if re.match(r"'*[=+\-@\t\r]", text) else text


def _format_cells(column: Column, cells: np.ndarray, decimal_comma: bool) -> list[str]:
    is_missing = np.isnan(cells)
    filled = np.where(is_missing, 0, cells)
    if column.categories:
        texts = np.array(list(map(_escape_formula, column.categories)), dtype=object)[filled.astype(int)]
    else:
        texts = (filled.astype(np.int64) if _is_integer(column, cells) else filled).astype(str)
        texts = np.char.replace(texts, ".", ",") if decimal_comma else texts
    return list(np.where(is_missing, "", texts).tolist())


def write_csv(values: Tensor, normalizer: Normalizer, file: BinaryIO, read_options: Reading) -> None:
    """Write a file that `read_options` reads back, with a header if the columns have names."""
    schema, decimal_comma = _get_schema(normalizer), read_options.decimal_comma
    text_file = io.TextIOWrapper(file, encoding=read_options.encoding, newline="")
    writer = csv.writer(text_file, delimiter=";" if decimal_comma else ",")
    if any(column.name for column in schema):
        writer.writerow(_escape_formula(column.name or "") for column in schema)
    for chunk in values.split(max(1, CHUNK_CELL_COUNT // len(schema))):
        pairs = zip(schema, chunk.numpy().T, strict=True)
        writer.writerows(zip(*(_format_cells(*pair, decimal_comma) for pair in pairs), strict=True))
    text_file.detach()  # Flushes, and leaves `file` open.


def create_frame(values: Tensor, normalizer: Normalizer) -> "pandas.DataFrame":
    import pandas

    def convert_cells(column: Column, cells: np.ndarray) -> Any:
        has_missing = np.isnan(cells).any()
        if tuple(map(str.lower, column.categories)) == ("false", "true"):
            return pandas.array(cells, "boolean") if has_missing else cells.astype(bool)
        if column.categories:
            return pandas.Categorical.from_codes(np.nan_to_num(cells, nan=-1).astype(int), column.categories)
        if _is_integer(column, cells):
            return pandas.array(cells, "Int64") if has_missing else cells.astype(np.int64)
        return cells

    schema = _get_schema(normalizer)
    if values.shape[1:] != normalizer.shape:
        raise ValueError(f"expected samples of shape [N, {len(schema)}], got {list(values.shape)}")
    normalizer.layout.check_categories(values)
    frame = pandas.DataFrame(dict(enumerate(map(convert_cells, schema, values.numpy(force=True).T))))
    names = [index if column.name is None else column.name for index, column in enumerate(schema)]
    return frame.set_axis(names, axis="columns")
