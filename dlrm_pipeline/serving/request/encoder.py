"""`RequestEncoder` gives the arrays that `RowEncoder` gives, in microseconds, and reads a context only once."""

import difflib
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import AbsentColumns, PipelineError, listing, suggestion
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.serving.request.fallback import read_as_a_file
from dlrm_pipeline.serving.request.readers import ColumnReader, RawRows, readers_for
from dlrm_pipeline.serving.request.tables import ContextRecord, Records, Table
from dlrm_pipeline.serving.request.values import Unusual, to_keys, to_numbers

Names = frozenset[Hashable]
_NO_NAMES: Names = frozenset()
_DEFAULT_OPTIONS = ReadOptions()
_CLOSE_SPELLING, _MAX_COMPARED_KEYS = 0.75, 100


class Binding(NamedTuple):
    """How to read one table."""

    keys: dict[str, Hashable]
    """The table's key for each of the model's columns that is taken from it."""
    readers: list[tuple[ColumnReader, list[Hashable]]]


class Plan(NamedTuple):
    """How to read rows and a context that have certain names."""

    rows: Binding
    context: Binding
    overridden: dict[Hashable, Hashable]
    """For each column that both have, its key in the rows and its key in the context."""
    near_misses: list[tuple[Hashable, str, Hashable | None]]
    """Each unknown key that is spelled much like a column, that column, and its key in the rows if they have it."""


class RequestEncoder:
    """It holds no state of a call, so threads can share it."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.schema = encoder, encoder.schema
        self._parents = {column.name.partition(".")[0] for column in self.schema.inputs if "." in column.name}
        self._optional = {column.name for column in self.schema.inputs if column.per}
        self.required_columns = tuple(one.name for one in self.schema.inputs if one.name not in self._optional)
        self._plan = lru_cache(maxsize=64)(self._make_plan)

    def encode(
        self, table: Table, context: Mapping[str, Any] | None, options: ReadOptions | None = None
    ) -> tuple[Arrays, set[str]]:
        """The model's input arrays, and any warnings. With `options`, the file reader reads every column."""
        shared: Any = self._context(context)
        parents = _NO_NAMES
        if self._parents and (parents := frozenset(self._parents & {*table.keys, *(shared.keys if shared else ())})):
            table, shared = table.flattened(), shared and shared.flattened()
        if not table.rows and not table.keys:
            return self._arrays(self._blank(0)), set()
        plan = self._plan(table.keys, shared.keys if shared else _NO_NAMES, parents, table.name)
        if shared is None:
            raw = self._blank(table.rows)
        else:
            first = self._read(shared, plan.context, options, self._blank(1))
            raw = first.repeated(table.rows)
            if plan.overridden and isinstance(table, Records):
                table = table.with_defaults({key: shared.records[0][its] for key, its in plan.overridden.items()})
        if table.rows:
            self._read(table, plan.rows, options, raw)
        for key, column, column_key in plan.near_misses:
            if table.has_row_with(key, column_key) or (shared and column_key is None and key in shared.keys):
                raw.notes.add(f"rows have {key!r}, which is no column of the model, in place of {column!r}")
        return self._arrays(raw), raw.notes

    def warm(self) -> None:
        """Run the loops that empty values do not reach."""
        to_numbers(["1"], "")
        to_keys(["1"], False)

    def _context(self, context: Any) -> Records | None:
        if context is not None and not isinstance(context, Mapping):
            if not (hasattr(context, "to_dict") and getattr(context, "ndim", None) == 1):
                raise PipelineError(f"The context must be a dict of column values, not a {type(context).__name__}.")
            context = context.to_dict()  # A row of a DataFrame.
        return ContextRecord([context]) if context else None

    def _blank(self, rows: int) -> RawRows:
        dense, seconds = np.empty((rows, len(self.schema.dense)), np.float32), np.empty(rows)
        dense.fill(np.nan)
        seconds.fill(np.nan)
        return RawRows(dense, np.zeros((self.schema.slot_count, rows), np.uint64), seconds, set())

    def _read(self, table: Table, binding: Binding, options: ReadOptions | None, out: RawRows) -> RawRows:
        unusual = dict(binding.keys) if options or not self.schema.reads_raw_rows else {}
        for reader, keys in () if unusual else binding.readers:
            try:
                reader.read(table.values(keys), out)
            except Unusual:
                names = [name for column in reader.columns for name in (column.name, column.clock) if name]
                unusual |= {name: binding.keys[name] for name in names}
        if unusual:
            read_as_a_file(self.encoder.record, table, unusual, options or _DEFAULT_OPTIONS, out)
        return out

    def _arrays(self, raw: RawRows) -> Arrays:
        if self.schema.history_time:
            notes = self.encoder.histories.fill(raw.keys, raw.seconds, labelled=False)
            raw.notes.update(words for words, count in notes.items() if count)
        return {"dense": raw.dense, "sparse": self.encoder.ids(raw.keys)}

    def _make_plan(self, in_rows: Names, in_context: Names, parents: Names, name: str) -> Plan:
        rows, context = self._find(in_rows), self._find(in_context)
        found = rows | context
        known = {*rows.values(), *context.values(), *(column.name for column in self.schema.columns)}
        unknown = sorted((in_rows | in_context) - known, key=str)
        absent = [column.name for column in self.schema.inputs if column.name not in found]
        if needed := [one for one in absent if one not in self._optional and one.partition(".")[0] not in parents]:
            hint = suggestion(needed[0], map(str, unknown or found)).replace("Choose from", "It has")
            where = f"{name} has no column {listing(needed)}" + (", nor has the context" if in_context else "")
            raise AbsentColumns(f"{where}. Add or rename it. {hint if unknown or found else ''}".strip(), needed)
        may_be_meant = [*rows, *absent]
        near_misses = [
            (key, close[0], rows.get(close[0]))
            for key in unknown[:_MAX_COMPARED_KEYS]
            if (close := difflib.get_close_matches(str(key)[:200], may_be_meant, 1, _CLOSE_SPELLING))
        ]
        overridden = {key: context.pop(column) for column, key in rows.items() if column in context}
        return Plan(self._bind(rows), self._bind(context), overridden, near_misses)

    def _find(self, keys: Names) -> dict[str, Hashable]:
        """The key of each input column that is there, matched as in a file's header."""
        ordered = sorted(keys, key=str)
        names = [str(key).strip() for key in ordered]
        places = {column.name: find_column(column.name, names) for column in self.schema.inputs}
        return {name: ordered[place] for name, place in places.items() if place is not None}

    def _bind(self, keys: dict[str, Hashable]) -> Binding:
        readers = readers_for(self.encoder.record, list(map(self.schema.column, keys)))
        return Binding(keys, [(reader, [keys[column.name] for column in reader.columns]) for reader in readers])
