"""Telling a file's format from its first bytes, and opening it with that format's code."""

import importlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from dlrm_pipeline.base.process import available_cores
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.formats import unread
from dlrm_pipeline.reading.input_file import InputFile
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.reading.text import streams
from dlrm_pipeline.reading.text.delimited import TextSource

_MAX_THREADS = 16
Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class OpenRequest:
    """What is known before a file is opened."""

    options: ReadOptions
    expected: Collection[str] = ()
    """Column names that may come."""
    known: Sequence[Column] = ()
    """The columns of the schema, if there is one yet. Formats with no fixed columns then take these."""

    @property
    def threads(self) -> int:
        return min(getattr(self.options, "threads", None) or available_cores(), _MAX_THREADS)


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Results in order. Unlike `Executor.map`, this takes only a few items ahead, so memory stays bounded."""
    with ThreadPoolExecutor(threads) as pool:
        rest = iter(items)
        while some := list(islice(rest, 4 * threads)):
            yield from pool.map(function, some)


EMPTY, DELIMITED, PARQUET = "empty", "delimited", "parquet"
_HEAD_BYTES = 1 << 16
_SNIFF_LINES = 20
_NUMBER = r"[-+]?[\d.]++(?:[eE][-+]?\d+)?"
_VALUE = rf"(?:{_NUMBER}|(?i:nan))"
_NAME = r"[A-Za-z_][^\s:|]*+"
_WEIGHTED_LABEL = rf"(?:{_NUMBER}(?::{_NUMBER}|(?:,\d++)++)?\s++)?"
_LABELS = rf"(?:{_NUMBER} +){{1,3}}"
_TAG = r"[^\s|,;]+ *"
# Each has something that text separated by pipes lacks.
_VOWPAL_WABBIT_LINES = (
    # A single bar, and a space after it.
    rf"(?:{_LABELS})?(?:'{_TAG})?\| [^|]*",
    # A bar that touches a namespace, and no label.
    rf"(?:{_LABELS}|{_NUMBER}\t|'{_TAG}|)(?:\| [^|]*)?\|[^\s|]+ +[^\s|].*",
    # A label and a tag.
    rf"{_LABELS}{_TAG}\|[^\s|]* +[^\s|].*",
    # A feature with a value.
    rf"(?:{_TAG})?\|[^\s|]* (?:[^\t]* )?[A-Za-z_][^\s|:=,;]*(?::{_NUMBER}|=[^\s|]+)(?:[ |].*)?",
)

# Any other format is the name of a file in this package, which is imported only when a file needs it.
_BY_BYTES = {rb"PAR1": PARQUET, rb"ARROW1\0\0|\xff\xff\xff\xff...\0": "arrow_ipc"}
_BY_LINES = {
    r'\{\s*(?:".*|\})': "json_lines",
    rf"{_WEIGHTED_LABEL}(?:\d++:\d++:{_VALUE}\s*+)++|{_NUMBER}(?: ++(?:{_NAME}|\d++):[^\s:|]++:{_VALUE})++": "libffm",
    rf"{_WEIGHTED_LABEL}(?:qid:\S+\s+)?(?:\d++:{_VALUE}\s*+)++(?:#.*)?|{_NUMBER}(?: ++{_NAME}:{_VALUE})++": "libsvm",
    "|".join(_VOWPAL_WABBIT_LINES): "vowpal_wabbit",
}


class Detected(NamedTuple):
    file: InputFile
    """For a zip archive, the file inside it."""
    format: str


def detect(file: InputFile, options: ReadOptions) -> Detected:
    unpacked = streams.TextFile.decompressed(file)
    head = unpacked.head(_HEAD_BYTES)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")) and not unpacked.compression and file.random_access:
        from dlrm_pipeline.reading.formats.zip_archive import only_table

        return detect(only_table(file), options)
    for pattern, name in _BY_BYTES.items():
        if not unpacked.compression and re.match(pattern, head, re.DOTALL):
            return Detected(file, name)
    unread.check_bytes(file.name, head[:1024])
    head = streams.TextFile.of(file, options.encoding).head(_HEAD_BYTES)
    text = head.decode("utf-8-sig", "replace").lstrip()  # Its last character may be cut.
    if not text and len(head) < _HEAD_BYTES:
        return Detected(file, EMPTY)
    if options.delimiter:
        return Detected(file, DELIMITED)
    unread.check_text(file.name, text)
    return Detected(file, _format_of_lines(text, whole=len(head) < _HEAD_BYTES))


def _format_of_lines(text: str, whole: bool) -> str:
    """A format is taken if it fits the first line and most others, so that one bad line is reported as such."""
    if not any(mark in text for mark in "{:|"):
        return DELIMITED
    if not whole:
        text = text.rpartition("\n" if "\n" in text else " ")[0] or text
    lines = [line.strip() for line in text.split("\n", 50 * _SNIFF_LINES)[: 50 * _SNIFF_LINES]]
    # A label alone is a row with no features, and says nothing of the format.
    lines = [line for line in lines if line and line[0] != "#" and not re.fullmatch(r"[-+]?[01]", line)]
    lines = lines[:_SNIFF_LINES]
    for pattern, name in _BY_LINES.items():
        fitting = sum(re.fullmatch(pattern, line) is not None for line in lines)
        if lines and 2 * fitting >= len(lines) + (re.fullmatch(pattern, lines[0]) is None):
            return name
    return DELIMITED


def open_files(files: Sequence[Detected], request: OpenRequest, threads: int = 1) -> list[Source]:
    """A source for each file. Those of one format are opened together, so that they can agree on their columns."""

    def open_one(name: str, file: InputFile) -> Source:
        if name == PARQUET:
            from dlrm_pipeline.reading.parquet import ParquetSource

            return ParquetSource(file, request.options)
        return TextSource(file, request.options, request.expected)

    def open_format(name: str) -> list[Source]:
        own = [found.file for found in files if found.format == name]
        if name in (EMPTY, DELIMITED, PARQUET):
            return list(map_in_threads(partial(open_one, name), own, threads))
        return importlib.import_module(f"{__package__}.{name}").open_files(own, request)

    sources = {name: iter(open_format(name)) for name in sorted({found.format for found in files})}
    return [next(sources[found.format]) for found in files]
