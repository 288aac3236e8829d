"""`RequestEncoder` gives the arrays that `RowEncoder` gives, with no set-up for a call. It reads a context once."""

import re
import reprlib
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows
from dlrm_pipeline.columns.schema import schema_of_inputs
from dlrm_pipeline.encoding.encoder import Encoder, EncoderRecord
from dlrm_pipeline.encoding.row_encoder import RowEncoder
from dlrm_pipeline.errors import AbsentColumns, BadValue, PipelineError
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.arrow_sources import MemorySource
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.reading.source import Piece, is_valid_unicode
from dlrm_pipeline.scoring.requests.column_readers import RawRows
from dlrm_pipeline.scoring.requests.matching import (
    Given,
    RequestBinding,
    RequestJoins,
    RequestPlan,
    plan_request,
    side_tables,
)
from dlrm_pipeline.scoring.requests.python_values import Unusual, to_numbers
from dlrm_pipeline.scoring.requests.shapes import ContextRecord, Records, RequestRows

_NO_CONTEXT = ContextRecord([{}])


class RequestEncoder:
    """Turns rows in memory into a model's arrays. It keeps no state of a call, so threads can share it."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.schema = encoder, encoder.schema
        self._reads_raw_rows = self.schema.reads_raw_rows
        self._joins = RequestJoins(encoder) if side_tables(encoder) else None
        self._parents = frozenset(one.name.partition(".")[0] for one in self.schema.columns if "." in one.name)
        self._plan = lru_cache(maxsize=64)(partial(plan_request, encoder))

    def warm(self) -> None:
        """Run the loop that empty values do not reach."""
        to_numbers(["1"], "")

    def encode(self, table: RequestRows, context: Any, options: ReadOptions | None = None) -> tuple[Arrays, set[str]]:
        """The model's input arrays, and the notes of `RawRows`. `options` are for the file reader."""
        shared = _as_context(context)
        if not table.rows and not table.keys:
            return self._arrays(self._blank(0))
        if parents := self._parents and self._parents & (table.keys | shared.keys):
            table, shared = table.flattened(), shared.flattened()
        plan = self._plan(table.name, table.keys, shared.keys, parents)
        if plan.overridden:
            table = table.with_defaults({key: shared.records[0][its] for key, its in plan.overridden.items()})
        if not table.rows:
            return self._arrays(self._blank(0))
        raw = self._blank(1 if shared.keys else table.rows)
        if shared.keys:
            self._read(shared, plan.context, options, raw)
            raw = raw.repeated(table.rows)
        self._read(table, plan.rows, options, raw)
        for key, column, column_key in plan.near_misses:
            if table.has_row_with(key, column_key) or (column_key is None and key in shared.keys):
                raw.notes.add(f"rows have {str(key)[:60]!r}, which is no column of the model, in place of {column!r}")
        try:
            if self._joins:
                self._joins.fill(_given(table, shared, plan), raw)
        except Unusual:
            return encode_joined(self.encoder, _given(table, shared, plan), table.rows, options), raw.notes
        for enricher in self.encoder.enrichers.values():
            notes = enricher.fill(raw.keys, raw.dense, raw.seconds, labelled=False)
            raw.notes.update(words for words, count in notes.items() if count)
        return self._arrays(raw)

    def _blank(self, rows: int) -> RawRows:
        dense, seconds = np.empty((rows, len(self.schema.dense)), np.float32), np.empty(rows)
        dense.fill(np.nan)
        seconds.fill(np.nan)
        return RawRows(dense, np.zeros((self.schema.slot_count, rows), np.uint64), seconds, set())

    def _read(self, table: RequestRows, binding: RequestBinding, options: ReadOptions | None, out: RawRows) -> None:
        is_usual = self._reads_raw_rows and not (options and options.decimal)
        unusual = {} if is_usual else binding.inputs
        for reader, keys in binding.readers if is_usual else ():
            try:
                reader.read(table.values(keys), out)
            except Unusual:
                names = [
                    name for column in reader.columns for name in (column.name, getattr(column, "clock", "")) if name
                ]
                unusual |= {name: binding.keys[name] for name in names if name in binding.keys}
        if unusual:
            read_columns(self.encoder.record, table, unusual, options, out)

    def _arrays(self, raw: RawRows) -> tuple[Arrays, set[str]]:
        return {"dense": raw.dense, "sparse": self.encoder.ids(raw.keys)}, raw.notes


def _as_context(context: Any) -> Records:
    if context is None:
        return _NO_CONTEXT
    if isinstance(context, dict | Mapping):
        return ContextRecord([context])
    if hasattr(context, "to_dict") and getattr(context, "ndim", None) == 1:  # A row of a DataFrame.
        return ContextRecord([context.to_dict()])
    raise PipelineError(f"The context must be a dict from columns to values, not a {type(context).__name__}.")


def _given(table: RequestRows, shared: RequestRows, plan: RequestPlan) -> Given:
    parts = (table, plan.rows), (shared, plan.context)
    return {name: partial(part.values, [key]) for part, binding in parts for name, key in binding.keys.items()}


# Whoever sends a request cannot preprocess again.
_REMEDY_BY_FLAG = re.compile(r"(?<=\. Correct it), or (pass|name it with) --[^']*$")


class _TableSource(MemorySource):
    def __init__(self, table: RequestRows, keys: Mapping[str, Hashable], options: ReadOptions) -> None:
        self.table = table
        super().__init__(table.name, [(name, table.column(key)) for name, key in keys.items()], table.rows, options)
        self.named = True

    def place(self, piece: Piece, row: int) -> str:
        return self.table.place(piece[0] + row)


_schema_of = lru_cache(maxsize=256)(schema_of_inputs)


def read_columns(
    record: EncoderRecord, table: RequestRows, keys: Mapping[str, Hashable], options: ReadOptions | None, out: RawRows
) -> None:
    """`keys` gives the table's key for each column to read."""
    if alone := [
        name for name in keys if (clock := getattr(record.schema.column(name), "clock", "")) and clock not in keys
    ]:
        raise AbsentColumns(f"{table.name} has the date {alone[0]} without its time of day. Add that column.", alone)
    for name, key in keys.items():
        _check_values(table, name, table.values([key]))
    schema, start = _schema_of(tuple(map(record.schema.column, keys))), 0
    source = _TableSource(table, keys, options or ReadOptions())
    reader = Reader(source, ColumnRequest(schema, False, (), record.decimal_comma, record.composed_accents))
    reader.time_column = record.schema.event_time if record.schema.event_time in keys else None
    try:
        blocks = list(reader.read((0, table.rows)))
    except BadValue as error:
        raise BadValue(_REMEDY_BY_FLAG.sub(".", str(error)), error.column) from None
    for block in blocks:
        rows, start = slice(start, start + len(block)), start + len(block)
        for name, (array, slots) in schema.array_slices.items():
            first = record.schema.array_slices[name][1].start
            target = slice(first, first + slots.stop - slots.start)
            if array == "dense":
                out.dense[rows, target] = block.arrays["dense"][:, slots]
            else:
                out.keys[target, rows] = block.keys[slots]
        if block.seconds is not None:
            out.seconds[rows] = block.seconds
        out.notes.update(words for words, count in block.notes.items() if count)


def encode_joined(
    encoder: Encoder, columns: Mapping[str, Callable[[], list[Any]]], rows: int, options: ReadOptions | None
) -> Arrays:
    """Encode whole rows, side tables included. A column may have a single value for all rows."""
    values = [own * rows if len(own) < rows else own for own in (get() for get in columns.values())]
    records, reader = (
        [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)],
        RowEncoder(encoder, False),
    )
    return concatenate_rows([block.arrays for block in reader.read(records, options or ReadOptions())])


def _check_values(table: RequestRows, name: str, values: list[Any]) -> None:
    """The file reader would name only the column of these, or would read them as text."""
    for row, value in enumerate(values):
        for item in value if isinstance(value, list | tuple | set) else (value,):
            if isinstance(item, Mapping):
                problem = "holds an object, where the model takes a value. Give the value itself"
            elif isinstance(item, str) and not item.isascii() and not is_valid_unicode(item):
                problem = "is not valid Unicode. Decode the data with the right encoding, or with errors='replace'"
            elif isinstance(item, int) and item.bit_length() > 4096:
                raise BadValue(f"{table.place(row)}, column {name}: the number is far too large. Correct it.", name)
            else:
                continue
            raise BadValue(f"{table.place(row)}, column {name}: {reprlib.repr(value)} {problem}.", name)
