"""For each role, a reader of the values that requests usually hold. Any other value raises `Unusual`."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.compiled import kernel
from dlrm_pipeline.encoding.encoder import EncoderRecord
from dlrm_pipeline.reading import peers
from dlrm_pipeline.reading.values import markers, times
from dlrm_pipeline.schema import Column, Schema
from dlrm_pipeline.serving.request import values as parse
from dlrm_pipeline.serving.request.values import Unusual


class RawRows(NamedTuple):
    """Rows that are parsed but not yet encoded, as in a `RowBlock`."""

    dense: np.ndarray
    """float32 [rows, N]"""
    keys: np.ndarray
    """uint64 [S, rows]"""
    seconds: np.ndarray
    """float64 [rows]: the time by which histories are looked up."""
    notes: set[str]
    """Warnings, each of which completes a sentence that begins with "Some"."""

    def repeated(self, rows: int) -> "RawRows":
        return RawRows(self.dense.repeat(rows, 0), self.keys.repeat(rows, 1), self.seconds.repeat(rows), self.notes)


def slots_of(schema: Schema, column: Column) -> slice:
    """Where a column's own values go: in the columns of `dense`, or else in the rows of the keys."""
    if column.role in ("dense", "vector"):
        return (schema.arrays["dense"].columns or {})[column.name]
    names = column.feature_names if column.role == "time" else (column.name,)
    places = schema.arrays["sparse"].columns or {}
    return slice(places[names[0]].start, places[names[-1]].stop)


class ColumnReader(ABC):
    def __init__(self, record: EncoderRecord, columns: Sequence[Column]) -> None:
        self.record, self.columns, self.column = record, columns, columns[0]
        self.slots = slots_of(record.schema, self.column)
        self.starts = np.array([slots_of(record.schema, column).start for column in columns])

    @abstractmethod
    def read(self, values: list[Any], out: RawRows) -> None:
        """`values` are those of the reader's columns, one column after another."""


class Numbers(ColumnReader):
    """Any count of numeric columns."""

    def __init__(self, record: EncoderRecord, columns: Sequence[Column]) -> None:
        super().__init__(record, columns)
        point_may_group = record.decimal_comma or any(column.form == "amount-comma" for column in columns)
        self._unusual_marks = ",." if point_may_group else ","
        self._adjusted = [
            (start, markers.numbers_of(column.missing), column.form == "clipped")
            for start, column in zip(self.starts, columns, strict=True)
            if column.missing or column.form == "clipped"
        ]

    def read(self, values: list[Any], out: RawRows) -> None:
        parse.store_numbers(parse.to_numbers(values, self._unusual_marks), self.starts, out.dense)
        for start, missing, is_clipped in self._adjusted:
            numbers = out.dense[:, start]
            numbers[(numbers[:, None] == missing).any(1)] = np.nan
            if is_clipped:
                np.fmax(numbers, 0, out=numbers)


class Categories(ColumnReader):
    """Any count of categorical columns."""

    def __init__(self, record: EncoderRecord, columns: Sequence[Column]) -> None:
        super().__init__(record, columns)
        self._adjusted = [(index, one) for index, one in enumerate(columns) if one.missing or one.form == "hex"]

    def read(self, values: list[Any], out: RawRows) -> None:
        keys = parse.to_keys(values, self.record.composed_accents).reshape(len(self.columns), -1)
        for index, column in self._adjusted:
            keys[index, (keys[index, :, None] == markers.keys_of(column.missing)).any(1)] = 0
            if column.form == "hex":
                keys[index] = peers.hex_keys(keys[index], column.modulo)
        out.keys[self.starts] = keys


class Vector(ColumnReader):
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


class Items(ColumnReader):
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
        return bool(self.column.missing) and parse.to_keys([text], False)[0] in markers.keys_of(self.column.missing)

    def read(self, values: list[Any], out: RawRows) -> None:
        column, lists = self.column, list(map(self._items, values))
        keys = parse.to_keys(list(chain.from_iterable(lists)), self.record.composed_accents)
        if column.missing:
            keys[(keys[:, None] == markers.keys_of(column.missing)).any(1)] = 0
        lengths = np.array(list(map(len, lists)), np.int64)
        if _keep_items(keys, lengths, column.last, out.keys[self.slots]) and column.role != "history":
            cells, items = ("texts", "words") if column.role == "text" else ("lists", "items")
            end = "last" if column.last else "first"
            out.notes.add(
                f"{cells} in column {column.name} are longer than {column.max_length}, and keep their {end} {items}"
            )


class Time(ColumnReader):
    """A datetime, an ISO text, or a number in the form `epoch`."""

    _ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[-+]\d\d:[0-5]\d)?)?", re.ASCII)
    _START = datetime(1970, 1, 1, tzinfo=UTC)

    def read(self, values: list[Any], out: RawRows) -> None:
        if self.column.missing or self.column.clock:
            raise Unusual
        if self.column.form == "epoch" and not any(isinstance(value, datetime) for value in values):
            seconds = times.epoch_seconds(parse.to_numbers(values, ","))
        else:
            seconds = np.array(list(map(self._seconds, values)))
        if np.isinf(seconds).any():
            raise Unusual
        if self.column.name == self.record.schema.history_time:
            out.seconds[:] = seconds
        out.keys[self.slots] = times.hour_and_weekday(seconds)[: len(self.column.feature_names)]

    def _seconds(self, value: Any) -> float:
        if value is None or value == "" if isinstance(value, str | None) else parse.is_pandas_null(value):
            return np.nan
        if isinstance(value, str) and self.column.form != "epoch" and self._ISO.fullmatch(value):
            try:
                value = datetime.fromisoformat(value)
            except ValueError as error:
                raise Unusual from error
        if not isinstance(value, datetime):
            raise Unusual
        return float(((value if value.tzinfo else value.replace(tzinfo=UTC)) - self._START).total_seconds() // 1)


def readers_for(record: EncoderRecord, columns: Sequence[Column]) -> list[ColumnReader]:
    """All numbers share one reader, as do all categories. A column of the role clock is read with its date."""
    together: dict[str, Callable[..., ColumnReader]] = {"dense": Numbers, "categorical": Categories}
    alone: dict[str, Callable[..., ColumnReader]] = {
        "vector": Vector,
        "list": Items,
        "history": Items,
        "text": Items,
        "time": Time,
    }
    groups = {role: [column for column in columns if column.role == role] for role in together}
    readers = [together[role](record, group) for role, group in groups.items() if group]
    return readers + [alone[column.role](record, [column]) for column in columns if column.role in alone]
