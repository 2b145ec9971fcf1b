"""Selects a table's columns: those that a model was trained on, or those that are not ignored."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...config import Reading
from ..columns import Column
from ..normalizer import Normalizer

MAX_LISTED_COUNT = 20
_POSITION_PREFIX = "column:"  # for a position that is also the name of another column
_UNNAMED_PATTERN = re.compile(r"Unnamed: \d+(\.\d+)*")  # what pandas calls a column without a name


def get_name_key(name: str) -> str:
    """Equal for names that differ only in case, and empty for an unnamed column."""
    return "" if _UNNAMED_PATTERN.fullmatch(name) else name.casefold()


@dataclass(frozen=True)
class Header:
    """The columns of a source, indexed from 0."""

    width: int
    names: Sequence[str] | None

    @cached_property
    def indices_by_key(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.names or ()):
            indices[get_name_key(name)].append(index)
        return dict(indices)

    @cached_property
    def leading_unnamed_count(self) -> int:
        """The number of columns that are where pandas and R write a row index."""
        return next((index for index, name in enumerate(self.names or ()) if get_name_key(name)), 0)

    def find_columns(self, reference: str) -> list[int]:
        """The columns with this name, or else the one with this number from 1."""
        candidates = self.indices_by_key.get(get_name_key(reference.strip()), [])
        exact = [index for index in candidates if self.names and self.names[index] == reference]
        number = reference.removeprefix(_POSITION_PREFIX)
        is_position = number.isdecimal() and 1 <= int(number) <= self.width
        return exact or candidates or ([int(number) - 1] if is_position else [])

    def find_all_columns(self, references: Iterable[str], option: str | None = None) -> set[int]:
        """With the name of an `option`, raises if one of its references matches no column."""
        indices: set[int] = set()
        for reference in references:
            if not (matches := self.find_columns(reference)) and option:
                raise ValueError(
                    f"no column {reference!r} for {option} (--{option}): it has {self.describe()}"
                )
            indices.update(matches)
        return indices

    def describe(self) -> str:
        if not self.names:
            return f"{self.width} columns and no header"
        listed = ", ".join(map(repr, self.names[:MAX_LISTED_COUNT]))
        return listed + (" and more" if self.width > MAX_LISTED_COUNT else "")

    def describe_column(self, index: int) -> str:
        return f"column {index + 1}" + (
            f" ({self.names[index]!r})" if self.names and self.names[index] else ""
        )

    def format_column_option(self, option: str, indices: Iterable[int]) -> str:
        """The Python argument and the flag that pass these columns to `option`."""
        references = []
        for index in indices:
            candidates = [
                self.names[index] if self.names else "",
                f"{index + 1}",
                f"{_POSITION_PREFIX}{index + 1}",
            ]
            usable = (each for each in candidates if each.isprintable() and each[:1] not in "-")
            references.append(next(each for each in usable if self.find_columns(each) == [index]))
        return f"{option}={references} (--{option} {shlex.join(references)})"


@dataclass(frozen=True)
class Selection:
    header: Header
    indices: list[int]
    categorical_indices: set[int]
    normalizer: Normalizer | None  # the trained model whose columns these are
    is_matched_by_name: bool
    numeric_only: bool

    def get_model_column(self, position: int) -> Column | None:
        """The model's column at this position of `indices`."""
        return self.normalizer.schema[position] if self.normalizer and self.normalizer.schema else None


def select_columns(
    header: Header, read_options: Reading, normalizer: Normalizer | None, numeric_only: bool
) -> Selection:
    if normalizer and normalizer.is_image:
        raise ValueError(f"it is a table, but the model takes images of shape {list(normalizer.shape)}")
    # A model's options were given for its training file, whose ignored columns this one may lack.
    ignored = header.find_all_columns(read_options.ignore, None if normalizer else "ignore")
    indices = [index for index in range(header.width) if index not in ignored]
    if not normalizer:
        if not indices:
            raise ValueError("every column is ignored")
        categorical = header.find_all_columns(read_options.categorical, "categorical")
        return Selection(header, indices, categorical, None, False, numeric_only)

    matched = (
        _match_names(header, normalizer.columns, ignored) if header.names and normalizer.columns else None
    )
    candidates = [indices, [index for index in indices if index >= header.leading_unnamed_count]]
    if not header.names:
        candidates.append(list(range(header.width)))  # as `sample` writes it, without the ignored columns
    indices = matched or next((each for each in candidates if len(each) == normalizer.shape[0]), indices)
    if len(indices) != normalizer.shape[0]:
        raise ValueError(
            f"the model takes {normalizer.shape[0]} columns, not {len(indices)}: it has {header.describe()}; "
            "ignore (--ignore) leaves columns out"
        )
    categorical = {
        index for index, column in zip(indices, normalizer.schema or (), strict=False) if column.categories
    }
    return Selection(
        header, indices, categorical, normalizer, bool(matched), numeric_only or not normalizer.schema
    )


def _match_names(header: Header, required_names: Sequence[str], ignored: set[int]) -> list[int] | None:
    """The index of each required name. None if the names of either side are only pandas' 0, 1, 2."""
    names = header.names or ()
    required_counts = Counter(map(get_name_key, required_names))
    remaining = {}
    for key, count in required_counts.items():
        indices = header.indices_by_key.get(key, [])
        if len(indices) > count:
            indices = [index for index in indices if index not in ignored]
        if len(indices) > count:
            indices = [index for index in indices if index >= header.leading_unnamed_count]
        remaining[key] = list(indices)
    matched = []
    for name in required_names:
        key = get_name_key(name)
        exact = [index for index in remaining[key] if names[index] == name]
        if len(exact) != 1 and len(remaining[key]) != required_counts[key]:
            if any(all(each == str(k) for k, each in enumerate(side)) for side in (names, required_names)):
                return None
            raise ValueError(f"the model needs one column named {name!r}, and it has {header.describe()}")
        matched.append((exact or remaining[key])[0])
        remaining[key].remove(matched[-1])
        required_counts[key] -= 1
    return matched
