"""A table from a text file."""

import codecs
import io
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow
import torch

from ...config import Reading
from ..normalizer import Normalizer
from ..samples import MAX_BYTES, Samples, check_size
from .blocks import Block, BlockParser, ParsedBlock, convert_dictionary_array, iterate_blocks
from .cells import NumberFormat
from .layout import find_layout, iterate_rows
from .schema import RawTable, convert_table
from .selection import select_columns

HEAD_LINE_COUNT, HEAD_LENGTH, MIN_HEAD_LINE_COUNT = 1000, 50_000, 6


def read_table(
    path: Path, read_options: Reading, normalizer: Normalizer | None, numeric_only: bool
) -> Samples:
    check_size(path, path.stat().st_size)
    try:
        with path.open("rb") as file:
            # A byte order mark overrides the encoding that a run stored for another file.
            has_mark = file.peek(3).startswith(codecs.BOM_UTF8)
            encoding = "utf-8" if has_mark else codecs.lookup(read_options.encoding).name
            utf8_file = file
            if encoding != "utf-8":
                utf8_file = io.BufferedReader(
                    pyarrow.transcoding_input_stream(pyarrow.PythonFile(file), encoding, "utf-8")
                )
            table = _parse_file(utf8_file, path.stat().st_size, read_options, normalizer, numeric_only)
        return convert_table(table, read_options.keep_last_row)
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}): pass its encoding "
            "(--encoding), such as cp1252 or utf-16"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_head(file: BinaryIO, errors: str) -> list[str]:
    """The first lines: a few that are past any title, and more if they are short."""
    lines: list[bytes] = []
    length, extra_line_count = 0, 0
    for line in file:
        lines.append(line)
        length += len(line)
        extra_line_count += (length > HEAD_LENGTH or len(lines) > HEAD_LINE_COUNT) and not line.isspace()
        if extra_line_count == MIN_HEAD_LINE_COUNT:
            break
    return io.TextIOWrapper(io.BytesIO(b"".join(lines)), "utf-8-sig", errors).readlines()


def _parse_blocks(parser: BlockParser, blocks: Iterator[Block]) -> Iterator[ParsedBlock]:
    """In order, on torch's number of threads, with a bounded number of blocks in memory."""
    first_blocks, thread_count = list(islice(blocks, 2)), torch.get_num_threads()
    if len(first_blocks) < 2 or thread_count == 1:
        yield from map(parser.parse_block, chain(first_blocks, blocks))
        return
    with ThreadPoolExecutor(thread_count) as executor:
        pending: deque[Future[ParsedBlock]] = deque()
        for block in chain(first_blocks, blocks):
            pending.append(executor.submit(parser.parse_block, block))
            if len(pending) > thread_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _parse_file(
    file: BinaryIO, file_size: int, read_options: Reading, normalizer: Normalizer | None, numeric_only: bool
) -> RawTable:
    # Format 1 stored names with replacement characters. Without a schema no other text is read.
    errors = "replace" if normalizer and not normalizer.schema else "strict"
    head_lines = _read_head(file, errors)
    layout = find_layout(head_lines[: 2 * HEAD_LINE_COUNT], read_options, normalizer)
    if layout.has_row_names and not normalizer:
        read_options = replace(read_options, ignore=(*read_options.ignore, "column:1"))
    selection = select_columns(layout.header, read_options, normalizer, numeric_only)
    sample_cells = [row.cells[index] for row in layout.sample_rows[:10] for index in selection.indices]
    number_format = NumberFormat(read_options, sample_cells)
    parser = BlockParser(layout, selection, number_format)
    positions = {index: position for position, index in enumerate(selection.indices)}

    values, row_count = np.empty((0, len(positions))), 0
    row_size = values.itemsize * len(positions)
    text_chunks: list[list[pyarrow.Array]] = [[] for _ in parser.text_indices]
    line_numbers, empty_masks = [], []
    head = "".join(head_lines[layout.first_line_number - 1 :]).encode()
    for parsed in _parse_blocks(parser, iterate_blocks(head, file, layout, errors)):
        stop = row_count + len(parsed.numbers)
        check_size("the table", stop * row_size)
        if stop > len(values):
            # Pages that are never written take no memory, so a generous estimate costs nothing.
            parsed_size = len(parsed.numbers) * row_size
            estimated_size = min(1.25 * file_size / len(parsed.block.data) * parsed_size, MAX_BYTES)
            grown = np.empty((max(stop + row_count, int(estimated_size / row_size)), values.shape[1]))
            grown[:row_count] = values[:row_count]
            values = grown
        values[row_count:stop] = parsed.numbers
        row_count = stop
        for chunks, texts in zip(text_chunks, parsed.texts, strict=True):
            chunks.extend(texts.chunks)
        line_numbers.append(parsed.line_numbers)
        empty_masks.append(parsed.is_empty)
        if not parsed.is_empty.all():
            last_block, last_line_number = parsed.block, parsed.line_numbers[~parsed.is_empty][-1]

    is_empty = np.concatenate(empty_masks)
    if is_empty.all():
        raise ValueError("it has no rows")
    rows = ~is_empty if is_empty.any() else slice(None)
    row_line_numbers = np.concatenate(line_numbers)[rows]
    text_columns = {}
    for index in parser.text_indices:
        column = convert_dictionary_array(text_chunks.pop(0))
        text_columns[positions[index]] = replace(column, codes=column.codes[rows])
    last_lines = last_block.lines[last_line_number - last_block.first_line_number :]
    empty_rows = np.flatnonzero(is_empty[: np.flatnonzero(~is_empty)[-1]])
    return RawTable(
        selection,
        number_format,
        values[:row_count][rows],
        text_columns,
        lambda row_index: f"line {row_line_numbers[row_index]}",
        last_row_cells=next(iterate_rows(last_lines, layout.separator)).cells,
        empty_rows=tuple(empty_rows.tolist()),
    )
