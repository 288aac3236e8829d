"""`RequestEncoder` gives the arrays that `RowEncoder` gives, with no set-up for a call. It reads a context once."""

import heapq
from collections.abc import Collection, Hashable, Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import AbsentColumns, PipelineError, listing, suggestion
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.formats.records import KnownColumns
from dlrm_pipeline.scoring.requests.column_readers import RawRows
from dlrm_pipeline.scoring.requests.given import Given
from dlrm_pipeline.scoring.requests.matching import RequestBinding, RequestJoins, RequestPlan, plan_request
from dlrm_pipeline.scoring.requests.python_values import Unusual, to_numbers
from dlrm_pipeline.scoring.requests.shapes import ContextRecord, Records, RequestRows
from dlrm_pipeline.scoring.requests.unusual_values import Reading, check_values, read_columns

_NO_CONTEXT, _PLAIN_OPTIONS = ContextRecord([{}]), ReadOptions()
_CLOSE_SPELLING, _MAX_COMPARED_KEYS, _MAX_KEY_LENGTH = 0.75, 100, 60


class SeveralRows(PipelineError):
    """A row of a request stands for several, which only the file reader can make of it."""


class RequestEncoder:
    """Turns rows in memory into a model's arrays. It keeps no state of a call, so threads can share it.

    Time and memory are linear in a request's size. Its caches hold known names, and a fixed count of short keys.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.schema = encoder, encoder.schema
        self._reads_raw_rows, keys = self.schema.reads_raw_rows, [table.key for table in encoder.side_tables]
        self._joins = RequestJoins(encoder) if keys else None
        self._known = KnownColumns([*(column.name for column in self.schema.columns), *keys])
        self._plain_names = frozenset(name for name in self._known.names if name.lower() not in self._known.parents)
        self._plan = lru_cache(maxsize=64)(partial(plan_request, encoder))
        wanted = [*(column.name for column in self.schema.inputs), *keys]
        self._closest = lru_cache(maxsize=1024)(
            partial(get_close_matches, possibilities=wanted, n=1, cutoff=_CLOSE_SPELLING)
        )

    def warm(self) -> None:
        """Run the loop that empty values do not reach."""
        to_numbers(["1"], "")

    def encode(
        self, table: RequestRows, context: Any, options: ReadOptions | None = None, single_values: bool = False
    ) -> tuple[Arrays, set[str]]:
        """The model's input arrays, and the notes of `RawRows`. `options` are for the file reader.

        With `single_values`, a list in a column of categories is refused. It would be read as one unseen value.
        """
        shared = _as_context(context)
        if not table.rows and not table.keys:
            return self._arrays(self._blank(0))
        known, optional = self._known, frozenset[str]()
        if others := (table.keys | shared.keys) - self._plain_names:
            optional = known.below(others)
            if optional or any(map(known.name_of, others)):
                table, shared = table.with_names_of(known), shared.with_names_of(known)
        given, unknown = Given(table, shared.records[0]), (table.keys | shared.keys) - known.names if others else others
        plan = self._plan(table.keys & known.names, shared.keys & known.names, optional)
        if plan.absent:
            for name in plan.rows.inputs if single_values else ():  # Candidates that are sent as a list come first.
                check_values(table, name, self.schema.role_of(name) == "categorical")
            raise _absent(plan.absent, given, unknown)
        if not table.rows:
            return self._arrays(self._blank(0))
        if any(one.makes_several_rows(given.written_values) for one in self.encoder.enrichers.values()):
            raise SeveralRows(f"{table.name} lists several items in one row. Send a row for each item.")
        raw = self._read_given(given, shared, plan, Reading(options or _PLAIN_OPTIONS, single_values))
        raw.notes.update(self._near_misses(given, unknown))
        for enricher in self.encoder.filling:
            notes = enricher.fill(raw.keys, raw.dense, raw.seconds, labelled=False)
            raw.notes.update(words for words, count in notes.items() if count)
        return self._arrays(raw)

    def _read_given(self, given: Given, shared: Records, plan: RequestPlan, reading: Reading) -> RawRows:
        table, raw = given.rows, self._blank(1 if shared.keys else given.rows.rows)
        if shared.keys:
            self._read(shared, plan.context, reading, of_context := raw)
            raw = raw.repeated(table.rows)
        for name in plan.overridden:  # The reader of a list fills only the slots that have an item.
            raw.parts(self.schema, name)[0].fill(0)
        self._read(table, plan.rows, reading, raw)
        for name in plan.overridden:
            for own, default in zip(raw.parts(self.schema, name), of_context.parts(self.schema, name), strict=True):
                np.copyto(own, default, where=~table.has(name))
        if plan.clocked:
            read_columns(self.encoder.record, given.as_table(plan.clocked), plan.clocked, reading, raw)
        if self._joins:
            try:
                self._joins.fill(given, raw)
            except Unusual:
                names, joins = self._joins.inputs, self.encoder.enrichers["join"]
                table = given.as_table({*names, *(one.key for one in joins.for_scoring)})
                read_columns(self.encoder.record, table, names, reading, raw, joins.joined)
        return raw

    def _near_misses(self, given: Given, unknown: Collection[Hashable]) -> Iterator[str]:
        """Notes on unknown keys that are spelled much like a column which their row lacks."""
        for key in _first_few(unknown):
            for name in self._closest(text := str(key)[:_MAX_KEY_LENGTH]):
                has_key = given.rows.has(key) | (key in given.context and name not in given.rows.keys)
                if name not in given.context and (has_key & ~given.rows.has(name)).any():
                    yield f"rows have {text!r}, which is no column of the model, in place of {name!r}"

    def _blank(self, rows: int) -> RawRows:
        dense, seconds = np.empty((rows, len(self.schema.dense)), np.float32), np.empty(rows)
        dense.fill(np.nan)
        seconds.fill(np.nan)
        return RawRows(dense, np.zeros((self.schema.slot_count, rows), np.uint64), seconds, set())

    def _read(self, table: RequestRows, binding: RequestBinding, reading: Reading, out: RawRows) -> None:
        is_usual = self._reads_raw_rows and not reading.options.decimal
        unusual = [] if is_usual else binding.inputs
        for reader, names in binding.readers if is_usual else ():
            try:
                reader.read(table.values(names), out)
            except Unusual:
                unusual += [*names, *filter(None, (getattr(column, "clock", "") for column in reader.columns))]
        if unusual:
            read_columns(self.encoder.record, table, unusual, reading, out)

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


def _first_few(keys: Collection[Hashable]) -> list[Hashable]:
    return heapq.nsmallest(_MAX_COMPARED_KEYS, keys, key=str) if keys else []


def _absent(names: list[str], given: Given, unknown: Collection[Hashable]) -> AbsentColumns:
    others = [str(key)[:_MAX_KEY_LENGTH] for key in _first_few(unknown or given.rows.keys | given.context.keys())]
    hint = suggestion(names[0], others, lead="It has:") if others else ""
    nor = ", nor has the context" if given.context else ""
    return AbsentColumns(
        f"{given.rows.name} has no column {listing(names)}{nor}. Add or rename it. {hint}".strip(), names
    )
