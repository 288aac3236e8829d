"""How a text file is laid out, detected from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading import naming
from dlrm_pipeline.reading.source import check_width, normalize_names
from dlrm_pipeline.reading.text.scanner import MAX_LINE_BYTES

DELIMITERS = {"tab": "\t", "semicolon": ";", "comma": ",", "pipe": "|"}
_SNIFF_ROWS = 100
_MAX_TITLE_ROWS = 20
csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))


class Record(NamedTuple):
    cells: list[str]
    last_line: int


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoting: bool
    columns: list[str]
    named: bool
    notes: list[str]
    skipped_lines: int
    """Lines before the first row: the title and the header."""


def records(text: str, delimiter: str, quoting: bool) -> Iterator[Record]:
    """The rows of some text that are not blank, split by Python's csv module."""
    reader = csv.reader(
        io.StringIO(text.replace("\r", ""), newline="\n"),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
    )
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield Record(cells, reader.line_num)


def detect_layout(name: str, head: str, options: ReadOptions, expected: Collection[str]) -> Layout:
    delimiter = DELIMITERS[options.delimiter] if options.delimiter else _detect_delimiter(head)
    quoting = options.quoting == "yes" if options.quoting else delimiter != "\t" or _quotes_tab_cells(head)
    found = list(islice(records(head, delimiter, quoting), _SNIFF_ROWS))
    if not found:
        raise PipelineError(f"{name}, line 1: the file is empty. Give a file with rows, or leave it out.")
    rows = [record.cells for record in found]
    check_width(name, len(rows[0]))
    position = _header_position(rows, options.header, expected)
    header = None if position is None else rows[position]
    body = rows if position is None else rows[position + 1 :]
    if header is not None and body and not naming.is_positional(header):
        columns, named = _with_row_names(header, body), True
    elif body and (criteo := naming.criteo_names(body)):
        columns, named = criteo, True
    else:
        columns = header or [f"column_{number + 1}" for number in range(_usual_width(body))]
        named = not naming.is_positional(columns) and header is not None
    notes = (
        [f"{name}: passed over {found[position - 1].last_line} line(s) of title above the header."] if position else []
    )
    if header and not options.header and naming.could_be_a_row(header, body):
        notes.append(
            f"{name}: the first line, {','.join(header)}, is taken as a header. If it is a row, pass --header no."
        )
    skipped_lines = 0 if position is None else found[position].last_line
    return Layout(delimiter, quoting, normalize_names(name, columns), named, notes, skipped_lines)


_QUOTED_TAB_CELL = re.compile(r'(?:^|\t)"(?:[^"\n]|"")*"(?=\t|\r?$)', re.MULTILINE)


def _quotes_tab_cells(head: str) -> bool:
    """In tab-separated text a quote is usually just a character. Nearly every one that opens a cell must close it."""
    opened = head.count('\t"') + head.count('\n"') + head.startswith('"')
    return opened > 0 and len(_QUOTED_TAB_CELL.findall(head)) > 0.9 * opened


def _usual_width(rows: naming.TextRows) -> int:
    """The commonest field count; of equally common ones, the first."""
    return Counter(len(row) for row in rows).most_common(1)[0][0]


def _with_row_names(header: list[str], body: naming.TextRows) -> list[str]:
    """R writes row names with no name above them."""
    has_row_names = len(body) > 2 and all(
        len(row) == len(header) + 1 and row[0] == str(number) for number, row in enumerate(body, 1)
    )
    return ["", *header] if has_row_names else header


def _detect_delimiter(head: str) -> str:
    def fit(delimiter: str) -> tuple[float, bool]:
        rows = [record.cells for record in islice(records(head, delimiter, True), _SNIFF_ROWS)]
        split = [row for row in rows if len(row) > 1]
        if not split:
            return 0.0, False
        # Tabs are hardly ever part of a value, and stripped rows differ in their count of them.
        agreeing = [row for row in split if delimiter == "\t" or len(row) == _usual_width(split)]
        return len(agreeing) / len(rows), len(rows[0]) > 1

    return max((delimiter for delimiter in DELIMITERS.values() if delimiter in head), key=fit, default=",")


def _header_position(rows: naming.TextRows, choice: str | None, expected: Collection[str]) -> int | None:
    """Which row is the header. Rows above it are a title; with no header, no row is passed over."""
    if choice == "no":
        return None
    width = _usual_width(rows[-max(len(rows) // 2, 1) :])
    for position, row in enumerate(rows[:_MAX_TITLE_ROWS]):
        filled = sum(map(bool, row))
        if filled > width // 2 or len(row) > width or position == len(rows) - 1:
            if choice == "yes" or naming.is_header(row, rows[position + 1 :], expected):
                return position
            break
    first_is_header = len(rows[0]) > 1 and naming.is_header(rows[0], rows[1:], expected)
    return 0 if choice == "yes" or first_is_header else None
