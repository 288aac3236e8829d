"""Running the compiled scanner over one buffer of text, and describing the bad rows that it finds."""

import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dlrm_pipeline.cells import accents
from dlrm_pipeline.cells.key_text import KeyTextInArrow, KeyTextInBuffer
from dlrm_pipeline.cells.parsing import NOT_A_NUMBER
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.reading.source import NUMBER_REMEDY, Cells, FieldRequest, RowProblem
from dlrm_pipeline.reading.text import scanner, splitting
from dlrm_pipeline.reading.text.layout import Syntax, records
from dlrm_pipeline.reading.text.splitting import MAX_LINE_BYTES, NEWLINE, Dialect

_LINE_BREAKS = "line breaks are inside quoted cells. If quotes are plain characters here, pass --quoting no"


@dataclass
class TextBuffer:
    """Whole lines of a piece, in a padded buffer."""

    data: np.ndarray
    stop: int
    final: bool
    unterminated: bool
    composed: bool
    """Whether the text is in Unicode's form NFC."""


class BufferScanner:
    def __init__(
        self, name: str, columns: list[str], dialect: Dialect, text: TextBuffer, first_line: Callable[[], int]
    ) -> None:
        """`first_line` gives the number of the buffer's first line. It is slow, and called only for a message."""
        self.name, self.columns, self.dialect, self.text, self.first_line = name, columns, dialect, text, first_line
        self.position = self.lines = 0

    @cached_property
    def newlines(self) -> np.ndarray:
        return np.flatnonzero(self.text.data[: self.text.stop] == NEWLINE)

    def blocks(self, request: FieldRequest) -> Iterator[Cells]:
        if self.text.composed or not request.compose_accents:
            yield from self._scan(request)
            return
        from dlrm_pipeline.cells import arrow

        for cells in self._scan(request._replace(keys=(), texts=(*request.texts, *request.keys))):
            cells.texts, ids = cells.texts[: len(request.texts)], cells.texts[len(request.texts) :]
            composed = list(map(accents.compose, ids))
            decimal = chr(self.dialect.decimal)
            cells.keys, rounded = arrow.to_keys(composed, len(cells.numbers), decimal)
            cells.key_text = [KeyTextInArrow(*pair, decimal) for pair in zip(composed, cells.keys, strict=True)]
            cells.count_rounded(rounded)
            yield cells

    def _scan(self, request: FieldRequest) -> Iterator[Cells]:
        text, dialect = self.text, self.dialect
        fields = scanner.Fields(*(np.array(some, np.int64) for some in request[:3]))
        tile = scanner.Tile.empty(dialect.width)
        originals = _untouched(len(text.data))  # Few rows are ever rewritten.
        while self.position < text.stop:
            # An odd count keeps the rows of `keys` from falling on the same cache sets.
            room = min(request.max_rows, (text.stop - self.position) // dialect.min_width + 1) | 9
            out = scanner.Scanned(
                np.empty((room, len(request.numbers)), np.float32),
                np.empty((len(request.keys), room), np.uint64),
                np.empty((len(request.texts), room, 2), np.int64),
                np.empty(room + 1, np.int64),
                np.empty(room, np.int64),
                np.empty(room, np.bool_),
                originals,
                _untouched(24 * len(request.keys) * room).view(np.uint64).reshape(len(request.keys), room, 3),
                np.zeros(len(request.keys), np.int64),
            )
            rows, rounded, line_breaks = scanner.scan(
                text.data, self.position, text.stop, text.final, dialect, fields, tile, out
            )
            if rows == 0:
                return
            self.position, self.lines = int(out.starts[rows]), self.lines + rows + line_breaks
            cells = self._cells(out, rows)
            cells.count_rounded(rounded)
            cells.notes[_LINE_BREAKS] = line_breaks
            yield cells

    def _cells(self, out: scanner.Scanned, rows: int) -> Cells:
        def place(row: int) -> str:
            return f"{self.name}, line {self.first_line() + np.searchsorted(self.newlines, out.starts[row])}"

        def line(row: int) -> str:
            written = out.originals if out.rewritten[row] else self.text.data
            return written[out.starts[row] : out.starts[row + 1]].tobytes().decode()

        def values(row: int) -> list[str]:
            quoting = self.dialect.quoting and out.status[row] != splitting.BAD_QUOTE
            syntax = Syntax(self.dialect.delimiter.tobytes().decode(), quoting, self.dialect.aligned)
            return next((record.cells for record in records(line(row), syntax)), [])

        texts = [_strings(self.text.data, spans[:rows]) for spans in out.spans]
        cells = Cells(out.numbers[:rows], out.keys[:, :rows], texts, place, values, line)
        cells.key_text = [
            KeyTextInBuffer(self.text.data, long_cells[:count], self.dialect.decimal)
            for long_cells, count in zip(out.long_cells, out.long_counts.tolist(), strict=True)
        ]
        status = out.status[:rows]
        cells.notes["short rows, whose trailing tabs were stripped, have their last ids read as missing"] = int(
            np.count_nonzero(status == splitting.SHORT)
        )
        for row in np.flatnonzero((status >= 0) | (status < splitting.SHORT)).tolist():
            if status[row] == splitting.TOO_LONG:
                raise too_long(place(row))
            cells.problems[row] = self._problem(int(status[row]), values(row))
        return cells

    def _problem(self, status: int, values: list[str]) -> RowProblem:
        if status >= 0:
            return RowProblem(status, NOT_A_NUMBER, NUMBER_REMEDY)
        if status == splitting.BAD_QUOTE:
            return RowProblem(None, "a quote is opened and not closed at the end of its field", "Correct the line")
        columns = self.columns
        where = "ends at" if len(values) < len(columns) else "goes on after"
        return RowProblem(
            None,
            f"{len(values)} fields where {len(columns)} are expected: the row {where} column "
            + columns[min(len(values), len(columns)) - 1],
            "Correct the line, or copy the file again if it is truncated",
        )


def _untouched(size: int) -> np.ndarray:
    """Bytes that are mapped, so that their pages cost nothing until they are used."""
    return np.frombuffer(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE), np.uint8)[:size]


def _strings(data: np.ndarray, spans: np.ndarray) -> Any:
    import pyarrow

    offsets = np.concatenate([[0], np.cumsum(spans[:, 1] - spans[:, 0])])
    joined = np.empty(offsets[-1], np.uint8)
    scanner.copy_spans(data, spans, joined)
    return pyarrow.LargeStringArray.from_buffers(len(spans), pyarrow.py_buffer(offsets), pyarrow.py_buffer(joined))


def too_long(place: str) -> PipelineError:
    return PipelineError(
        f"{place}: the line is longer than the limit of {MAX_LINE_BYTES:,} bytes. Check the file's line "
        "ends, or shorten the row."
    )
