"""For each role, a reader of the values that requests usually hold. Any other value raises `Unusual`."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.cells.numbers import keys_of
from dlrm_pipeline.columns.column import Column, Input
from dlrm_pipeline.columns.schema import Schema
from dlrm_pipeline.columns.time import epoch_seconds, hour_and_weekday, likely_epoch_seconds, takes_epoch
from dlrm_pipeline.encoding.encoder import EncoderRecord
from dlrm_pipeline.jit.compiling import kernel
from dlrm_pipeline.scoring.requests import python_values as parse
from dlrm_pipeline.scoring.requests.python_values import Unusual


class RawRows(NamedTuple):
    """Rows that are parsed but not yet encoded, as in a `RowBlock`."""

    dense: np.ndarray
    """float32 [rows, N]"""
    keys: np.ndarray
    """uint64 [S, rows]"""
    seconds: np.ndarray
    """float64 [rows]: the time by which histories and counters are looked up."""
    notes: set[str]
    """Warnings, each of which completes a sentence that begins with "Some"."""

    def parts(self, schema: Schema, name: str) -> list[np.ndarray]:
        """Views of all that an input gives, each with the rows along its last axis."""
        array, slots = schema.array_slices[name]
        return [(self.dense.T if array == "dense" else self.keys)[slots], *[self.seconds] * (name == schema.event_time)]

    def repeated(self, rows: int) -> "RawRows":
        return RawRows(self.dense.repeat(rows, 0), self.keys.repeat(rows, 1), self.seconds.repeat(rows), self.notes)


class ColumnReader:
    def __init__(self, record: EncoderRecord, columns: Sequence[Any]) -> None:
        self.record, self.columns, self.column = record, columns, columns[0]
        self.slots = record.schema.array_slices[self.column.name][1]
        self.starts = np.array([record.schema.array_slices[column.name][1].start for column in columns])
        self._adjusted = [(index, one) for index, one in enumerate(columns) if one.settings()]

    def read(self, values: list[Any], out: RawRows) -> None:
        """`values` are those of the reader's columns, one column after another."""
        raise Unusual


class NumberReader(ColumnReader):
    """Any count of numeric columns."""

    def __init__(self, record: EncoderRecord, columns: Sequence[Column]) -> None:
        super().__init__(record, columns)
        point_may_group = record.decimal_comma or any(column.form == "amount-comma" for column in columns)
        self._unusual_marks = ",." if point_may_group else ","

    def read(self, values: list[Any], out: RawRows) -> None:
        parse.store_numbers(parse.to_numbers(values, self._unusual_marks), self.starts, out.dense)
        for index, column in self._adjusted:
            column.adjust(out.dense[:, self.starts[index]])


class CategoryReader(ColumnReader):
    """Any count of categorical columns."""

    def read(self, values: list[Any], out: RawRows) -> None:
        keys = parse.to_keys(values, self.record.composed_accents).reshape(len(self.columns), -1)
        for index, column in self._adjusted:
            column.adjust(keys[index])
        out.keys[self.starts] = keys


class VectorReader(ColumnReader):
    def read(self, values: list[Any], out: RawRows) -> None:
        empty = [None] * self.column.width
        rows = [empty if one is None else one.tolist() if isinstance(one, np.ndarray) else one for one in values]
        if not all(type(row) in (list, tuple) and len(row) == len(empty) for row in rows):
            raise Unusual
        numbers = list(chain.from_iterable(rows))
        if not set(map(type, numbers)) <= parse.NUMBER_TYPES:
            raise Unusual
        by_column = parse.to_numbers(numbers, "").reshape(len(rows), -1).T.ravel()
        parse.store_numbers(by_column, np.arange(self.slots.start, self.slots.stop), out.dense)


@kernel
def _keep_items(keys: np.ndarray, lengths: np.ndarray, last: bool, out: np.ndarray) -> bool:
    """Fill `out` [L, rows] with each row's first or last keys, other than 0. Returns whether any row has more."""
    start, any_longer = 0, False
    for row in range(len(lengths)):
        stop, filled = start + lengths[row], 0
        for item in range(start, stop):
            filled += keys[item] != 0
        any_longer |= filled > len(out)
        slot = min(len(out) - filled, 0) if last else 0
        for item in range(start, stop):
            if keys[item] and 0 <= slot < len(out):
                out[slot, row] = keys[item]
            slot += keys[item] != 0
        start = stop
    return any_longer


class ListReader(ColumnReader):
    """A list or history, given as a sequence or as text with separators, or a text in ASCII."""

    _QUOTE_OR_BRACKET, _WORD = re.compile(r"""[\[{('"]"""), re.compile("[a-z0-9]+")

    def __init__(self, record: EncoderRecord, columns: Sequence[Column]) -> None:
        super().__init__(record, columns)
        self._separator = re.compile("[|,;^]" if self.column.form == "auto" else re.escape(self.column.form))
        self._items: Callable[[Any], Sequence[Any]] = self._words if self.column.role == "text" else self._list

    def _list(self, value: Any) -> Sequence[Any]:
        if isinstance(value, list | tuple):
            return value
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iuUO":
            return list(value.tolist())
        (text,) = parse.as_texts([value])
        if self._QUOTE_OR_BRACKET.search(text):
            raise Unusual
        return () if self._is_marker(text) else self._separator.split(text.strip())

    def _words(self, value: Any) -> Sequence[str]:
        (text,) = parse.as_texts([value])
        if not text.isascii():
            raise Unusual
        return () if self._is_marker(text) else self._WORD.findall(text.lower())

    def _is_marker(self, text: str) -> bool:
        return bool(self.column.missing) and parse.to_keys([text], False)[0] in keys_of(self.column.missing)

    def read(self, values: list[Any], out: RawRows) -> None:
        column, lists = self.column, list(map(self._items, values))
        keys = parse.to_keys(list(chain.from_iterable(lists)), self.record.composed_accents)
        if column.missing:
            keys[(keys[:, None] == keys_of(column.missing)).any(1)] = 0
        lengths = np.array(list(map(len, lists)), np.int64)
        slots = out.keys[self.slots][: column.max_length]
        if _keep_items(keys, lengths, column.last, slots) and column.role != "history":
            out.notes.add(column.cutting_note)


class TimeReader(ColumnReader):
    """A datetime, an ISO text, or a count from 1970."""

    _ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:[0-5]\d)?)?", re.ASCII)
    _START = datetime(1970, 1, 1, tzinfo=UTC)

    def read(self, values: list[Any], out: RawRows) -> None:
        if self.column.missing or self.column.clock:
            raise Unusual
        if self.column.form == "epoch" and not any(isinstance(value, datetime) for value in values):
            seconds = epoch_seconds(parse.to_numbers(values, ","))
        elif takes_epoch(self.column.form) and type(values[0]) in (int, float):
            seconds = likely_epoch_seconds(parse.to_numbers(values, ","))
        else:
            seconds = np.array(list(map(self._seconds, values)))
        if np.isinf(seconds).any():
            raise Unusual
        if self.column.name == self.record.schema.event_time:
            out.seconds[:] = seconds
        out.keys[self.slots] = hour_and_weekday(seconds)[: len(self.column.feature_names)]

    def _seconds(self, value: Any) -> float:
        if value is None or value == "" if isinstance(value, str | None) else parse.is_pandas_null(value):
            return np.nan
        if isinstance(value, str) and self.column.form != "epoch" and self._ISO.fullmatch(value):
            try:
                value = datetime.fromisoformat(value)
            except ValueError as error:
                raise Unusual from error
        if not isinstance(value, datetime) or (self.column.zoned and not value.tzinfo):
            raise Unusual
        return float(((value if value.tzinfo else value.replace(tzinfo=UTC)) - self._START).total_seconds() // 1)


# A role that has no reader here is read as a file's column is, which is slower and gives the same.
_SHARED_READERS: dict[str, type[ColumnReader]] = {"dense": NumberReader, "categorical": CategoryReader}
_OWN_READERS: dict[str, type[ColumnReader]] = {
    "position": NumberReader,
    "vector": VectorReader,
    "list": ListReader,
    "history": ListReader,
    "text": ListReader,
    "time": TimeReader,
}


def readers_for(record: EncoderRecord, columns: Sequence[Input]) -> list[ColumnReader]:
    """All numbers share one reader, as do all categories. A column of the role clock is read with its date."""
    groups = {role: [column for column in columns if column.role == role] for role in _SHARED_READERS}
    readers = [_SHARED_READERS[role](record, group) for role, group in groups.items() if group]
    others = [column for column in columns if column.array and column.role not in groups]
    return readers + [_OWN_READERS.get(column.role, ColumnReader)(record, [column]) for column in others]
