"""The type of a table's column."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["float", "integer", "boolean", "categorical"]


@dataclass(frozen=True)
class Column:
    """A column of `Samples.values`, in which NaN is a missing cell.

    A float or integer column holds its numbers. A boolean or categorical column holds indices into
    `categories`: a boolean's two spellings, false first, or the distinct texts in sorted order.
    """

    name: str | None
    kind: Kind
    categories: tuple[str, ...] = ()
