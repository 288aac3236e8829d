"""Matching the names in a request to a model's columns and side tables. This is done once for each set of names."""

import difflib
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dlrm_pipeline.cells.parsing import MISSING_SPELLINGS
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import AbsentColumns, listing, suggestion
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.scoring.requests.column_readers import ColumnReader, RawRows, readers_for
from dlrm_pipeline.scoring.requests.python_values import Unusual, is_pandas_null, to_keys

if TYPE_CHECKING:
    from dlrm_pipeline.features.joins.joins import ParsedTable
    from dlrm_pipeline.features.joins.side_table import SideTable

Given = Mapping[str, Callable[[], list[Any]]]
"""For each column that a request has, a function that gives a value for each row, or one for all of them."""


def side_tables(encoder: Encoder) -> Sequence["SideTable"]:
    joins = encoder.enrichers.get("join")
    return joins.tables if joins else ()


class RequestJoins:
    """A case that it does not cover raises `Unusual`, and the request is then joined as a file is."""

    def __init__(self, encoder: Encoder) -> None:
        self.schema, joins = encoder.schema, encoder.enrichers["join"]
        pairs = [{date.name, date.clock} for date in self.schema.having("time") if date.clock]
        # A table's times cannot be parsed beforehand if they need a column of the rows, or the rows need their seconds.
        needs_rows = any(len(pair & table.columns.keys()) == 1 for pair in pairs for table in joins.tables)
        needs_rows |= any(self.schema.event_time in table.columns for table in joins.tables)
        self.tables = None if needs_rows else [joins.parsed(table, self.schema) for table in joins.tables]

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
        own, needs_table = [], np.bool_(not all(name in given for name in parsed.columns))
        for column in (self.schema.column(name) for name in parsed.columns if name in given):
            is_empty = np.array([_is_empty(column, value) for value in given[column.name]()])
            needs_table = needs_table | is_empty
            if column.role != "clock":
                values = (out.keys if column.feature_names else out.dense.T)[self.schema.array_slices[column.name][1]]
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
    keys = to_keys(given[name](), compose_accents=True) if name in given else None
    for table, rows in joined:
        if name in table.columns:
            from_table = table.keys(name, True)[rows]
            keys = from_table if keys is None else np.where(keys == 0, from_table, keys)
    return keys


def _is_empty(column: Column, value: Any) -> bool:
    """A marker of no value, or an empty list, is a value of the row's own."""
    if isinstance(value, str):
        is_plain_number = column.role == "dense" and column.form in ("raw", "clipped")
        return not value.strip() or (is_plain_number and value.strip().lower() in MISSING_SPELLINGS)
    return value is None or is_pandas_null(value) or (isinstance(value, float | np.floating) and value != value)


Names = frozenset[Hashable]
_CLOSE_SPELLING, _MAX_COMPARED_KEYS = 0.75, 100


class RequestBinding(NamedTuple):
    """How to read the rows, or the context."""

    keys: dict[str, Hashable]
    """The key of each column that is taken from there: the model's inputs, and the keys of its side tables."""
    inputs: dict[str, Hashable]
    """The same, for the inputs alone."""
    readers: list[tuple[ColumnReader, list[Hashable]]]


class NearMiss(NamedTuple):
    """An unknown key that is spelled much like a column."""

    key: Hashable
    column: str
    column_key: Hashable | None
    """That of the column, if some rows have it."""


class RequestPlan(NamedTuple):
    rows: RequestBinding
    context: RequestBinding
    overridden: dict[Hashable, Hashable]
    """For each column of the context that is read with the rows, its key in the rows and its key in the context."""
    near_misses: list[NearMiss]


def required_columns(encoder: Encoder) -> list[str]:
    """The columns that a request must have, since neither a side table nor a saved history gives them."""
    joined = {name for table in side_tables(encoder) for name in table.columns}
    names = [column.name for column in encoder.schema.inputs if not column.is_computed]
    return [name for name in dict.fromkeys([*names, *(one.key for one in side_tables(encoder))]) if name not in joined]


def plan_request(
    encoder: Encoder, name: str, in_rows: Names, in_context: Names, parents: Collection[Hashable]
) -> RequestPlan:
    """`name` is for messages. A column `a.b` may be absent if `a` is among `parents`, as when that object is None."""
    schema, tables = encoder.schema, side_tables(encoder)
    wanted = [
        *(column.name for column in schema.inputs if column.array == "sparse" or not column.is_computed),
        *(table.key for table in tables),
    ]
    rows, context = _find(wanted, in_rows), _find(wanted, in_context)
    known = {*rows.values(), *context.values(), *(column.name for column in schema.columns)}
    unknown = sorted((in_rows | in_context) - known, key=str)
    given = [*rows, *context, *(column for column in wanted if column.partition(".")[0] in parents)]
    available = {*given, *(encoder.enrichers["join"].columns_reached(given) if tables else ())}
    if any(column.name not in available and not column.is_computed for column in schema.inputs):
        needed = [column for column in required_columns(encoder) if column not in available]
        others = list(map(str, unknown or given))
        hint = suggestion(needed[0], others).replace("Choose from", "It has") if others else ""
        nor = ", nor has the context" if in_context else ""
        raise AbsentColumns(f"{name} has no column {listing(needed)}{nor}. Add or rename it. {hint}".strip(), needed)
    may_be_meant = [column for column in wanted if column not in context]
    near_misses = [
        NearMiss(key, close[0], rows.get(close[0]))
        for key in unknown[:_MAX_COMPARED_KEYS]
        if (close := difflib.get_close_matches(str(key)[:200], may_be_meant, 1, _CLOSE_SPELLING))
    ]
    for pair in ({date.name, date.clock} for date in schema.having("time") if date.clock):
        if not pair.isdisjoint(rows):  # A date is read with its time of day, so each row needs both.
            rows |= {column: context[column] for column in pair if column in context and column not in rows}
    overridden = {key: context.pop(column) for column, key in rows.items() if column in context}
    return RequestPlan(_bind(encoder, rows), _bind(encoder, context), overridden, near_misses)


def _find(wanted: Iterable[str], keys: Names) -> dict[str, Hashable]:
    """The key of each wanted column that is there, matched as in a file's header."""
    ordered = sorted(keys, key=str)
    names = [str(key).strip() for key in ordered]
    return {name: ordered[place] for name in wanted if (place := find_column(name, names)) is not None}


def _bind(encoder: Encoder, keys: dict[str, Hashable]) -> RequestBinding:
    columns = [column for column in encoder.schema.inputs if column.name in keys]
    readers = [(one, [keys[column.name] for column in one.columns]) for one in readers_for(encoder.record, columns)]
    return RequestBinding(keys, {column.name: keys[column.name] for column in columns}, readers)
