"""The compiled scanner: delimited text to numbers, keys and the places of text cells."""

from typing import NamedTuple

import numpy as np

from dlrm_pipeline.base.compiled import inline, kernel, lowest_bit, match_bytes
from dlrm_pipeline.reading.values.cells import MAX_FLOAT32, SPACE, parse_key, parse_number, trim

NEWLINE, RETURN, QUOTE, BLANK = b'\n\r" '
MAX_LINE_BYTES = 1 << 20
ONE = np.uint64(1)

# A row's status. Zero or more is the field of a cell that should be a number and is not.
GOOD, SHORT, WRONG_COUNT, BAD_QUOTE, TOO_LONG, UNFINISHED, HAS_QUOTE = range(-1, -8, -1)


class Dialect(NamedTuple):
    delimiter: int
    quoting: bool
    decimal: int
    grouping: int
    width: int
    min_width: int
    """The fewest fields that a row may have, if an editor stripped its trailing delimiters."""


class Scanned(NamedTuple):
    """The scanner's output, with room for a fixed count of rows."""

    numbers: np.ndarray
    keys: np.ndarray
    spans: np.ndarray
    starts: np.ndarray
    status: np.ndarray


@inline
def _split_plain(data: np.ndarray, start: int, dialect: Dialect, bounds: np.ndarray) -> tuple[int, int, int]:
    """Find one line's delimiters, 64 bytes at a time. Returns its status, field count and end."""
    count, position = 1, start
    while True:
        newlines = match_bytes(data, position, NEWLINE)
        in_line = (newlines - ONE) & ~newlines
        if dialect.quoting and match_bytes(data, position, QUOTE) & in_line:
            return HAS_QUOTE, 0, start
        delimiters = match_bytes(data, position, dialect.delimiter) & in_line
        while delimiters:
            bounds[np.uint64(min(count, dialect.width))] = position + lowest_bit(delimiters)
            delimiters &= delimiters - ONE
            count += 1
        if newlines:
            return GOOD, count, position + lowest_bit(newlines)
        position += 64


@inline
def _split_quoted(
    data: np.ndarray, start: int, stop: int, dialect: Dialect, bounds: np.ndarray
) -> tuple[int, int, int]:
    """As `_split_plain`, for a row whose cells may be quoted and so may span lines."""
    count, position = 1, start
    while True:
        while data[position] == BLANK:
            position += 1
        if data[position] == QUOTE:
            position = _closing_quote(data, position + 1, min(stop, start + MAX_LINE_BYTES)) + 1
            if position == 0:
                return (UNFINISHED if stop < start + MAX_LINE_BYTES else BAD_QUOTE), count, start
            while data[position] == BLANK or data[position] == RETURN:
                position += 1
            if data[position] != dialect.delimiter and data[position] != NEWLINE:
                return BAD_QUOTE, count, start
        while data[position] != dialect.delimiter and data[position] != NEWLINE:
            position += 1
        if data[position] == NEWLINE:
            return GOOD, count, position
        bounds[min(count, dialect.width)] = position
        count += 1
        position += 1


@inline
def _closing_quote(data: np.ndarray, position: int, stop: int) -> int:
    while position < stop:
        if data[position] == QUOTE and data[position + 1] != QUOTE:
            return position
        position += 1 + (data[position] == QUOTE)
    return -1


@inline
def _unquote(data: np.ndarray, start: int, end: int) -> None:
    """Rewrite a quoted cell in place as its content and spaces, which every parser trims."""
    while start < end and data[start] == BLANK:
        start += 1
    if start == end or data[start] != QUOTE:
        return
    read, closing = start + 1, _closing_quote(data, start + 1, end)
    while read < closing:
        data[start] = data[read]
        read += 1 + (data[read] == QUOTE)
        start += 1
    for position in range(start, end):
        data[position] = BLANK


@inline
def _split_row(
    data: np.ndarray, start: int, stop: int, final: bool, dialect: Dialect, bounds: np.ndarray
) -> tuple[int, int]:
    """Leave cell j between `bounds[j]` and `bounds[j + 1]`. Returns the row's status and end."""
    bounds[0] = start - 1
    status, count, end = _split_plain(data, start, dialect, bounds)
    quoted = status == HAS_QUOTE
    if quoted:
        status, count, end = _split_quoted(data, start, stop, dialect, bounds)
        if status != GOOD:
            while data[end] != NEWLINE:
                end += 1
            return (BAD_QUOTE if final else status), end
    if end - start > MAX_LINE_BYTES:
        return TOO_LONG, end
    if count != dialect.width:
        last = end - 1 - (data[end - 1] == RETURN)
        if not dialect.min_width <= count < dialect.width or data[last] <= SPACE:
            return WRONG_COUNT, end
        status = SHORT
    elif count == 1:
        first, last = trim(data, start, end)
        if first == last:
            return WRONG_COUNT, end
    for field in range(count, dialect.width + 1):
        bounds[field] = end
    if quoted:
        for field in range(count):
            _unquote(data, bounds[field] + 1, bounds[field + 1])
    return status, end


@inline
def _cell(bounds: np.ndarray, field: int) -> tuple[int, int]:
    end = bounds[np.uint64(field + 1)]
    return min(bounds[np.uint64(field)] + 1, end), end


@kernel
def scan(
    data: np.ndarray,
    start: int,
    stop: int,
    final: bool,
    dialect: Dialect,
    number_fields: np.ndarray,
    key_fields: np.ndarray,
    text_fields: np.ndarray,
    bounds: np.ndarray,
    out: Scanned,
) -> tuple[int, int]:
    """Scan the lines of `data[start:stop]`, which ends in a newline, until `out` is full.

    Unless the text is `final`, a row whose quote is still open is left for the next call. Returns the
    counts of rows and of rounded ids; `out.starts[rows]` is where scanning stopped.
    """
    row, rounded = 0, 0
    while start < stop and row < len(out.status):
        status, end = _split_row(data, start, stop, final, dialect, bounds)
        if status == UNFINISHED:
            break
        if status < SHORT:
            for field in range(len(bounds)):
                bounds[field] = end
        for index in range(len(number_fields)):
            first, last = _cell(bounds, number_fields[index])
            value = parse_number(data, first, last, dialect.decimal, dialect.grouping)
            out.numbers[row, index] = value
            if abs(value) > MAX_FLOAT32 and status < 0:
                status = number_fields[index]
        for index in range(len(key_fields)):
            first, last = _cell(bounds, key_fields[index])
            out.keys[index, row], is_rounded = parse_key(data, first, last, dialect.decimal)
            rounded += is_rounded
        for index in range(len(text_fields)):
            first, last = _cell(bounds, text_fields[index])
            out.spans[index, row, 0], out.spans[index, row, 1] = trim(data, first, last)
        out.starts[row], out.status[row] = start, status
        row, start = row + 1, end + 1
    out.starts[row] = start
    return row, rounded


@kernel
def copy_spans(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    """Put the spanned bytes end to end."""
    written = 0
    for row in range(len(spans)):
        for position in range(spans[row, 0], spans[row, 1]):
            out[written] = data[position]
            written += 1
