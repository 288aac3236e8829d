"""A text file as a stream of UTF-8 lines, whatever its compression, encoding and line ends."""

import codecs
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dlrm_pipeline.base.deflate import gzip, zlib
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.reading.input_file import InputFile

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


READ_ERRORS: tuple[type[Exception], ...] = (OSError, UnicodeError, *ERRORS)
DAMAGE_REMEDY = "If the file is truncated or damaged, copy it again."


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("dlrm-windows-1252", _as_windows_1252)


def decode(data: bytes) -> str:
    """UTF-8, with any other byte read as Windows-1252: the first accent may come late in a file."""
    return data.decode("utf-8", "dlrm-windows-1252")


def as_utf8(data: bytes) -> bytes:
    return data if data.isascii() else decode(data).encode()


class _Recoded(io.RawIOBase):
    def __init__(self, raw: Any, encoding: str) -> None:
        self.text = io.TextIOWrapper(raw, encoding, "dlrm-windows-1252" if encoding == "utf-8" else "strict")
        self.pending = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.pending = self.pending or self.text.read(1 << 16).encode()
        count = min(len(buffer), len(self.pending))
        buffer[:count], self.pending = self.pending[:count], self.pending[count:]
        return count


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    compression: str | None = None
    encoding: str | None = None
    """Set where the bytes must be decoded before lines can be found."""

    @classmethod
    def decompressed(cls, file: InputFile) -> "TextFile":
        """Open a file with its compression detected. Its bytes may be anything."""
        return cls(file, detect(cls(file).head(8)))

    @classmethod
    def detect(cls, file: InputFile) -> "TextFile":
        unpacked = cls.decompressed(file)
        return cls(file, unpacked.compression, _encoding(file.name, unpacked.head(1 << 16)))

    @property
    def seekable(self) -> bool:
        return self.file.random_access and self.compression is None and self.encoding is None

    def head(self, size: int) -> bytes:
        return self.head_and_fraction(size)[0]

    def head_and_fraction(self, size: int) -> tuple[bytes, float]:
        """The first bytes of text, and the share of the file that holds them."""
        with self._open() as (raw, stream):
            return bytes(stream.read(size)), max(raw.tell(), 1) / max(self.file.size, 1)

    @contextmanager
    def open(self) -> Iterator[Any]:
        with self._open() as (_, stream):
            yield stream

    @contextmanager
    def _open(self) -> Iterator[tuple[Any, Any]]:
        try:
            with self.file.open() as raw:
                stream = decompressed(raw, self.compression) if self.compression else raw
                stream = _Recoded(stream, self.encoding) if self.encoding else stream
                yield raw, stream if hasattr(stream, "peek") else io.BufferedReader(stream)
        except READ_ERRORS as error:
            raise PipelineError(f"Cannot read {self.file.name}: {error}. {DAMAGE_REMEDY}") from error


def _encoding(name: str, head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 > 2 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    # Exports of fixed width pad values with NULs, so one after the first line is not enough.
    if b"\0" in head[:256] and re.search(rb"\A[^\n]*\0|[\x02-\x08\x0e-\x1a]", head[:256]):
        raise PipelineError(
            f"{name} is not text, nor a format that is known. docs/reference/inputs.md lists what can be read."
        )
    return "utf-8" if b"\r" in head and b"\n" not in head else None
