"""Delimited text files as sources."""

import codecs
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from dlrm_pipeline.base.compiled import PADDING
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.input_file import InputFile
from dlrm_pipeline.reading.source import SAMPLE_ROWS, Cells, FieldRequest, Piece, Source, is_criteo
from dlrm_pipeline.reading.text import scanner, streams
from dlrm_pipeline.reading.text.buffer import BufferScanner, TextBuffer, too_long
from dlrm_pipeline.reading.text.layout import detect_layout, records
from dlrm_pipeline.reading.text.scanner import MAX_LINE_BYTES, NEWLINE

_HEAD_BYTES = 2 * MAX_LINE_BYTES
_WHOLE_FILE = (0, -1)
_CRITEO_ID_LENGTH = 8


class TextSource(Source):
    def __init__(self, file: InputFile, options: ReadOptions, expected: Collection[str]) -> None:
        self.name, self.size, self.options = file.name, file.size, options
        self.file = streams.TextFile.detect(file)
        head = self._head()
        self.layout = detect_layout(self.name, head, options, expected)
        self.columns, self.named, self.delimiter = (self.layout.columns, self.layout.named, self.layout.delimiter)
        self._estimated_rows = int((head.count("\n") or 1) / self.file.fraction_holding(_HEAD_BYTES))
        self.has_marks = "," in head or "." in head
        self.criteo = is_criteo(self.columns) and self.columns[-1].upper() == "C26"
        self.notes, self._lines_before = tuple(self.layout.notes), {0: 0}

    def _head(self) -> str:
        head = self.file.head(_HEAD_BYTES)
        if len(head) == _HEAD_BYTES:
            whole = head[: head.rfind(b"\n") + 1]
            if len(head) - len(whole) > MAX_LINE_BYTES:
                raise too_long(f"{self.name}, line {whole.count(NEWLINE) + 1}")
            head = whole
        return streams.decode(head.removeprefix(codecs.BOM_UTF8))

    @property
    def dialect(self) -> scanner.Dialect:
        width = len(self.columns)
        # A stripped row must reach the ids: one that ends among the numbers is damaged.
        min_width = width - 25 if self.criteo and self.delimiter == "\t" else width
        group_mark = ord(".,".replace(self.decimal, "")) if self.grouping else -1
        return scanner.Dialect(
            ord(self.delimiter), self.layout.quoting, ord(self.decimal), group_mark, width, min_width
        )

    def sample_number_text(self, fields: Sequence[int]) -> dict[str, list[str]]:
        sample = self.sample() if self.has_marks else []
        return {self.columns[field]: sample[field] for field in fields} if sample else {}

    def choose_decimal_mark(self, number_fields: Sequence[int], dot_is_ambiguous: bool) -> None:
        # Semicolons are what spreadsheets separate by where the comma is the decimal mark.
        super().choose_decimal_mark(number_fields, dot_is_ambiguous or self.delimiter == ";")

    def identity(self) -> Any:
        return self.file.file.identity()

    def sample(self, rows: int = SAMPLE_ROWS) -> list[list[str]]:
        found = records(self._head(), self.delimiter, self.layout.quoting)
        body = (record.cells for record in found if record.last_line > self.layout.skipped_lines)
        min_width, width = self.dialect.min_width, len(self.columns)
        whole = [row + [""] * (width - len(row)) for row in islice(body, rows) if min_width <= len(row) <= width]
        return [[row[field] for row in whole] for field in range(width)]

    def estimated_rows(self) -> int:
        return self._estimated_rows

    def pieces(self, chunk_size: int) -> list[Piece]:
        if not self.file.seekable or self._has_quotes:
            return [_WHOLE_FILE]
        with self.file.open() as stream:
            self._skip_to_rows(stream)
            cuts = [stream.tell()]
            while cuts[-1] < self.size:
                stream.seek(min(cuts[-1] + chunk_size, self.size) - 1)
                at_line_end = stream.readline(MAX_LINE_BYTES + 1).endswith(b"\n")
                cuts.append(stream.tell() if at_line_end else self.size)
        return list(pairwise(cuts))

    @cached_property
    def _has_quotes(self) -> bool:
        """A quoted cell may hold a newline, so a file with quotes cannot be cut at just any."""
        if not self.layout.quoting:
            return False
        with self.file.open() as stream:
            return any(b'"' in block for block in iter(partial(stream.read, 1 << 20), b""))

    def _skip_to_rows(self, stream: Any) -> None:
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        for _ in range(self.layout.skipped_lines):
            stream.readline()

    def _line_number(self, piece: Piece, lines_into_piece: int) -> int:
        """Counted only when a message needs it, and from the nearest place already counted."""
        if piece == _WHOLE_FILE:
            return self.layout.skipped_lines + lines_into_piece + 1
        if piece[0] in self._lines_before:
            return self._lines_before[piece[0]] + lines_into_piece + 1
        position = max(offset for offset in list(self._lines_before) if offset <= piece[0])
        lines = self._lines_before[position]
        with self.file.open() as stream:
            stream.seek(position)
            for start in range(position, piece[0], 1 << 22):
                lines += stream.read(min(1 << 22, piece[0] - start)).count(b"\n")
        self._lines_before[piece[0]] = lines
        return lines + lines_into_piece + 1

    def cells(self, piece: Piece, request: FieldRequest) -> Iterator[Cells]:
        lines, carry = 0, np.empty(0, np.uint8)
        with self.file.open() as stream:
            if piece == _WHOLE_FILE:
                self._skip_to_rows(stream)
            else:
                stream.seek(piece[0])
            while True:
                try:
                    text, rest = self._read(stream, piece, carry)
                except streams.READ_ERRORS as error:
                    raise PipelineError(
                        f"{self.name}, at or after line {self._line_number(piece, lines)}: {error}. "
                        + streams.DAMAGE_REMEDY
                    ) from error
                first_line = partial(self._line_number, piece, lines)
                buffer = BufferScanner(self.name, self.columns, self.dialect, text, first_line)
                for cells in buffer.blocks(request):
                    if self.criteo and text.unterminated and buffer.position == text.stop:
                        self._check_last_line(cells)
                    yield cells
                if text.final:
                    return
                lines += buffer.lines_between(0, buffer.position)
                if len(rest) > MAX_LINE_BYTES:
                    raise too_long(f"{self.name}, line {self._line_number(piece, lines)}")
                carry = np.concatenate([buffer.original[buffer.position : text.stop], rest])

    def _read(self, stream: Any, piece: Piece, carry: np.ndarray) -> tuple[TextBuffer, np.ndarray]:
        """The next whole lines, and the start of the line after them."""
        wanted = max(self.options.chunk_size, len(carry))
        if piece != _WHOLE_FILE:
            wanted = min(wanted + MAX_LINE_BYTES, piece[1] - stream.tell())
        data = np.empty(len(carry) + wanted + PADDING, np.uint8)
        data[: len(carry)] = carry
        stop = len(carry) + stream.readinto(data[len(carry) : -PADDING])
        final = not stream.peek(1) if piece == _WHOLE_FILE else stream.tell() == piece[1]
        if not final and stop < len(data) - PADDING:
            raise OSError("the file became shorter while it was read")
        unterminated = final and stop > 0 and data[stop - 1] != NEWLINE
        if unterminated:
            data[stop], stop = NEWLINE, stop + 1
        lines_end = stop if final else _after_last_newline(data[:stop])
        rest = data[lines_end:stop].copy()
        if lines_end and data[:lines_end].max() > 127:
            recoded = streams.decode(data[:lines_end].tobytes()).encode()
            data, lines_end = np.frombuffer(bytearray(recoded + bytes(PADDING)), np.uint8), len(recoded)
        return TextBuffer(data, lines_end, final, bool(unterminated)), rest

    def _check_last_line(self, block: Cells) -> None:
        """A last Criteo line with no newline is truncated if its last id is partial, or it is the only short line."""
        cells, place = block.values(len(block.numbers) - 1), block.place(len(block.numbers) - 1)
        if not cells:
            return
        ids = {len(cell) for column in self.sample(200)[-26:] for cell in column[:-1] if cell}
        column = self.columns[min(len(cells), len(self.columns)) - 1]
        if ids == {_CRITEO_ID_LENGTH} and 0 < len(cells[-1]) < _CRITEO_ID_LENGTH:
            evidence = f"its last id, {cells[-1]!r}, is partial"
        elif len(cells) < len(self.columns) and not self._has_other_short_lines():
            evidence = f"it is the only short line, with {len(cells)} of {len(self.columns)} fields"
        else:
            return
        raise PipelineError(
            f"{place}, column {column}: the file is truncated: this line has no newline, and {evidence}. "
            "Copy the file again, or remove the line if the file was cut on purpose."
        )

    def _has_other_short_lines(self) -> bool:
        delimiter, full = self.delimiter.encode(), len(self.columns) - 1
        with self.file.open() as stream:
            self._skip_to_rows(stream)
            return any(line.endswith(b"\n") and 0 < line.count(delimiter) < full for line in stream)


def _after_last_newline(data: np.ndarray) -> int:
    for stop in range(len(data), 0, -4096):
        start = max(stop - 4096, 0)
        if (found := data[start:stop].tobytes().rfind(b"\n")) >= 0:
            return start + found + 1
    return 0
