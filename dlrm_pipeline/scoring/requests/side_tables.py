"""Side tables in a request. The join of files has parsed each table once, so a row needs a lookup and a copy."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlrm_pipeline.cells.parsing import MISSING_SPELLINGS
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.scoring.requests.column_readers import RawRows
from dlrm_pipeline.scoring.requests.python_values import Unusual, is_pandas_null, to_keys

if TYPE_CHECKING:
    from dlrm_pipeline.features.joins.parsed_table import ParsedTable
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
            if (keys := _keys_to_join(parsed.key, given, joined)) is not None:
                joined.append((parsed.table, parsed.rows(keys)))
                self._copy_rows(parsed, keys, joined[-1][1], given, out)

    def _copy_rows(self, parsed: "ParsedTable", keys: np.ndarray, rows: np.ndarray, given: Given, out: RawRows) -> None:
        if parsed.unfit[rows].any():
            raise Unusual
        own, needs_table = [], np.bool_(not all(name in given for name in parsed.columns))
        for column in (self.schema.column(name) for name in parsed.columns if name in given):
            is_empty = np.array([_is_empty(column, value) for value in given[column.name]()])
            needs_table = needs_table | is_empty
            if column.role != "clock":
                values = (out.keys if column.feature_names else out.dense.T)[self.schema.places[column.name][1]]
                own.append((values, values.copy(), ~is_empty))
        out.keys[parsed.slots] = parsed.keys.take(rows, 1)
        out.dense[:, parsed.dense_columns] = parsed.dense[rows]
        for target, values, is_own in own:
            np.copyto(target, values, where=is_own)
        if ((rows < 0) & (keys != 0) & needs_table).any():
            lacks = f"rows have a value of {parsed.key} that {parsed.table.name} lacks"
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
