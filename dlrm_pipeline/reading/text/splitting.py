"""The compiled code that finds where the rows and cells of delimited text begin.

Most rows are split 64 bytes at a time. The rest (a line break or a doubled quote inside quotes, a stray quote, a
delimiter of several bytes) are split byte by byte.
"""

from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.cells.parsing import SPACE, trim
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import count_bits, lowest_bit, match_bytes

NEWLINE, RETURN, QUOTE, BLANK = b'\n\r" '
MAX_LINE_BYTES = 1 << 20
SPARE_EDGES = 80
"""How far past a row's last edge the splitter may write."""
_NONE, _ONE, _LAST_BIT = np.uint64(0), np.uint64(1), np.uint64(63)

# A row's status. Zero or more is the field of a cell that should be a number and is not.
GOOD, SHORT, WRONG_COUNT, BAD_QUOTE, TOO_LONG, UNFINISHED = range(-1, -7, -1)


class Dialect(NamedTuple):
    delimiter: np.ndarray
    """Its bytes."""
    quoting: bool
    aligned: bool
    """Whether a run of spaces is one delimiter."""
    decimal: int
    grouping: int
    width: int
    min_width: int
    """The fewest fields that a row may have, if an editor stripped its trailing delimiters."""


@inline
def _parity(bits: Any) -> Any:
    """Bit i is set where an odd number of the bits up to i are."""
    for shift in (1, 2, 4, 8, 16, 32):
        bits ^= bits << np.uint64(shift)
    return bits


@inline
def _split_simple(data: np.ndarray, start: int, dialect: Dialect, edges: np.ndarray) -> tuple[int, int]:
    """Returns a line's count of fields and its end. The count is 0 unless each quote is at an end of a whole cell."""
    count, position, delimiter = 1, start, dialect.delimiter[0]
    in_quotes, after_delimiter, after_quote = _NONE, _ONE, _NONE  # These carry over from the 64 bytes before.
    while True:
        newlines = match_bytes(data, position, NEWLINE)
        in_line = (newlines - _ONE) & ~newlines
        delimiters = match_bytes(data, position, delimiter) & in_line
        quotes = match_bytes(data, position, QUOTE) & in_line if dialect.quoting else _NONE
        if quotes | in_quotes | after_quote:
            inside = _parity(quotes) ^ (_NONE - in_quotes)
            delimiters &= ~inside
            opening, closing = quotes & inside, quotes & ~inside
            cell_starts = delimiters << _ONE | after_delimiter
            cell_ends = delimiters | ~in_line | (match_bytes(data, position, RETURN) & newlines >> _ONE)
            if (opening & ~cell_starts) | ((closing << _ONE | after_quote) & ~cell_ends) | (inside & ~in_line):
                return 0, start
            in_quotes, after_quote = inside >> _LAST_BIT, closing >> _LAST_BIT
        after_delimiter = delimiters >> _LAST_BIT
        written = min(count, dialect.width)
        count += count_bits(delimiters)
        while delimiters:  # Eight at a time, found or not: a branch for each costs more than the spare writes.
            for index in range(8):
                edges[np.uint64(written + index)] = position + 1 + lowest_bit(delimiters)
                delimiters &= delimiters - _ONE
            written += 8
        if newlines:
            return count, position + lowest_bit(newlines)
        position += 64


@inline
def _at_cell_end(data: np.ndarray, position: int, delimiter: np.ndarray) -> bool:
    for index in range(len(delimiter)):
        if data[position + index] != delimiter[index]:
            return bool(data[position] == NEWLINE)
    return True


@inline
def _split_any(data: np.ndarray, start: int, stop: int, dialect: Dialect, edges: np.ndarray) -> tuple[int, int, int]:
    """Returns a row's status, its count of fields and its end, which may be on a later line."""
    count, position, delimiter, line_end = 1, start, dialect.delimiter, _line_end(data, start)
    while True:
        while data[position] == BLANK and (dialect.aligned or not _at_cell_end(data, position, delimiter)):
            position += 1
        if dialect.aligned and count > 1 and (data[position] == NEWLINE or data[position] == RETURN):
            return GOOD, count - 1, _line_end(data, position)
        if dialect.quoting and data[position] == QUOTE:
            position = _closing_quote(data, position + 1, min(stop, start + MAX_LINE_BYTES)) + 1
            if position == 0:
                return (UNFINISHED if stop < start + MAX_LINE_BYTES else BAD_QUOTE), count, line_end
            while not _at_cell_end(data, position, delimiter):
                if data[position] != BLANK and data[position] != RETURN:
                    return BAD_QUOTE, count, line_end
                position += 1
        while not _at_cell_end(data, position, delimiter):
            position += 1
        if data[position] == NEWLINE:
            return GOOD, count, position
        # A row that has too many fields is bad already, and must not take further lines with it.
        if count >= dialect.width and position > line_end:
            return BAD_QUOTE, count, line_end
        position += len(delimiter)
        edges[min(count, dialect.width)] = position
        count += 1


@inline
def _line_end(data: np.ndarray, position: int) -> int:
    while data[position] != NEWLINE:
        position += 1
    return position


@inline
def _closing_quote(data: np.ndarray, position: int, stop: int) -> int:
    while position < stop:
        if data[position] == QUOTE and data[position + 1] != QUOTE:
            return position
        position += 1 + (data[position] == QUOTE)
    return -1


@inline
def _find_edges(
    data: np.ndarray, start: int, stop: int, dialect: Dialect, edges: np.ndarray
) -> tuple[int, int, int, bool]:
    """As `_split_any`, and whether the row was a simple one."""
    if len(dialect.delimiter) == 1 and not dialect.aligned:
        count, end = _split_simple(data, start, dialect, edges)
        if count:
            return GOOD, count, end, True
    status, count, end = _split_any(data, start, stop, dialect, edges)
    return status, count, end, False


@inline
def split_row(data: np.ndarray, start: int, stop: int, dialect: Dialect, edges: np.ndarray) -> tuple[int, int, bool]:
    """Leave cell j from `edges[j]` to one delimiter before `edges[j + 1]`. The cells of a bad row are empty.

    Returns the row's status, its end, and whether `unquote` must rewrite it.
    """
    edges[0] = start
    status, count, end, is_simple = _find_edges(data, start, stop, dialect, edges)
    last = end - (end > start and data[end - 1] == RETURN)
    if status == GOOD and end - start > MAX_LINE_BYTES:
        status = TOO_LONG
    elif status == GOOD and count != dialect.width:
        status = SHORT if dialect.min_width <= count < dialect.width and data[last - 1] > SPACE else WRONG_COUNT
    elif status == GOOD and count == 1 and trim(data, start, end)[0] == end:
        status = WRONG_COUNT
    for field in range(count if status >= SHORT else 0, dialect.width + 1):
        edges[np.uint64(field)] = last + len(dialect.delimiter)
    return status, end, dialect.quoting and not is_simple


@inline
def unquote(data: np.ndarray, start: int, end: int) -> None:
    """Rewrite a quoted cell in place as its content between spaces, which every parser trims."""
    while start < end and data[start] == BLANK:
        start += 1
    if start >= end or data[start] != QUOTE:
        return
    data[start] = BLANK
    read, written, closing = start + 1, start + 1, _closing_quote(data, start + 1, end)
    while read < closing:
        data[written] = data[read]
        read += 1 + (data[read] == QUOTE)
        written += 1
    for position in range(written, end):
        data[position] = BLANK


@kernel
def certain_row_start(
    data: np.ndarray, start: int, earliest: int, stop: int, final: bool, dialect: Dialect, edges: np.ndarray
) -> int:
    """The first line from `earliest` on that begins a row whichever earlier lines do, or -1 if more text is needed.

    Each line from `start` on is split as if it began a row. A line that none of those rows reaches into cannot be
    inside a quoted cell, provided that `start` is a longest row's length before it, or is the first row.
    """
    reached = start
    while start < earliest or start < reached:
        if start == stop:
            return -1
        status, _, end, is_simple = _find_edges(data, start, stop, dialect, edges)
        if status == UNFINISHED and not final:
            return -1
        reached = max(reached, end + 1)
        start = 1 + (end if is_simple else _line_end(data, start))
    return start
