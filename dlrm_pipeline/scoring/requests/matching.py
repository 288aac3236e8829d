"""Matching the names in a request to a model's columns and side tables. This is done once for each set of names."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlrm_pipeline.cells.parsing import MISSING_SPELLINGS
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.scoring.requests.column_readers import ColumnReader, RawRows, readers_for
from dlrm_pipeline.scoring.requests.given import Given
from dlrm_pipeline.scoring.requests.python_values import Unusual, is_pandas_null, to_keys

if TYPE_CHECKING:
    from dlrm_pipeline.features.joins.joins import ParsedTable
    from dlrm_pipeline.features.joins.side_table import SideTable


class RequestJoins:
    """A case that it does not cover raises `Unusual`, and the request is then joined as a file is."""

    def __init__(self, encoder: Encoder) -> None:
        self.schema, joins = encoder.schema, encoder.enrichers["join"]
        pairs = [{date.name, date.clock} for date in self.schema.having("time") if date.clock]
        # A table's times cannot be parsed beforehand if they need a column of the rows, or the rows need their seconds.
        needs_rows = any(len(pair & table.columns.keys()) == 1 for pair in pairs for table in joins.for_scoring)
        needs_rows |= any(self.schema.event_time in table.columns for table in joins.for_scoring)
        self.tables = None if needs_rows else [joins.parsed(table, self.schema) for table in joins.for_scoring]
        held = {name for table in joins.for_scoring for name in table.columns}
        held |= {name for pair in pairs if pair & held for name in pair}
        self.inputs = [column.name for column in self.schema.inputs if column.name in held and not column.is_computed]
        """The columns that the tables bear on."""

    def fill(self, given: Given, out: RawRows) -> None:
        if self.tables is None:
            raise Unusual
        joined: list[tuple[SideTable, np.ndarray]] = []
        for parsed in self.tables:
            if (keys := _keys_to_join(parsed.table.key, given, joined)) is not None:
                joined.append((parsed.table, parsed.table.rows(keys)))
                self._copy_rows(parsed, keys, joined[-1][1], given, out)

    def _copy_rows(self, parsed: "ParsedTable", keys: np.ndarray, rows: np.ndarray, given: Given, out: RawRows) -> None:
        if parsed.unfit[rows].any():
            raise Unusual
        own, needs_table = [], np.bool_(not all(map(given.has, parsed.columns)))
        for column in map(self.schema.column, filter(given.has, parsed.columns)):
            is_empty = given.converted(column.name, partial(_are_empty, column))
            needs_table = needs_table | is_empty
            if column.role != "clock":
                values = out.parts(self.schema, column.name)[0]
                own.append((values, values.copy(), ~is_empty))
        out.keys[parsed.slots] = parsed.keys.take(rows, 1)
        out.dense[:, parsed.dense_columns] = parsed.dense[rows]
        for target, values, is_own in own:
            np.copyto(target, values, where=is_own)
        if ((rows < 0) & (keys != 0) & needs_table).any():
            lacks = f"rows have a value of {parsed.table.key} that {parsed.table.name} lacks"
            out.notes.add(f"{lacks}, and its columns are read as missing")


def _keys_to_join(name: str, given: Given, joined: Sequence[tuple["SideTable", np.ndarray]]) -> np.ndarray | None:
    """A key column may have any role, so its keys are made anew. Earlier tables fill its empty cells."""
    keys = given.converted(name, partial(to_keys, compose_accents=True)) if given.has(name) else None
    for table, rows in joined:
        if name in table.columns:
            from_table = table.keys(name, True)[rows]
            keys = from_table if keys is None else np.where(keys == 0, from_table, keys)
    return keys


def _are_empty(column: Column, values: list[Any]) -> np.ndarray:
    return np.array([_is_empty(column, value) for value in values], bool)


def _is_empty(column: Column, value: Any) -> bool:
    """A marker of no value, or an empty list, is a value of the row's own."""
    if isinstance(value, str):
        is_plain_number = column.role == "dense" and column.form in ("raw", "clipped")
        return not value.strip() or (is_plain_number and value.strip().lower() in MISSING_SPELLINGS)
    return value is None or is_pandas_null(value) or (isinstance(value, float | np.floating) and value != value)


Names = frozenset[Hashable]


class RequestBinding(NamedTuple):
    """How to read the rows, or the context."""

    inputs: list[str]
    readers: list[tuple[ColumnReader, list[str]]]


class RequestPlan(NamedTuple):
    rows: RequestBinding
    context: RequestBinding
    overridden: list[str]
    """The inputs of the context that some rows have too."""
    clocked: list[str]
    """Dates and their times of day, where the rows have one of the two and the context has one. Each row needs both."""
    absent: list[str]
    """The columns that the request needs and lacks."""


def required_columns(encoder: Encoder) -> list[str]:
    """The columns that a request must have, since neither a side table nor a saved history gives them."""
    joined = {name for table in encoder.side_tables for name in table.columns}
    names = [one.name for one in encoder.schema.inputs if not (one.is_computed or one.name in encoder.optional_columns)]
    return [name for name in dict.fromkeys([*names, *(one.key for one in encoder.side_tables)]) if name not in joined]


def plan_request(encoder: Encoder, in_rows: Names, in_context: Names, optional: Names) -> RequestPlan:
    """All three sets hold known names alone. The `optional` columns are missing if they are absent."""
    schema, given = encoder.schema, in_rows | in_context | optional
    available = {*given, *(encoder.enrichers["join"].columns_reached(given) if encoder.side_tables else ())}
    is_complete = all(
        one.name in available or one.is_computed or one.name in encoder.optional_columns for one in schema.inputs
    )
    in_rows, in_context = (names.difference(encoder.record.ignored) for names in (in_rows, in_context))
    absent = [] if is_complete else [name for name in required_columns(encoder) if name not in available]
    pairs = [(date.name, date.clock) for date in schema.having("time") if date.clock]
    clocked = [name for pair in pairs if in_rows & {*pair} and in_context & {*pair} for name in pair]
    rows, context = (_bind(encoder, names - {*clocked}) for names in (in_rows, in_context))
    overridden = [name for name in context.inputs if name in in_rows and name in schema.array_slices]
    return RequestPlan(rows, context, overridden, clocked, absent)


def _bind(encoder: Encoder, names: Names) -> RequestBinding:
    columns = [
        one for one in encoder.schema.inputs if one.name in names and (one.array == "sparse" or not one.is_computed)
    ]
    readers = [(one, [column.name for column in one.columns]) for one in readers_for(encoder.record, columns)]
    return RequestBinding([column.name for column in columns], readers)
