"""`RequestEncoder` gives the arrays that `RowEncoder` gives, with no set-up for a call. It reads a context once."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dlrm_pipeline.base.arrays import Arrays
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import PipelineError
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.serving.request import fallback
from dlrm_pipeline.serving.request.joins import Given, RequestJoins
from dlrm_pipeline.serving.request.plan import Binding, Plan, make_plan
from dlrm_pipeline.serving.request.readers import RawRows
from dlrm_pipeline.serving.request.tables import ContextRecord, Records, Table
from dlrm_pipeline.serving.request.values import Unusual, to_numbers

_NO_CONTEXT = ContextRecord([{}])


class RequestEncoder:
    """It holds no state of a call, so threads can share it."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.schema = encoder, encoder.schema
        self._reads_raw_rows = self.schema.reads_raw_rows
        self._joins = RequestJoins(encoder) if encoder.joins or self.schema.history_time else None
        self._parents = frozenset(one.name.partition(".")[0] for one in self.schema.columns if "." in one.name)
        self._plan = lru_cache(maxsize=64)(partial(make_plan, encoder))

    def warm(self) -> None:
        """Run the loop that empty values do not reach."""
        to_numbers(["1"], "")

    def encode(self, table: Table, context: Any, options: ReadOptions | None = None) -> tuple[Arrays, set[str]]:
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
            return fallback.encode_joined(self.encoder, _given(table, shared, plan), table.rows, options), raw.notes
        return self._arrays(raw)

    def _blank(self, rows: int) -> RawRows:
        dense, seconds = np.empty((rows, len(self.schema.dense)), np.float32), np.empty(rows)
        dense.fill(np.nan)
        seconds.fill(np.nan)
        return RawRows(dense, np.zeros((self.schema.slot_count, rows), np.uint64), seconds, set())

    def _read(self, table: Table, binding: Binding, options: ReadOptions | None, out: RawRows) -> None:
        is_usual = self._reads_raw_rows and not (options and options.decimal)
        unusual = {} if is_usual else binding.inputs
        for reader, keys in binding.readers if is_usual else ():
            try:
                reader.read(table.values(keys), out)
            except Unusual:
                names = [name for column in reader.columns for name in (column.name, column.clock) if name]
                unusual |= {name: binding.keys[name] for name in names if name in binding.keys}
        if unusual:
            fallback.read_columns(self.encoder.record, table, unusual, options, out)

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


def _given(table: Table, shared: Table, plan: Plan) -> Given:
    parts = (table, plan.rows), (shared, plan.context)
    return {name: partial(part.values, [key]) for part, binding in parts for name, key in binding.keys.items()}
