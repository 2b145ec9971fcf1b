"""A column of text as numbers, booleans or categories, or the reason why it is none of them."""

import math
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..columns import Column
from .cells import (
    BOOLEAN_SPELLINGS,
    BOOLEAN_VALUES,
    DATE_PATTERN,
    NUMBER_PATTERN,
    QUANTITY_PATTERN,
    NumberFormat,
    format_number,
    get_spelling_key,
    normalize_text,
    unescape_formula,
)
from .selection import Selection

MAX_CATEGORY_COUNT = 1000
# An identifier or free text has more than `count` values, each in under `rows` rows on average.
_IDENTIFIER_THRESHOLDS = ({"count": 5, "rows": 2}, {"count": 100, "rows": 10})
_MAX_QUANTITY_CATEGORY_COUNT = 12  # more values like "5 kg" are measurements; fewer may be like "36 months"
_MAX_CODE_LENGTH = 2  # codes such as Aa and aa differ in case on purpose


class ColumnError(ValueError):
    """A problem that leaving the column out would solve."""


@dataclass(frozen=True)
class TextColumn:
    codes: np.ndarray  # for each row, an index into `texts`
    texts: Sequence[str]
    is_categorical: bool = False  # by its dtype


def describe_non_number(
    selection: Selection, index: int, location: str, cell: str, number_format: NumberFormat
) -> str:
    """The message for text in a numeric column, with the options under which it can be read."""
    problem = (
        f"{location}, {selection.header.describe_column(index)} holds {cell[:40]!r}, which is not a number"
    )
    hints = []
    if NUMBER_PATTERN.fullmatch(cell):
        hints = number_format.describe_alternatives(cell)
    elif not selection.numeric_only:
        if not any(map(str.isdigit, cell)) and cell.isprintable() and len(cell) <= 40:
            hints.append(f"missing={[cell]} (--missing={shlex.quote(cell)})")
        if not selection.normalizer:
            hints.append(selection.header.format_column_option("categorical", [index]))
    return f"{problem}: correct it" + "".join(f", or pass {hint}" for hint in hints)


class TextConverter:
    """Converts the column at `position` of a selection. Each distinct text is examined once."""

    def __init__(
        self,
        column: TextColumn,
        selection: Selection,
        position: int,
        number_format: NumberFormat,
        locate_row: Callable[[int], str],
    ) -> None:
        self.selection, self.number_format, self.locate_row = selection, number_format, locate_row
        self.index, self.model_column = selection.indices[position], selection.get_model_column(position)
        self.description = selection.header.describe_column(self.index)
        self.is_declared = column.is_categorical or self.index in selection.categorical_indices
        self.codes, self.raw_texts = column.codes, column.texts
        self.counts = np.bincount(column.codes, minlength=len(column.texts))

    @cached_property
    def texts(self) -> dict[int, str]:
        """The normalized text of each code that occurs."""
        return {code: normalize_text(self.raw_texts[code]) for code in np.flatnonzero(self.counts).tolist()}

    def convert(self, name: str | None) -> tuple[np.ndarray, Column | None]:
        """The column's values, and its type unless it holds numbers."""
        if self.model_column and self.model_column.categories:
            return self._look_up(self._match_categories(self.model_column)), self.model_column
        is_categorical = self.is_declared and not self.selection.numeric_only and not self.model_column
        if not is_categorical:
            if (numbers := self._parse_numbers()) is not None:
                return self._look_up(numbers), None
            self._require_categories()
        missing_tokens = self.number_format.missing_tokens
        texts = {
            code: unescape_formula(text) for code, text in self.texts.items() if text not in missing_tokens
        }
        if spellings := self._find_boolean_spellings(texts):
            values = {code: BOOLEAN_VALUES[text.casefold()] for code, text in texts.items()}
            return self._look_up(values), Column(name, "boolean", spellings)
        categories = sorted(set(texts.values()))
        if len(categories) > MAX_CATEGORY_COUNT:
            raise ColumnError(
                f"{self.description} has {len(categories):,} categories, "
                f"and the limit is {MAX_CATEGORY_COUNT:,}"
            )
        if not is_categorical:
            self._require_one_spelling(texts)
        indices = {category: index for index, category in enumerate(categories)}
        values = {code: indices[text] for code, text in texts.items()}
        return self._look_up(values), Column(name, "categorical", tuple(categories)) if categories else None

    def _look_up(self, values: dict[int, float] | dict[int, int]) -> np.ndarray:
        table = np.full(len(self.raw_texts), np.nan)
        table[list(values)] = list(values.values())
        return table[self.codes]

    def _locate_code(self, code: int) -> str:
        return self.locate_row(int((self.codes == code).argmax()))

    def _parse_numbers(self) -> dict[int, float] | None:
        numbers = {}
        for code in np.flatnonzero(self.counts).tolist():
            if (number := self.number_format.parse_number(self.raw_texts[code].strip())) is None:
                return None
            numbers[code] = number
        return numbers

    def _require_categories(self) -> None:
        """Raises if the column is dates, numbers with some text, identifiers or free text."""
        # A sample of the distinct texts, so that a column of a million identifiers is refused quickly.
        codes = np.flatnonzero(self.counts)
        sample = {
            code: normalize_text(self.raw_texts[code]) for code in codes[: 2 * MAX_CATEGORY_COUNT].tolist()
        }
        texts = {
            code: text
            for code, text in sample.items()
            if text not in self.number_format.numeric_missing_tokens
        }
        value_count = len(codes) - len(sample) + len(texts)
        filled_count = len(self.codes) - sum(self.counts[code] for code in sample if code not in texts)
        dates = [text for text in texts.values() if DATE_PATTERN.fullmatch(text)]
        if 2 * len(dates) > len(texts):
            raise ColumnError(
                f"{self.description} holds dates or times, such as {dates[0]!r}, "
                "which must be converted to numbers"
            )
        numeric_codes = [code for code, text in texts.items() if NUMBER_PATTERN.fullmatch(text)]
        quantity_count = sum(bool(QUANTITY_PATTERN.fullmatch(text)) for text in texts.values())
        is_numeric = (
            2 * len(numeric_codes) >= len(texts)
            or 2 * self.counts[numeric_codes].sum() >= filled_count
            or quantity_count > max(_MAX_QUANTITY_CATEGORY_COUNT, 0.9 * len(texts))
        )
        if is_numeric or self.selection.numeric_only or self.model_column:
            parse = self.number_format.parse_number
            code = next(code for code in codes.tolist() if parse(self.raw_texts[code].strip()) is None)
            location, cell = self._locate_code(code), self.raw_texts[code].strip()
            raise ColumnError(
                describe_non_number(self.selection, self.index, location, cell, self.number_format)
            )
        if any(
            value_count > max(each["count"], filled_count / each["rows"]) for each in _IDENTIFIER_THRESHOLDS
        ):
            problem = (
                f"{self.description} is an identifier or free text, with {value_count:,} distinct values "
                f"in {filled_count:,} cells"
            )
            option = self.selection.header.format_column_option("categorical", [self.index])
            raise ColumnError(
                problem + (f", unless you pass {option}" if value_count <= MAX_CATEGORY_COUNT else "")
            )

    def _find_boolean_spellings(self, texts: dict[int, str]) -> tuple[str, str] | None:
        """The most frequent spellings of false and of true, if there are no other values."""
        by_frequency = sorted(texts, key=self.counts.__getitem__)
        spellings = {texts[code].casefold(): texts[code] for code in by_frequency}
        for pair in BOOLEAN_SPELLINGS:
            # One letter alone, such as F, is as likely a category.
            if spellings and spellings.keys() <= set(pair) and (len(spellings) == 2 or len(pair[0]) > 1):
                example = texts[by_frequency[-1]]
                set_case = str.upper if example.isupper() else str.lower if example.islower() else str.title
                return spellings.get(pair[0], set_case(pair[0])), spellings.get(pair[1], set_case(pair[1]))
        return None

    def _require_one_spelling(self, texts: dict[int, str]) -> None:
        spellings: dict[str, str] = {}
        for code in sorted(texts, key=lambda code: -self.counts[code]):
            text = texts[code]
            usual = spellings.setdefault(get_spelling_key(text), text)
            if usual != text and len(text) > _MAX_CODE_LENGTH:
                option = self.selection.header.format_column_option("categorical", [self.index])
                raise ColumnError(
                    f"{self._locate_code(code)}, {self.description} holds {text!r} where other rows have "
                    f"{usual!r}: correct it, or pass {option} to keep both"
                )

    def _match_categories(self, column: Column) -> dict[int, int]:
        """The model's index for each text: by the exact spelling, or else by the only similar one."""
        exact = {category: index for index, category in enumerate(column.categories)}
        similar: dict[str, list[int]] = {}
        for category, index in exact.items():
            similar.setdefault(self._get_match_key(category), []).append(index)
        if column.kind == "boolean":
            similar = {word: [value] for word, value in {**BOOLEAN_VALUES, "0": 0, "1": 1}.items()}
        indices = {}
        for code, text in self.texts.items():
            text = unescape_formula(text)
            if text in exact:
                indices[code] = exact[text]
            elif text not in self.number_format.missing_tokens:
                if len(matches := similar.get(self._get_match_key(text), [])) != 1:
                    listed = ", ".join(map(repr, column.categories[:10])) + (
                        " and more" if len(exact) > 10 else ""
                    )
                    raise ColumnError(
                        f"{self._locate_code(code)}, {self.description} holds {text[:40]!r}, "
                        f"a category that the model has not seen: it knows {listed}"
                    )
                indices[code] = matches[0]
        return indices

    def _get_match_key(self, text: str) -> str:
        """A numeric code is the same category as 1 and as 1.0, which pandas writes beside missing cells."""
        number = self.number_format.parse_number(text)
        return get_spelling_key(text) if number is None or math.isnan(number) else format_number(number)
