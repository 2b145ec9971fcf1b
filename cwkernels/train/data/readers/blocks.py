"""Parses the body of a text table with pyarrow, in blocks of whole rows so that memory stays bounded."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

import numpy as np
import pyarrow
import pyarrow.csv

from .cells import NumberFormat
from .layout import NO_SEPARATOR, Layout, Row, describe_row_width, iterate_rows
from .selection import Selection
from .text_columns import TextColumn, describe_non_number

MIN_BLOCK_LENGTH, MAX_BLOCK_LENGTH = 1 << 21, 1 << 24
BLOCK_LENGTH_PER_COLUMN = 1 << 13  # amortizes pyarrow's fixed cost for each column of a block
_TEXT_TYPE = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
_MINUS_SIGN_PATTERN = re.compile(r'−(?<![^\s,;|"eE]−)(?=[\d.,])')  # U+2212 as the sign of a number
_CELL_PATTERN = r'(?:"(?:[^"]|"")*+")?+[^{separator}\n]*+'


@dataclass(frozen=True)
class Block:
    data: bytes  # UTF-8
    first_line_number: int
    line_count: int

    @cached_property
    def lines(self) -> list[str]:
        return [f"{line}\n" for line in self.data.decode().split("\n")[:-1]]


@dataclass(frozen=True)
class ParsedBlock:
    numbers: np.ndarray  # [rows, selected columns], with 0 in the text columns
    texts: list[pyarrow.ChunkedArray]  # for each text column
    line_numbers: np.ndarray
    is_empty: np.ndarray  # true for a row whose cells are all empty, the ignored ones included
    block: Block


def convert_dictionary_array(chunks: list[pyarrow.DictionaryArray]) -> TextColumn:
    array = pyarrow.chunked_array(chunks, _TEXT_TYPE).combine_chunks()
    # Not `to_numpy`, which imports pandas.
    return TextColumn(np.from_dlpack(array.indices), array.dictionary.to_pylist())


def _count_bytes(data: bytes, character: bytes) -> int:
    # Faster than `bytes.count`, and releases the GIL.
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == character[0])) if character in data else 0


def iterate_blocks(head: bytes, file: BinaryIO, layout: Layout, errors: str) -> Iterator[Block]:
    """The rows of data: `head`, then the rest of `file`. `errors` is as for `bytes.decode`."""
    length = min(max(MIN_BLOCK_LENGTH, BLOCK_LENGTH_PER_COLUMN * layout.header.width), MAX_BLOCK_LENGTH)
    line_number = layout.first_line_number
    while data := b"".join([head, file.read(length), file.readline()]):
        head = b""
        if _count_bytes(data, b'"') % 2:  # The block ends inside a quoted cell.
            lines = [data]
            for line in file:
                lines.append(line)
                if line.count(b'"') % 2:
                    break
            data = b"".join(lines)
        if not data.isascii():
            text = data.decode(errors=errors)
            data = (_MINUS_SIGN_PATTERN.sub("-", text) if "−" in text else text).encode()
        block = _create_block(data if data.endswith(b"\n") else data + b"\n", line_number, layout)
        line_number += block.line_count
        yield block


def _is_adjacent(data: bytes, character: bytes, neighbors: bytes) -> bool:
    """Whether `character` stands directly before or after one of `neighbors`. `data` ends in a line break."""
    if character not in data:
        return False
    array = np.frombuffer(data, np.uint8)
    indices = np.flatnonzero(array == character[0])
    adjacent = array.take([indices - 1, indices + 1], mode="wrap").tobytes()
    return any(neighbor in adjacent for neighbor in neighbors)


def _create_block(data: bytes, first_line_number: int, layout: Layout) -> Block:
    """Removes what pyarrow has no option for: padding around cells, and separators after the last cell."""
    separator, width = layout.separator.encode(), layout.header.width
    line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    has_padding = separator == b" " or _is_adjacent(data, b" ", separator + b"\r\n")
    last_bytes = np.frombuffer(data, np.uint8).take([line_ends - 1, line_ends - 2], mode="wrap")
    is_crlf = last_bytes[0] == ord("\r")
    may_end_in_separator = (
        has_padding or (np.where(is_crlf, last_bytes[1], last_bytes[0]) == separator[0]).any()
    )
    # Translating line breaks is slow, and pyarrow needs none of it for a block that is otherwise regular.
    line_count = len(line_ends)
    if b"\r" in data and (may_end_in_separator or _count_bytes(data, b"\r") != is_crlf.sum()):
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        line_count, may_end_in_separator = _count_bytes(data, b"\n"), True
    if has_padding:
        data = _remove_padding(data, separator)
    if may_end_in_separator and (
        layout.has_trailing_separators or _count_bytes(data, separator) != (width - 1) * line_count
    ):
        escaped = re.escape(layout.separator)
        cell = _CELL_PATTERN.format(separator=escaped)
        data = re.sub(f"(?m)^((?:{cell}{escaped}){{{width - 1}}}+{cell}){escaped}*$".encode(), rb"\1", data)
    return Block(data, first_line_number, line_count)


def _remove_padding(data: bytes, separator: bytes) -> bytes:
    """Removes spaces beside a separator or a line break, except inside quotes."""
    parts = (b"\n" + data).split(b'"')
    unquoted = b'"'.join(parts[::2])
    if separator == b" ":
        unquoted = unquoted.replace(b"\t", b" ")
    for boundary in (separator, b"\n"):
        for run_length in (256, 4, 1):  # Long runs first, to bound the number of passes.
            for padded in (boundary + b" " * run_length, b" " * run_length + boundary):
                while padded in unquoted:
                    unquoted = unquoted.replace(padded, boundary)
    parts[::2] = unquoted.split(b'"')
    return b'"'.join(parts)[1:]


class BlockParser:
    """Converts the selected columns: `numeric_indices` to float64, and `text_indices` to strings."""

    def __init__(self, layout: Layout, selection: Selection, number_format: NumberFormat) -> None:
        self.layout, self.selection, self.number_format = layout, selection, number_format
        is_numeric = {index: self._is_numeric(index) for index in selection.indices}
        self.numeric_indices = [index for index in selection.indices if is_numeric[index]]
        self.text_indices = [index for index in selection.indices if not is_numeric[index]]
        self._is_numeric_column = np.array(list(is_numeric.values()))
        self._column_names = list(map(str, range(layout.header.width)))
        self._convert_options = pyarrow.csv.ConvertOptions(
            check_utf8=False,
            include_columns=list(map(str, self.numeric_indices + self.text_indices)),
            column_types=dict.fromkeys(map(str, self.text_indices), _TEXT_TYPE),
            default_column_type=pyarrow.float64(),
            # -nan parses as NaN anyway, and as a null value it slows the conversion of every negative number.
            null_values=list(number_format.numeric_missing_tokens - {"-nan"}),
            decimal_point="," if number_format.decimal_comma else ".",
        )

    def _is_numeric(self, index: int) -> bool:
        """Whether the first rows hold only numbers that pyarrow converts, and at least one."""
        if index in self.selection.categorical_indices or self.number_format.thousands:
            return False
        missing_tokens = self.number_format.numeric_missing_tokens
        cells = {row.cells[index] for row in self.layout.sample_rows} - missing_tokens
        is_plain = "".join(cells).replace("−", "").isascii()
        return bool(cells) and is_plain and None not in map(self.number_format.parse_number, cells)

    def _is_blank(self, line: str) -> bool:
        return not line.strip(f' \t\r\n"{self.layout.separator}')

    def parse_block(self, block: Block) -> ParsedBlock:
        # A copy that pyarrow owns, because its I/O thread may release the buffer after Python has exited.
        buffer = pyarrow.allocate_buffer(len(block.data))
        np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(block.data, np.uint8)
        read_options = pyarrow.csv.ReadOptions(
            use_threads=False, block_size=min(len(block.data) + 1, 2**31 - 1), column_names=self._column_names
        )
        parse_options = pyarrow.csv.ParseOptions(
            delimiter=self.layout.separator,
            quote_char=b'"' in block.data and '"',
            newlines_in_values=b'"' in block.data,
            ignore_empty_lines=self.layout.separator != NO_SEPARATOR,
            invalid_row_handler=lambda row: "skip" if self._is_blank(row.text) else "error",
        )
        try:
            table = pyarrow.csv.read_csv(buffer, read_options, parse_options, self._convert_options)
        except pyarrow.ArrowInvalid as error:
            self._raise_first_error(block)
            raise ValueError(f"from line {block.first_line_number} on: {error}") from None
        line_numbers = np.arange(block.first_line_number, block.first_line_number + block.line_count)
        if table.num_rows != block.line_count:
            line_numbers = np.array([row.line_number for row in self._iterate_checked_rows(block)], np.int64)
        if table.num_rows != len(line_numbers):
            raise ValueError(f"check the quotes from line {block.first_line_number} on")

        numeric_count = len(self.numeric_indices)
        numbers = np.empty((table.num_rows, numeric_count))
        if numbers.size:
            (batch,) = table.select(range(numeric_count)).combine_chunks().to_batches()
            numbers = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()
        texts = [table.column(numeric_count + offset) for offset in range(len(self.text_indices))]
        is_empty = np.zeros(table.num_rows, bool)
        for row_index in self._find_rows_without_values(numbers, texts):
            is_empty[row_index] = self._is_blank(
                block.lines[line_numbers[row_index] - block.first_line_number]
            )
        if texts:
            columns = np.zeros((len(self._is_numeric_column), table.num_rows))
            columns[self._is_numeric_column] = numbers.T
            numbers = columns.T
        return ParsedBlock(numbers, texts, line_numbers, is_empty, block)

    @staticmethod
    def _find_rows_without_values(numbers: np.ndarray, texts: list[pyarrow.ChunkedArray]) -> np.ndarray:
        if numbers.shape[1]:
            candidates = np.flatnonzero(np.isnan(numbers[:, 0]))
            return candidates[np.isnan(numbers[candidates]).all(1)]
        first_column = convert_dictionary_array(texts[0].chunks)
        return np.flatnonzero(
            np.array([not text.strip() for text in first_column.texts], bool)[first_column.codes]
        )

    def _iterate_checked_rows(self, block: Block) -> Iterator[Row]:
        """The rows that pyarrow returns. Raises on a wrong width, and on a quote that swallows rows."""
        layout, width = self.layout, self.layout.header.width
        rows = list(iterate_rows(block.lines, layout.separator, block.first_line_number))
        starts = [row.line_number - block.first_line_number for row in rows]
        for row, start, stop in zip(rows, starts, [*starts[1:], block.line_count], strict=True):
            if stop > start + 1:
                try:
                    next(csv.reader(block.lines[start:stop], delimiter=layout.separator, strict=True))
                except csv.Error as error:
                    raise ValueError(f"check the quotes from line {row.line_number} on ({error})") from None
            if len(row.cells) == width or (not row.cells and layout.separator == NO_SEPARATOR):
                yield row
            elif not self._is_blank(block.lines[start]):
                raise ValueError(describe_row_width(row, width))

    def _raise_first_error(self, block: Block) -> None:
        """Name the line that pyarrow rejected, which its own message does not."""
        for row in self._iterate_checked_rows(block):
            for index in self.numeric_indices if row.cells else ():
                cell = row.cells[index].strip(" \t")
                if not cell.replace("−", "").isascii() or self.number_format.parse_number(cell) is None:
                    location = f"line {row.line_number}"
                    problem = describe_non_number(self.selection, index, location, cell, self.number_format)
                    header = self.selection.header
                    raise ValueError(f"{problem}, or {header.format_column_option('ignore', [index])}")
