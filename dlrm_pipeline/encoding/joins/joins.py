"""All the side tables of a job or of an encoder. Without any, nothing here imports Arrow."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.schema import Column, Feature, Schema

if TYPE_CHECKING:
    from dlrm_pipeline.encoding.joins.parsed import ParsedTable
    from dlrm_pipeline.encoding.joins.table import SideTable
    from dlrm_pipeline.reading.values.written import WrittenValues

_SAVED_FILE = re.compile(r"join-\d+\.parquet")


def attributes_of(key: str, tables: Sequence["SideTable"]) -> list[str]:
    """The columns that follow from a key, through one table or several."""
    names: list[str] = []
    for table in tables:
        names += list(table.columns) if table.key == key or table.key in names else []
    return names


class Joins:
    """Side tables, in the order that they are joined, and the schema that they are read by."""

    def __init__(self, tables: Sequence["SideTable"], schema: Schema, compose_accents: bool) -> None:
        self.tables, self.schema, self.compose_accents = tables, schema, compose_accents
        for history in schema.having("history"):
            if lacking := [name for name in history.attributes if name not in attributes_of(history.item, tables)]:
                raise PipelineError(
                    f"The items of the history {history.name} bring along {listing(lacking)}, which no table that is "
                    f"joined on {history.item} has. Pass --join FILE:{history.item}."
                )

    @classmethod
    def saved(
        cls,
        files: Collection[str],
        reading: Callable[[str], AbstractContextManager[Path]],
        schema: Schema,
        compose_accents: bool,
    ) -> "Joins":
        """The tables among the files of an encoder."""
        tables, ignored = [], {column.name for column in schema.having("ignore")}
        for number in range(sum(bool(_SAVED_FILE.fullmatch(name)) for name in files)):
            from dlrm_pipeline.encoding.joins.saving import read_table

            with reading(f"join-{number}.parquet") as path:
                tables.append(read_table(path, ignored))
        return cls(tables, schema, compose_accents)

    def __bool__(self) -> bool:
        return bool(self.tables)

    def replaced(self, options: ReadOptions, keep: Collection[str] = ()) -> "Joins":
        """With the tables of --join. `keep` holds further columns that they may be there for."""
        from dlrm_pipeline.encoding.joins.opening import open_tables

        tables = open_tables(options, self.tables, self.schema.columns)
        used = self._used_columns(tables, keep)
        if idle := [table for table in tables if table not in self.tables and not used & table.columns.keys()]:
            raise PipelineError(
                f"{idle[0].name} has none of the columns that the model reads, only {listing(idle[0].columns)}. "
                "Check its header, or leave out that --join."
            )
        return Joins(tables, self.schema, self.compose_accents)

    def _used_columns(self, tables: Sequence["SideTable"], keep: Collection[str]) -> set[str]:
        names = {column.name for column in self.schema.columns if column.role != "ignore"}
        return names | {*keep, *(table.key for table in tables)}

    def lookups(self) -> list["ParsedTable"] | None:
        """None in the one case where a table cannot be read on its own: it has a date, or its time of day, alone."""
        for date in self.schema.having("time"):
            if date.clock and any((date.name in one.columns) != (date.clock in one.columns) for one in self.tables):
                return None
        return [self._parsed(table, self.schema) for table in self.tables]

    def _parsed(self, table: "SideTable", schema: Schema) -> "ParsedTable":
        from dlrm_pipeline.encoding.joins.parsed import parse_table

        parsed: ParsedTable = table.cached(schema, partial(parse_table, table, schema, self.compose_accents))
        return parsed

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_attributes"}

    @cached_property
    def _attributes(self) -> list[tuple[Feature, Feature, "SideTable", np.ndarray]]:
        """For each attribute of a history: the items, the feature, its table, and keys [slots of an item, rows + 1]."""
        found = []
        for history in self.schema.histories:
            for feature, candidate in history.attributes:
                table = next(table for table in self.tables if candidate.name in table.columns)
                alone = Schema((self.schema.column(candidate.name), Column("", "label")))
                keys = self._parsed(table, alone).keys[: feature.length // history.items.length]
                found.append((history.items, feature, table, keys))
        return found

    def fill_histories(self, keys: np.ndarray) -> dict[str, "WrittenValues"]:
        """Fill in the attributes of the items of each history, in uint64 keys [S, rows]. Returns their text."""
        if not self._attributes:
            return {}
        from dlrm_pipeline.encoding.joins.written import JoinedValues

        written: dict[str, WrittenValues] = {}
        rows: dict[tuple[str, SideTable], np.ndarray] = {}
        for items, feature, table, attributes in self._attributes:
            if (items.name, table) not in rows:
                found = self._rows(table, items.vocabulary, keys[items.slots].ravel())
                rows[items.name, table] = found.reshape(items.length, -1)
            for slot, values in enumerate(attributes):
                keys[feature.start + slot : feature.slots.stop : len(attributes)] = values[rows[items.name, table]]
            column = self.schema.column(feature.vocabulary)
            written[feature.name] = JoinedValues(None, table, column, rows[items.name, table], self.compose_accents)
        return written

    def _rows(self, table: "SideTable", column: str, keys: np.ndarray) -> np.ndarray:
        """The rows of a table that some keys of a column lead to."""
        if table.key != column:
            earlier = next(earlier for earlier in self.tables if table.key in earlier.columns)
            keys = earlier.keys(table.key, True)[self._rows(earlier, column, keys)]
        return table.rows(keys)

    def save(self, path_of: Callable[[str], Path], keep: Collection[str]) -> None:
        """Write the columns that are used. Others, such as names and addresses, do not travel with the model."""
        used = self._used_columns(self.tables, keep)
        for number, table in enumerate(self.tables):
            from dlrm_pipeline.encoding.joins.saving import save_table

            save_table(table, used, path_of(f"join-{number}.parquet"))
