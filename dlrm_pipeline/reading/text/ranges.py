"""Reading a range of a text file in large blocks, and finding the row at which to cut one."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.compiled import PADDING
from dlrm_pipeline.reading.text import streams
from dlrm_pipeline.reading.text.splitting import MAX_LINE_BYTES, SPARE_EDGES, Dialect, certain_row_start

_LOOK_AHEAD_BYTES, _MAX_LOOK_AHEAD_BYTES = 1 << 14, 1 << 26


class Block(NamedTuple):
    data: np.ndarray
    """The bytes, and then `PADDING` spare ones."""
    final: bool


def read_range(stream: Any, start: int, stop: int, block_bytes: int) -> Generator[Block, None, None]:
    stream.seek(start)
    while start < stop:
        size = min(block_bytes, stop - start)
        data = np.empty(size + PADDING, np.uint8)
        if stream.readinto(data[:size]) < size:
            raise OSError("the file became shorter while it was read")
        start += size
        yield Block(data, start == stop)


def read_to_end(stream: Any, block_bytes: int) -> Generator[Block, None, None]:
    """While the caller works on one block, another thread decompresses the next."""

    def read() -> Block:
        data = np.empty(block_bytes + PADDING, np.uint8)
        size = stream.readinto(data[:block_bytes])
        return Block(data[: size + PADDING], not stream.peek(1))

    block = read()
    with ThreadPoolExecutor(1) as thread:
        while not block.final:
            following = thread.submit(read)
            yield block
            block = following.result()
    yield block


def row_start(stream: Any, position: int, first_row: int, size: int, dialect: Dialect) -> int:
    """Where to cut a file near a position: a start of a row at or after it, or else the file's end.

    The tasks on both sides of a cut find the same place, and neither reads the file from its start.
    """
    if not first_row < position < size:
        return min(max(position, first_row), size)
    stream.seek(position - 1)
    if not stream.readline(MAX_LINE_BYTES + 1).endswith(b"\n"):
        return size  # The line is the last, or is too long, which the piece before the cut then reports.
    return _outside_quotes(stream, stream.tell(), first_row, size, dialect) if dialect.quoting else stream.tell()


def _outside_quotes(stream: Any, line_start: int, first_row: int, size: int, dialect: Dialect) -> int:
    # No row is longer than MAX_LINE_BYTES, so only a quote that near can still be open.
    offset = max(line_start - MAX_LINE_BYTES - 1, first_row - 1)
    stream.seek(max(offset, 0))
    text = (b"\n" if offset < 0 else b"") + stream.read(line_start - max(offset, 0))
    if b'"' not in text:
        return line_start
    # The scanner must see the bytes that it will see when it reads the rows.
    before, after = streams.as_utf8(text[text.find(b"\n") + 1 :]), b""
    edges = np.empty(dialect.width + SPARE_EDGES, np.uint32)
    while True:
        wanted = max(len(after), _LOOK_AHEAD_BYTES)
        after += (more := stream.read(wanted))
        final = len(more) < wanted
        lines = streams.as_utf8(after + b"\n" if final else after)
        data = np.frombuffer(bytearray().join([before, lines, bytes(PADDING)]), np.uint8)
        found = certain_row_start(data, 0, len(before), len(before) + lines.rfind(b"\n") + 1, final, dialect, edges)
        if found >= 0:
            passed = after.split(b"\n")[: lines.count(b"\n", 0, found - len(before))]
            return min(line_start + sum(len(line) + 1 for line in passed), size)
        if len(after) > _MAX_LOOK_AHEAD_BYTES:
            raise OSError("its quotes never show where a row begins. If they are plain characters, pass --quoting no")
