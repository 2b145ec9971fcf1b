"""The meaning of one cell's text: a missing value, a number, a boolean, a date or a category."""

import copy
import math
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

from ...config import Reading

MISSING_TOKENS = ("", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "#N/A", "<NA>", "\\N")
# Elsewhere these may be categories.
NUMERIC_MISSING_TOKENS = ("None", "none", "na", "NAN", "-nan", "?", ".")
BOOLEAN_SPELLINGS = (("false", "true"), ("no", "yes"), ("f", "t"), ("n", "y"))
BOOLEAN_VALUES = {word: value for pair in BOOLEAN_SPELLINGS for value, word in enumerate(pair)}

# A number in any locale, with or without thousands separators, a currency sign or a percent sign.
NUMBER_PATTERN = re.compile(
    r"[-+−(]?[$€£¥]?\s?[.,]?\d++(?:[.,]\d++|['’\s]\d{3})*+\.?(?:e[-+−]?\d+)?\s?[$€£¥%]?\)?"
    r"|[-+]?inf(?:inity)?",
    re.IGNORECASE,
)
QUANTITY_PATTERN = re.compile(r"[<>≤≥~]?\s?[-+−]?\d[\d.,]*+\s?[^\W\d]{0,8}")
DATE_PATTERN = re.compile(
    r"(?:\d{4}[-/](?:0[1-9]|1[0-2])|\d{1,4}([-/.])\d\d?\1\d{1,4}|\d\d?[- ][^\W\d]{3,9}[- ]\d{2,4}"
    r"|[^\W\d]{3,9}\.? \d\d?,? \d{4})(?:,?[T ]\d\d?:.*)?|\d\d?:\d\d(?::[\d.]+)?(?: ?[AP]M)?"
)
_GROUPED_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}(?:[,'’\s]\d{3})+(?:\.\d*)?")
_SWAP_POINT_AND_COMMA = str.maketrans(".,", ",.")


class NumberFormat:
    """How a table writes numbers and missing cells."""

    def __init__(self, read_options: Reading, sample_cells: Sequence[str] = ()) -> None:
        self._sample_cells = sample_cells
        self.decimal_comma, self.thousands = read_options.decimal_comma, read_options.thousands
        self.missing_tokens = frozenset(MISSING_TOKENS + read_options.missing)
        self.numeric_missing_tokens = self.missing_tokens.union(NUMERIC_MISSING_TOKENS)

    def parse_number(self, text: str) -> float | None:
        """The value of a stripped cell: NaN if it is missing, None if it is not a number."""
        if text in self.numeric_missing_tokens:
            return math.nan
        text = (text.translate(_SWAP_POINT_AND_COMMA) if self.decimal_comma else text).replace("−", "-")
        if self.thousands and _GROUPED_PATTERN.fullmatch(text):
            text = re.sub(r"[,'’\s]", "", text)
        try:
            return None if "_" in text else float(text)  # `float` would read the label 2024_01 as a number.
        except ValueError:
            return None

    def describe_alternatives(self, text: str) -> list[str]:
        """The options under which `text` is a number, leaving out those that other cells contradict."""
        numbers = map(self.parse_number, self._sample_cells)
        is_decimal_mark_known = any(number and 0 < number % 1 < 1 for number in numbers)
        alternatives: dict[float, str] = {}
        for switches in (["decimal_comma"], ["thousands"], ["decimal_comma", "thousands"]):
            changes = {name: not getattr(self, name) for name in switches}
            other_format = copy.copy(self)
            vars(other_format).update(changes)
            number = other_format.parse_number(text)
            if number is not None and not (is_decimal_mark_known and "decimal_comma" in changes):
                arguments = ", ".join(f"{name}={value}" for name, value in changes.items())
                flags = (
                    ("--" if value else "--no-") + name.replace("_", "-") for name, value in changes.items()
                )
                alternatives.setdefault(number, f"{arguments} ({' '.join(flags)}) for {number:.15g}")
        return list(alternatives.values())

    @cached_property
    def missing_numbers(self) -> list[float]:
        """The missing tokens that are numbers, such as -999, which also match -999.0."""
        plain_format = NumberFormat(Reading(decimal_comma=self.decimal_comma))
        numbers = map(plain_format.parse_number, self.missing_tokens.difference(MISSING_TOKENS))
        return [number for number in numbers if number is not None]


def normalize_text(text: str) -> str:
    """Strip padding, unify line breaks and compose accents."""
    return unicodedata.normalize("NFC", text.strip().strip("\0").replace("\r\n", "\n"))


def unescape_formula(text: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from evaluating text."""
    return text[1:] if re.match(r"'+[=+\-@\t\r]", text) else text


def get_spelling_key(text: str) -> str:
    """Equal for texts that differ only in case, character width or a final period."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".")


def format_number(number: float) -> str:
    return str(number).removesuffix(".0")
