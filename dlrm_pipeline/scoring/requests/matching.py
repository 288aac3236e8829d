"""Matching the names in a request to a model's columns. This is done once for each set of names."""

import difflib
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.errors import AbsentColumns, listing, suggestion
from dlrm_pipeline.reading.binding import find_column
from dlrm_pipeline.scoring.requests.column_readers import ColumnReader, readers_for
from dlrm_pipeline.scoring.requests.side_tables import side_tables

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
    wanted = [*(column.name for column in schema.inputs), *(table.key for table in tables)]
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
