"""Recognizes the row of totals that a spreadsheet has below its data."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from .selection import Selection
from .text_columns import TextColumn

_TOTAL_LABEL_PATTERN = re.compile(r"((grand |sub-?)?totals?|sum|summe|gesamt):?", re.IGNORECASE)
_MEAN_LABEL_PATTERN = re.compile(r"(mean|average|avg):?", re.IGNORECASE)
_MIN_TERM_COUNT = 3
_TOLERANCE = 1e-3  # relative, for cells that were rounded after they were summed
_CHECKED_COLUMN_COUNT = 8


def is_total_row(
    values: np.ndarray,
    cells: Sequence[str],
    text_columns: Mapping[int, TextColumn],
    selection: Selection,
    locate_row: Callable[[int], str],
) -> bool:
    """Whether the last row, whose text is `cells`, has both the label and the values of a total or a mean.

    Raises if it has only one of the two.
    """
    labels = {index: cell.strip() for index, cell in enumerate(cells)}
    for position, column in text_columns.items():
        model_column, index = selection.get_model_column(position), selection.indices[position]
        is_known = model_column and labels[index] in model_column.categories
        if is_known or (labels[index] and (column.codes[:-1] == column.codes[-1]).any()):
            del labels[index]  # an ordinary category
    total_label = next(filter(_TOTAL_LABEL_PATTERN.fullmatch, labels.values()), None)
    has_mean_label = any(map(_MEAN_LABEL_PATTERN.fullmatch, labels.values()))

    def matches_column(position: int) -> bool:
        terms, last = values[:-1, position].copy(), values[-1, position]
        terms = terms[np.isfinite(terms)]
        with np.errstate(all="ignore"):
            expected = terms.sum() / (len(terms) if has_mean_label else 1)
            is_close = abs(last - expected) <= _TOLERANCE * abs(last)
        return bool(is_close and np.count_nonzero(terms) >= _MIN_TERM_COUNT)

    positions = np.flatnonzero(np.nan_to_num(values[-1]))[:_CHECKED_COLUMN_COUNT].tolist()
    if total_label and any(map(matches_column, positions)):
        return True
    # Without the label of a total, one column may match by chance.
    matches_all = len(positions) > 1 and all(map(matches_column, positions))
    if total_label or (matches_all and not has_mean_label):
        evidence = f"is labelled {total_label!r}" if total_label else "holds the sums of the columns"
        raise ValueError(
            f"{locate_row(len(values) - 1)} {evidence}: delete it, or pass keep_last_row=True "
            "(--keep-last-row) if it is a sample"
        )
    return matches_all
