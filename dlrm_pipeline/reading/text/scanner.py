"""The compiled scanner: delimited text to numbers, keys and the places of text cells.

It splits a tile of rows, then parses the tile column by column. A column is first parsed with vector instructions,
on the guess that its cells are short and plain, and is parsed again in full only if one was not.
"""

from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.cells.parsing import MAX_FLOAT32, parse_key, parse_number, short_key, short_number, trim
from dlrm_pipeline.jit.compiling import inline, kernel
from dlrm_pipeline.jit.intrinsics import load_word
from dlrm_pipeline.reading.text.splitting import (
    BAD_QUOTE,
    NEWLINE,
    QUOTE,
    SPARE_EDGES,
    UNFINISHED,
    Dialect,
    split_row,
    unquote,
)

TILE_ROWS = 96


class Fields(NamedTuple):
    numbers: np.ndarray
    keys: np.ndarray
    texts: np.ndarray


class Tile(NamedTuple):
    """Room for the work on `TILE_ROWS` rows."""

    edges: np.ndarray
    """For each row, as `split_row` leaves them."""
    words: np.ndarray
    """The first eight bytes of each cell of one column."""
    lengths: np.ndarray
    numbers: np.ndarray

    @classmethod
    def empty(cls, width: int) -> "Tile":
        edges = np.empty((TILE_ROWS, width + SPARE_EDGES), np.uint32)
        return cls(edges, *(np.empty(TILE_ROWS, kind) for kind in (np.uint64, np.int64, np.float32)))


class Scanned(NamedTuple):
    """The scanner's output, with room for a fixed count of rows."""

    numbers: np.ndarray
    keys: np.ndarray
    spans: np.ndarray
    starts: np.ndarray
    status: np.ndarray
    rewritten: np.ndarray
    """Whether a row was unquoted in place."""
    originals: np.ndarray
    """As long as the text. It gets the bytes of the rewritten rows alone."""
    long_cells: np.ndarray
    """For each field of keys: the key, start and end of each cell of over 8 bytes."""
    long_counts: np.ndarray


@inline
def _cell(data: np.ndarray, edges: np.ndarray, row: int, field: int, dialect: Dialect) -> tuple[Any, Any]:
    end = np.int64(edges[np.uint64(row), np.uint64(field + 1)]) - len(dialect.delimiter)
    start = min(np.int64(edges[np.uint64(row), np.uint64(field)]), end)
    if not dialect.quoting:
        return start, end
    quoted = data[np.uint64(start)] == QUOTE
    return start + quoted, end - quoted


@inline
def _load_column(data: np.ndarray, tile: Tile, rows: int, field: int, dialect: Dialect) -> None:
    for row in range(rows):
        start, end = _cell(data, tile.edges, row, field, dialect)
        tile.words[row], tile.lengths[row] = load_word(data, start), end - start


@inline
def _parse_numbers(
    data: np.ndarray, tile: Tile, field: int, dialect: Dialect, numbers: np.ndarray, status: np.ndarray
) -> None:
    _load_column(data, tile, len(numbers), field, dialect)
    all_short = True
    for row in range(len(numbers)):
        tile.numbers[row], is_short = short_number(tile.words[row], tile.lengths[row])
        all_short &= is_short
    for row in range(len(numbers)):  # These are not adjacent, which would keep the loop above from vectorizing.
        numbers[row] = tile.numbers[row]
    for row in range(0 if all_short else len(numbers)):
        start, end = _cell(data, tile.edges, row, field, dialect)
        numbers[row] = value = parse_number(data, start, end, dialect.decimal, dialect.grouping)
        if abs(value) > MAX_FLOAT32 and status[row] < 0:
            status[row] = field


@inline
def _parse_keys(
    data: np.ndarray, tile: Tile, field: int, dialect: Dialect, keys: np.ndarray, long_cells: np.ndarray
) -> tuple[int, int]:
    """Returns the counts of rounded ids and of long cells."""
    _load_column(data, tile, len(keys), field, dialect)
    all_short, rounded, long = True, 0, 0
    for row in range(len(keys)):
        keys[row], is_short = short_key(tile.words[row], tile.lengths[row])
        all_short &= is_short
    for row in range(0 if all_short else len(keys)):
        start, end = _cell(data, tile.edges, row, field, dialect)
        keys[row], is_rounded = parse_key(data, start, end, dialect.decimal)
        rounded += is_rounded
        if end - start > 8:
            long_cells[long, 0], long_cells[long, 1], long_cells[long, 2] = keys[row], start, end
            long += 1
    return rounded, long


@inline
def _rewrite(data: np.ndarray, start: int, end: int, edges: np.ndarray, dialect: Dialect, originals: np.ndarray) -> int:
    """Unquote a row's cells. Returns the count of line breaks inside them."""
    line_breaks = -1
    for position in range(start, end + 1):
        originals[position] = data[position]
        line_breaks += data[position] == NEWLINE
    for field in range(dialect.width):
        unquote(data, edges[field], edges[field + 1] - len(dialect.delimiter))
    return line_breaks


@kernel
def scan(
    data: np.ndarray, start: int, stop: int, final: bool, dialect: Dialect, fields: Fields, tile: Tile, out: Scanned
) -> tuple[int, int, int]:
    """Scan the lines of `data[start:stop]`, which ends in a newline, until `out` is full.

    Unless the text is `final`, a row whose quote is still open is left for the next call. Returns the counts of rows,
    of rounded ids and of line breaks inside quotes; `out.starts[rows]` is where scanning stopped.
    """
    rows, rounded, line_breaks, edges = 0, 0, 0, tile.edges
    while True:
        first = rows
        while start < stop and rows < min(first + len(edges), len(out.status)):
            status, end, must_rewrite = split_row(data, start, stop, dialect, edges[rows - first])
            if status == UNFINISHED and not final:
                break
            if must_rewrite:
                line_breaks += _rewrite(data, start, end, edges[rows - first], dialect, out.originals)
            out.starts[rows], out.rewritten[rows] = start, must_rewrite
            out.status[rows] = BAD_QUOTE if status == UNFINISHED else status
            rows, start = rows + 1, end + 1
        if rows == first:
            out.starts[rows] = start
            return rows, rounded, line_breaks
        for index, field in enumerate(fields.numbers):
            _parse_numbers(data, tile, field, dialect, out.numbers[first:rows, index], out.status[first:rows])
        for index, field in enumerate(fields.keys):
            long_cells = out.long_cells[index][out.long_counts[index] :]
            more_rounded, long = _parse_keys(data, tile, field, dialect, out.keys[index][first:rows], long_cells)
            rounded += more_rounded
            out.long_counts[index] += long
        for index, field in enumerate(fields.texts):
            for row in range(first, rows):
                cell_start, cell_end = _cell(data, edges, row - first, field, dialect)
                out.spans[index, row, 0], out.spans[index, row, 1] = trim(data, cell_start, cell_end)


@kernel
def copy_spans(data: np.ndarray, spans: np.ndarray, out: np.ndarray) -> None:
    """Put the spanned bytes end to end."""
    written = 0
    for row in range(len(spans)):
        for position in range(spans[row, 0], spans[row, 1]):
            out[written] = data[position]
            written += 1
