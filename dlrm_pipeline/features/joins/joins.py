"""All the side tables of a job or of an encoder. Each is parsed once, so that joining a row is a lookup and a copy."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dlrm_pipeline.cells import arrow
from dlrm_pipeline.columns.column import Column
from dlrm_pipeline.columns.schema import Schema, schema_of_inputs
from dlrm_pipeline.encoding.encoder import Encoder, Enricher
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.features.joins.joined_source import JoinedSource, joined, open_joined, settle_tables
from dlrm_pipeline.features.joins.opening import open_tables
from dlrm_pipeline.features.joins.side_table import SideTable, read_table, save_table
from dlrm_pipeline.options.preprocessing import PreprocessOptions, ReadOptions
from dlrm_pipeline.preprocessing.chunks import Chunk
from dlrm_pipeline.preprocessing.feature import PreprocessingFeature, Work
from dlrm_pipeline.reading.arrow_sources import MemorySource
from dlrm_pipeline.reading.binding import ColumnRequest, bind_columns
from dlrm_pipeline.reading.conversion import Conversion
from dlrm_pipeline.reading.inputs import Opener
from dlrm_pipeline.reading.source import Source
from dlrm_pipeline.storage.encoder_files import encoder_file


@dataclass(frozen=True)
class ParsedTable:
    """Each array has an entry for each of the table's rows, and a last one for a key that the table lacks."""

    table: SideTable
    columns: tuple[str, ...]
    """The inputs of the model that the table holds."""
    keys: np.ndarray
    """uint64 [slots, rows + 1]"""
    slots: np.ndarray
    """Their places among the schema's slots."""
    dense: np.ndarray
    """float32 [rows + 1, dense columns]"""
    dense_columns: np.ndarray
    """Their places in the schema's `dense`."""
    unfit: np.ndarray
    """bool [rows + 1]: whether a row has a value that cannot be read, which is an error in a row joined to it."""


def parse_table(table: SideTable, schema: Schema, compose_accents: bool) -> ParsedTable:
    """The table is joined to its own keys, and read as any rows are."""
    columns = [column for column in schema.inputs if column.name in table.columns and not column.is_computed]
    if not columns:
        rows, nowhere = len(table) + 1, np.empty(0, np.int64)
        keys, dense = np.empty((0, rows), np.uint64), np.empty((rows, 0), np.float32)
        return ParsedTable(table, (), keys, nowhere, dense, nowhere, np.zeros(rows, bool))
    own = schema_of_inputs(columns)
    own_keys = pa.concat_arrays([table.key_text, pa.nulls(1, table.key_text.type)])
    source = JoinedSource(MemorySource(table.name, [(table.key, own_keys)], len(own_keys), ReadOptions()), table)
    wanted = ColumnRequest(own, labelled=False, compose_accents=compose_accents)
    binding = bind_columns(wanted, tuple(source.columns), True)
    source.choose_decimal_mark(binding.number_fields, False)
    keys, dense = np.empty((own.slot_count, len(own_keys)), np.uint64), np.empty((len(own_keys), len(own.dense)), "f4")
    unfit, start = np.zeros(len(own_keys), bool), 0
    for cells in source.cells((0, len(own_keys)), binding.request):
        conversion, block = Conversion(cells, source, wanted, binding), slice(start, start + len(cells.numbers))
        dense[block], keys[:, block] = conversion.dense(), conversion.keys()
        unfit[block][list(cells.problems)] = True
        start = block.stop
    starts = {feature.name: feature.start for feature in schema.features}
    slots = [starts[feature.name] + slot for feature in own.features for slot in range(feature.length)]
    places = {name: place for place, name in enumerate(schema.dense)}
    dense_columns = np.array([places[name] for name in own.dense], np.int64)
    names = tuple(column.name for column in columns)
    return ParsedTable(table, names, keys, np.array(slots, np.int64), dense, dense_columns, unfit)


_SAVED_FILE = re.compile(r"join-\d+\.parquet")


class Joins(Enricher):
    """Side tables, in the order that they are joined, and the schema that they are read by."""

    name = "join"

    def __init__(
        self, tables: Sequence[SideTable], schema: Schema, compose_accents: bool, ignored: Collection[str] = ()
    ) -> None:
        """`ignored` holds the inputs that the model does not read."""
        self.tables, self.schema, self.compose_accents, self.ignored = tables, schema, compose_accents, ignored
        self.for_scoring: list[SideTable] = []
        self._scored = {one.name for one in schema.inputs}.difference(ignored)
        for table in reversed(tables):
            if self._scored & table.columns.keys():
                self.for_scoring.insert(0, table)
                self._scored.add(table.key)

    @classmethod
    def saved(cls, encoder: Encoder, earlier: Mapping[str, Any]) -> Self:
        tables, ignored = [], {column.name for column in encoder.schema.having("ignore")}
        for number in range(sum(bool(_SAVED_FILE.fullmatch(name)) for name in encoder.files.names)):
            with encoder.files.reading(f"join-{number}.parquet") as path:
                tables.append(read_table(path, ignored))
        return cls(tables, encoder.schema, encoder.record.composed_accents, encoder.record.ignored)

    def with_options(self, options: ReadOptions, keep: Collection[str], earlier: Mapping[str, Any]) -> "Joins":
        """With the tables of --join in place of those that they replace."""
        tables = open_tables(options, self.tables, self.schema.columns)
        used = self._used_columns(tables, keep)
        if idle := [table for table in tables if table not in self.tables and not used & table.columns.keys()]:
            raise PipelineError(
                f"{idle[0].name} has none of the columns that the model reads, only {listing(idle[0].columns)}. "
                "Check its header, or leave out that --join."
            )
        return Joins(tables, self.schema, self.compose_accents, self.ignored)

    def wrapper(self, labelled: bool) -> Opener:
        return partial(open_joined, self.tables, ignored=self.ignored)

    def joined(self, source: Source, known: Sequence[Column]) -> Source:
        return joined(source, self.for_scoring, known)

    def _used_columns(self, tables: Sequence[SideTable], keep: Collection[str]) -> set[str]:
        names = {column.name for column in self.schema.columns if column.role != "ignore"}
        return names | {*keep, *(table.key for table in tables)}

    def parsed(self, table: SideTable, schema: Schema) -> ParsedTable:
        parsed: ParsedTable = table.cached(schema, partial(parse_table, table, schema, self.compose_accents))
        return parsed

    def follow(self, column: str, keys: np.ndarray, table: SideTable) -> np.ndarray:
        """The rows of a table that some keys of a column lead to, directly or through other tables."""
        if table.key != column:
            earlier = self.table_with(table.key)
            keys = earlier.keys(table.key, True)[self.follow(column, keys, earlier)]
        return table.rows(keys)

    def table_with(self, column: str) -> SideTable:
        return next(table for table in self.tables if column in table.columns)

    def columns_reached(self, keys: Collection[str]) -> set[str]:
        """The columns that the tables add to rows which have these ones."""
        reached: set[str] = set()
        for table in self.tables:
            if table.key in keys or table.key in reached:
                reached |= table.columns.keys()
        return reached

    def check_in_place_of(self, old: "Joins", rows: Sequence[Mapping[str, Any]]) -> None:
        """A table's keys may all be new, as in a day's news, if callers already ask for them."""
        for table in self.for_scoring:
            same_key = (one for one in old.for_scoring if one.key == table.key)
            before = next((one for one in same_key if one.columns.keys() & table.columns.keys()), None)
            unfit = np.flatnonzero(self.parsed(table, self.schema).unfit)
            if len(unfit) > (np.count_nonzero(old.parsed(before, old.schema).unfit) if before else 0):
                raise PipelineError(
                    f"{len(unfit):,} rows of {table.name} have a value that cannot be read, as where {table.own_key} "
                    f"is {table.key_of(int(unfit[0]))!r}. Correct them."
                )
            if before and not table.cached(("shares keys", before.token), partial(table.has_any, before.key_text)):
                asked = [value for row in rows if isinstance(value := row.get(table.key), str | int)]
                if not table.has_any(arrow.from_values(asked)):
                    raise PipelineError(
                        f"{table.name} has none of the keys of the table in use, or of the latest request. It has such "
                        f"as {table.key_of(0)!r}, and the other such as {before.key_of(0)!r}. Write them alike."
                    )

    def save(self, path_of: Callable[[str], Path], keep: Collection[str]) -> None:
        """Write the columns that are used. Others, such as names and addresses, do not travel with the model."""
        used = self._used_columns(self.tables, keep)
        for number, table in enumerate(self.tables):
            save_table(table, used, path_of(f"join-{number}.parquet"))

    def save_for_scoring(self, path_of: Callable[[str], Path]) -> bool:
        """Kept columns and outcomes may be private, and an export is handed on."""
        for number, table in enumerate(self.tables):
            save_table(table, self._scored, path_of(f"join-{number}.parquet"), table in self.for_scoring)
        return True


class JoinPreprocessing(PreprocessingFeature):
    def __init__(self, options: PreprocessOptions, earlier: Encoder | None, known: Sequence[Column]) -> None:
        super().__init__(options, earlier, known)
        saved = earlier.enrichers.get(Joins.name) if earlier else None
        self.tables = open_tables(options, saved.tables if saved else (), known, options.ignore)
        self.wrapper, self._has_opened = self._open, False

    def _open(self, *arguments: Any, **keywords: Any) -> list[list[Source]]:
        groups = open_joined(self.tables, *arguments, **keywords)
        if not self._has_opened:
            settle_tables(groups[0][0], is_first_job=not self.earlier)
        self._has_opened = True
        return groups

    def start(self, wanted: ColumnRequest, features: Sequence[PreprocessingFeature]) -> None:
        self.joins = Joins(self.tables, wanted.schema, wanted.compose_accents)

    def build(self, chunks: list[Chunk], work: Work) -> list[Chunk]:
        self.joins.save(partial(encoder_file, work.out), self.options.keep)
        return chunks
