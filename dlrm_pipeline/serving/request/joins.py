"""Side tables and saved histories, filled into a request's rows from their ids."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dlrm_pipeline.encoding.encoder import Encoder
from dlrm_pipeline.reading.values.cells import MISSING_SPELLINGS
from dlrm_pipeline.schema import Column
from dlrm_pipeline.serving.request.readers import RawRows, slots_of
from dlrm_pipeline.serving.request.values import Unusual, is_pandas_null, to_keys

if TYPE_CHECKING:
    from dlrm_pipeline.encoding.joins.parsed import ParsedTable
    from dlrm_pipeline.encoding.joins.table import SideTable

Given = Mapping[str, Callable[[], list[Any]]]
"""For each column that a request has, a function that gives a value for each row, or one for all of them."""


def reachable(tables: Sequence["SideTable"], given: Collection[str]) -> set[str]:
    """The columns that are given, and those that the tables add to them."""
    names = set(given)
    for table in tables:
        names |= table.columns.keys() if table.key in names else set()
    return names


class RequestJoins:
    """What `JoinedSource` does for files. A case that it does not cover raises `Unusual`."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.schema, self.joins = encoder, encoder.schema, encoder.joins
        self.tables = self.joins.lookups() if self.joins else []
        if any(self.schema.history_time in table.columns for table in self.tables or ()):
            self.tables = None

    def fill(self, given: Given, out: RawRows) -> None:
        if self.tables is None:
            raise Unusual
        joined: list[tuple[SideTable, np.ndarray]] = []
        for parsed in self.tables:
            if (keys := _keys_to_join(parsed.key, given, joined)) is not None:
                joined.append((parsed.table, parsed.rows(keys)))
                self._copy_rows(parsed, keys, joined[-1][1], given, out)
        if self.schema.history_time:
            notes = self.encoder.histories.fill(out.keys, out.seconds, labelled=False)
            out.notes.update(words for words, count in notes.items() if count)
        if any(history.attributes for history in self.schema.histories):
            self._fill_attributes(out.keys)

    def _copy_rows(self, parsed: "ParsedTable", keys: np.ndarray, rows: np.ndarray, given: Given, out: RawRows) -> None:
        if parsed.unfit[rows].any():
            raise Unusual
        own, needs_table = [], np.bool_(not all(name in given for name in parsed.columns))
        for column in (self.schema.column(name) for name in parsed.columns if name in given):
            is_empty = np.array([_is_empty(column, value) for value in given[column.name]()])
            needs_table = needs_table | is_empty
            if column.role != "clock":
                values = (out.keys if column.feature_names else out.dense.T)[slots_of(self.schema, column)]
                own.append((values, values.copy(), ~is_empty))
        out.keys[parsed.slots] = parsed.keys.take(rows, 1)
        out.dense[:, parsed.dense_columns] = parsed.dense[rows]
        for target, values, is_own in own:
            np.copyto(target, values, where=is_own)
        if ((rows < 0) & (keys != 0) & needs_table).any():
            lacks = f"rows have a value of {parsed.key} that {parsed.table.name} lacks"
            out.notes.add(f"{lacks}, and its columns are read as missing")

    def _fill_attributes(self, keys: np.ndarray) -> None:
        """Once, if all rows have the same histories."""
        items = [keys[history.items.slots] for history in self.schema.histories]
        if keys.shape[1] == 1 or any((own != own[:, :1]).any() for own in items):
            self.joins.fill_histories(keys)
            return
        self.joins.fill_histories(first := keys[:, :1].copy())
        for feature in (feature for history in self.schema.histories for feature, _ in history.attributes):
            keys[feature.slots] = first[feature.slots]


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
