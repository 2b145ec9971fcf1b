"""A table from a DataFrame, or from any columns in memory."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ...config import Reading
from ..normalizer import Normalizer
from ..samples import Samples, check_size, convert_to_samples
from .cells import NumberFormat, format_number, normalize_text
from .schema import RawTable, convert_table
from .selection import Header, select_columns
from .text_columns import TextColumn

_TEMPORAL_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)


class Frame(Protocol):
    """A DataFrame of pandas or Polars, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


def is_frame(source: object) -> bool:
    """True for a pandas DataFrame or Series, and for a table with Arrow's interface, such as Polars'."""
    return hasattr(source, "iloc") or (hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"))


def read_frame(
    frame: Any, read_options: Reading, normalizer: Normalizer | None, numeric_only: bool
) -> Samples:
    if not hasattr(frame, "iloc"):
        import pyarrow

        table = pyarrow.table(frame)
        arrays = [column.to_numpy() for column in table.columns]
        categorical = {k for k, field in enumerate(table.schema) if pyarrow.types.is_dictionary(field.type)}
        return read_columns(table.column_names, arrays, read_options, normalizer, numeric_only, categorical)
    frame = frame.to_frame() if frame.ndim == 1 else frame
    columns = [series for _, series in frame.items()]
    categorical = {index for index, series in enumerate(columns) if series.dtype.name == "category"}
    arrays = list(map(_convert_series, columns))
    row_label = str(frame.index[-1]) if len(frame) else ""
    return read_columns(
        list(frame.columns), arrays, read_options, normalizer, numeric_only, categorical, row_label
    )


def _convert_series(series: Any) -> np.ndarray:
    """Numbers with NaN for a missing cell, or objects with None."""
    if series.dtype.kind in "iuf" and not isinstance(series.dtype, np.dtype):
        return np.asarray(series.to_numpy(np.float64, na_value=np.nan))
    if series.dtype.kind in "biufmM" and isinstance(series.dtype, np.dtype):
        return np.asarray(series)
    return np.asarray(series.astype(object).where(series.notna(), None))


def read_columns(
    names: Sequence[object],
    arrays: Sequence[np.ndarray],
    read_options: Reading,
    normalizer: Normalizer | None,
    numeric_only: bool,
    categorical_indices: set[int] | None = None,
    last_row_label: str = "",
) -> Samples:
    if not arrays or not len(arrays[0]):
        raise ValueError("the table has no rows or no columns")
    header = Header(len(names), [normalize_text(str(name)) for name in names])
    selection = select_columns(header, read_options, normalizer, numeric_only)
    check_size("the table", 8 * len(arrays[0]) * len(selection.indices))
    values = np.zeros((len(arrays[0]), len(selection.indices)))
    text_columns, errors = {}, {}
    for position, index in enumerate(selection.indices):
        array = arrays[index]
        is_numeric = selection.numeric_only or (
            normalizer is not None and index not in selection.categorical_indices
        )
        if (
            array.dtype.kind in ("biuf" if is_numeric else "iuf")
            and index not in selection.categorical_indices
        ):
            values[:, position] = array
        elif problem := _describe_unusable_type(array):
            errors[position] = f"{header.describe_column(index)} holds {problem}"
        else:
            is_categorical = index in (categorical_indices or ())
            text_columns[position] = _encode_objects(
                array, is_categorical, is_numeric, read_options.decimal_comma
            )
    last_row_cells = [*(str(array[-1]) for array in arrays), last_row_label]
    table = RawTable(
        selection,
        NumberFormat(read_options),
        values,
        text_columns,
        "the row at position {}".format,
        last_row_cells,
        errors=errors,
    )
    samples = convert_table(table, read_options.keep_last_row)
    # As for an array, float32 columns stay float32.
    dtypes = {arrays[index].dtype for index in selection.indices}
    if all(dtype.kind in "biuf" for dtype in dtypes):
        return replace(
            samples, values=samples.values.to(convert_to_samples(np.zeros(1, np.result_type(*dtypes))).dtype)
        )
    return samples


def _describe_unusable_type(array: np.ndarray) -> str | None:
    for cell_type in set(map(type, array)) if array.dtype == object else {array.dtype.type}:
        if issubclass(cell_type, _TEMPORAL_TYPES):
            return "dates or times, which must be converted to numbers"
        if issubclass(cell_type, (list, tuple, dict, set, np.ndarray, complex, np.complexfloating)):
            return f"cells of type {cell_type.__name__}, not real numbers or text"
    return None


def _encode_objects(
    array: np.ndarray, is_categorical: bool, is_numeric: bool, decimal_comma: bool
) -> TextColumn:
    """Each cell as the text that a file would have for it."""

    def format_cell(cell: object) -> str:
        if isinstance(cell, bool | np.bool_) and is_numeric:
            return str(int(cell))
        if isinstance(cell, float | np.floating):
            return format_number(float(cell)).replace(".", "," if decimal_comma else ".")
        return "" if cell is None else str(cell)

    codes: dict[str, int] = {}
    texts = (cell if type(cell) is str else format_cell(cell) for cell in array.tolist())
    row_codes = np.fromiter((codes.setdefault(text, len(codes)) for text in texts), np.int32, len(array))
    return TextColumn(row_codes, list(codes), is_categorical)
