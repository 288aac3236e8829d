"""Recognising and undoing a file's compression. A file may be several compressed streams, end to end."""

import io
import lzma
import re
from typing import Any

from dlrm_pipeline.base.deflate import gzip, zlib

ERRORS: tuple[Any, ...] = (EOFError, lzma.LZMAError, zlib.error)
# pzstd begins with a skippable frame, which has a magic number of its own.
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ",
}
_READ_BYTES = 1 << 16


def detect(first_bytes: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, first_bytes)), None)


def decompressed(raw: Any, compression: str) -> Any:
    if compression == "gzip":
        return gzip.open(raw)
    if compression == "xz":
        return io.BufferedReader(_XzStreams(raw))
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, compression))


class _XzStreams(io.RawIOBase):
    """`lzma.LZMAFile` takes the padding that may follow a stream for the end of the file."""

    def __init__(self, raw: Any) -> None:
        self.raw, self.decompressor = raw, lzma.LZMADecompressor(lzma.FORMAT_XZ)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text:
            data = b""
            if self.decompressor.eof:
                if not (data := self._after_padding()):
                    return 0
                self.decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ)
            elif self.decompressor.needs_input and not (data := self.raw.read(_READ_BYTES)):
                raise EOFError("the compressed data ends early")
            text = self.decompressor.decompress(data, len(buffer))
        buffer[: len(text)] = text
        return len(text)

    def _after_padding(self) -> bytes:
        data = self.decompressor.unused_data.lstrip(b"\0")
        while not data and (more := self.raw.read(_READ_BYTES)):
            data = more.lstrip(b"\0")
        return data
