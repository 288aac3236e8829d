"""A source with the columns of a side table added, as if the two had been joined in one file."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dlrm_pipeline.cells import accents, arrow
from dlrm_pipeline.cells.key_text import KeyText, KeyTextInArrow
from dlrm_pipeline.cells.parsing import NOT_A_NUMBER
from dlrm_pipeline.columns import lists
from dlrm_pipeline.columns.column import Column, Input, make_column
from dlrm_pipeline.errors import AbsentColumns, listing, suggestion, warn
from dlrm_pipeline.features.joins.side_table import SideTable
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.binding import find_column, names_by_position, spelled_as
from dlrm_pipeline.reading.conversion import mark_bad_rows
from dlrm_pipeline.reading.inputs import Opener
from dlrm_pipeline.reading.source import (
    NUMBER_REMEDY,
    SAMPLE_ROWS,
    Cells,
    FieldRequest,
    Piece,
    RowProblem,
    Source,
    WrappedSource,
    normalize_names,
)


def settle_tables(source: Source, is_first_job: bool) -> None:
    """Note what the tables add to the training rows, and warn of what looks like a mistake."""
    while isinstance(source, JoinedSource):
        table, inner = source.table, source.inner
        table.added = list(dict.fromkeys([*(() if is_first_job else table.added), *source.added]))
        if shared := [name for name in table.columns if name not in table.added]:
            warn(
                f"{inner.name} and {table.name} both have {listing(shared)}. A row's own value wins, and the table "
                "fills the empty cells. If the two mean different things, rename one."
            )
        keys = [cell for cell in inner.sample()[source.key_field] if cell]
        if keys and (source.rows_of(keys) < 0).all():
            warn(
                f"None of the first {len(keys):,} values of {table.key} is in {table.name}. The rows have such as "
                f"{keys[0][:60]!r}, and the table such as {table.key_of(0)!r}. Write them alike."
            )
        source = inner


class JoinedSource(WrappedSource):
    """Where the rows have a column of the table too, a row's own value wins, and the table fills the empty cells."""

    def __init__(self, inner: Source, table: SideTable) -> None:
        self.table = table
        if (key_field := find_column(table.key, inner.columns)) is None:
            hint = suggestion(table.key, inner.columns, lead="It has:")
            remedy = "" if inner.named else " Name its columns with --columns."
            raise AbsentColumns(
                f"{inner.name} has no column {table.key} to join {table.name} on. {hint}{remedy}", [table.key]
            )
        self.key_field = key_field
        self.added = [name for name in table.columns if find_column(name, inner.columns) is None]
        super().__init__(inner, normalize_names(inner.name, [*inner.columns, *self.added]))
        self.table_columns = {find_column(name, self.columns) or 0: name for name in table.columns}
        """By field."""
        stated = {column.name: column for column in table.parts[0].declared}
        self.declared += tuple(
            dataclasses.replace(stated[own], name=name) for name in self.added if (own := table.columns[name]) in stated
        )

    def table_of(self, column: str) -> str:
        return self.table.name if column in self.table.columns else self.inner.table_of(column)

    def joined_by(self, key: str) -> list[str]:
        names, own_key = self.inner.joined_by(key), self.columns[self.key_field]
        return names + [self.columns[field] for field in self.table_columns if own_key in (key, *names)]

    def identity(self) -> Any:
        return [self.inner.identity(), self.table.identity]

    def rows_of(self, cells: list[str]) -> np.ndarray:
        keys = accents.compose(pa.array(cells, arrow.TEXT))
        return self.table.rows(arrow.to_keys([keys], len(keys), self.decimal)[0][0])

    def sample(self, rows: int = SAMPLE_ROWS) -> list[list[str]]:
        sample = self.inner.sample(rows)
        found = self.rows_of(sample[self.key_field])
        sample += [[""] * len(found) for _ in self.added]
        for field, name in self.table_columns.items():
            if name not in self.table.unread:
                sample[field] = [
                    own or cell for own, cell in zip(sample[field], self.table.text(name, found), strict=True)
                ]
        return sample

    def choose_decimal_mark(self, number_fields: Sequence[int], dot_is_ambiguous: bool) -> None:
        super().choose_decimal_mark(number_fields, dot_is_ambiguous)
        self.table.choose_decimal_mark([self.table_columns[one] for one in number_fields if one in self.table_columns])

    def marks_of(self, field: int) -> tuple[str, bool]:
        return self.inner.marks_of(field) if field < self.width else (self.table.decimal, self.table.grouping)

    def cells(self, piece: Piece, request: FieldRequest) -> Iterator[Cells]:
        wanted = {*request.numbers, *request.keys, *request.texts} & self.table_columns.keys()
        if not wanted:
            yield from self.inner.cells(piece, request)
            return
        own = self.own_request(request)
        # A long text of the table is copied for each row that refers to it, so such blocks are kept smaller.
        text_bytes = sum(self.table.array(self.table_columns[one]).nbytes for one in request.texts if one in wanted)
        own = own._replace(
            keys=own.keys if self.key_field in own.keys else [*own.keys, self.key_field],
            cells_per_row=request.cells_per_row + text_bytes // len(self.table) // 8,
            compose_accents=request.compose_accents or not request.keys,
        )
        for cells in self.inner.cells(piece, own):
            yield self._joined(cells, own, request)

    def _joined(self, own: Cells, own_request: FieldRequest, request: FieldRequest) -> Cells:
        table, keys = self.table, own.keys[own_request.keys.index(self.key_field)]
        rows = table.rows(keys)
        cells = self.spread(own, request)
        numbers, texts, written = cells.numbers, cells.texts, list(cells.key_text)
        needs_table = np.zeros(len(rows), bool)
        for index, field, name in self._from_table(request.numbers):
            needs_table |= (empty := np.isnan(numbers[:, index]))
            values = np.where(empty, table.numbers(name)[rows], numbers[:, index])
            bad = np.isinf(values)
            mark_bad_rows(cells, bad, RowProblem(field, NOT_A_NUMBER, NUMBER_REMEDY))
            numbers[:, index] = np.where(bad, 0, values)
        for index, _, name in self._from_table(request.keys):
            needs_table |= (empty := cells.keys[index] == 0)
            np.copyto(cells.keys[index], table.keys(name, request.compose_accents)[rows], where=empty)
            written[index] = JoinedKeyText(
                written[index], table, make_column(name, "categorical"), rows, request.compose_accents
            )
        if from_table := self._from_table(request.texts):
            distinct, places = np.unique(rows, return_inverse=True)
        for index, _, name in from_table:
            # As a dictionary, each value is parsed once in a block, however many rows are joined to it.
            from_rows = pa.DictionaryArray.from_arrays(places, table.take(name, distinct))
            texts[index], empty = _filled(texts[index], from_rows)
            needs_table |= empty
        unmatched = (rows < 0) & (keys != 0) & needs_table
        unmatched[list(own.problems)] = False
        lacks = f"rows have a value of {table.key} that {table.name} lacks, and its columns are read as missing"
        cells.notes[f"{lacks}. To fill them in, --join a table that has those keys"] += int(np.count_nonzero(unmatched))
        cells.key_text = written
        cells.values = lambda row: self._values(own, rows, row)
        cells.origin = lambda row, field: self._origin(own, rows, row, field)
        return cells

    def _from_table(self, fields: Sequence[int]) -> list[tuple[int, int, str]]:
        return [(index, one, self.table_columns[one]) for index, one in enumerate(fields) if one in self.table_columns]

    def _values(self, own: Cells, rows: np.ndarray, row: int) -> list[str]:
        values = self.padded_values(own, row)
        for field, name in self.table_columns.items() if any(values) else ():
            if name not in self.table.unread:
                values[field] = values[field] or self.table.text(name, rows[row : row + 1])[0]
        return values

    def _origin(self, own: Cells, rows: np.ndarray, row: int, field: int) -> str:
        if field not in self.table_columns or rows[row] < 0 or self.padded_values(own, row)[field]:
            return own.origin(row, field) if field < self.width else ""
        return f" (from {self.table.name}, where {self.table.own_key} is {self.table.key_of(int(rows[row]))!r})"


def _filled(own: Any, from_table: Any) -> tuple[Any, np.ndarray]:
    """A column with the table's values in its empty cells, and which those are. `own` is None if the rows lack it."""
    if own is None:
        return from_table, np.ones(len(from_table), bool)
    import pyarrow.compute as pc

    text = arrow.as_text(own)
    empty = np.asarray(pc.equal(pc.utf8_trim_whitespace(text.fill_null("")), ""))
    if empty.all() or not empty.any():
        return from_table if empty.all() else own, empty
    return pc.if_else(empty, arrow.as_text(from_table), text), empty


@dataclass
class JoinedKeyText:
    """Any values that the rows have themselves, and then those of a column in some rows of the table."""

    own: KeyText | None
    table: SideTable
    column: Any

    rows: np.ndarray
    compose_accents: bool

    @cached_property
    def _parts(self) -> list[KeyText]:
        rows, name = np.unique(self.rows[self.rows >= 0]), self.column.name
        values = self.table.take(name, rows)
        if self.column.role == "categorical":
            keys = self.table.keys(name, self.compose_accents)[rows]
            found = KeyTextInArrow(
                accents.compose(values) if self.compose_accents else values, keys, self.table.decimal
            )
        else:
            found = lists.item_slots(values, self.column, self.compose_accents)[2]
        return [self.own, found] if self.own else [found]

    def keys(self) -> np.ndarray:
        return np.concatenate([part.keys() for part in self._parts])

    def spans(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        buffers, spans, first = [np.empty(0, np.uint8)], np.empty((len(chosen), 2), np.int64), 0
        for part in self._parts:
            count = len(part.keys())
            if (inside := (chosen >= first) & (chosen < first + count)).any():
                data, found = part.spans(chosen[inside] - first)
                spans[inside] = found + sum(map(len, buffers))
                buffers.append(data)
            first += count
        return np.concatenate(buffers), spans


def open_joined(
    tables: Sequence[SideTable],
    open_inputs: Opener,
    inputs: Any,
    options: ReadOptions,
    expected: Collection[str],
    known: Sequence[Column],
    ignored: Collection[str] = (),
    **keywords: Any,
) -> list[list[Source]]:
    """As `open_inputs`, with the tables' columns added. `known` holds the schema's columns, if there is one yet."""
    added = {name for table in tables for name in table.added}
    own = [column for column in known if column.name not in added]
    expected = [*expected, *(table.key for table in tables), *(column.name for column in known)]
    groups = open_inputs(inputs, options, expected, known=own, **keywords)
    for source in (source for group in groups for source in group if own and not source.named):
        _name_by_position(source, (own, known))
    if not known:
        _spell_as_in(groups[0][0], tables)
    wanted = [column for column in known if column.name not in ignored]
    return [[joined(source, tables, wanted) for source in group] for group in groups]


def _name_by_position(source: Source, layouts: Sequence[Sequence[Column]]) -> None:
    """Rows with no header come without the tables' columns, or with all of them."""
    for columns in layouts:
        names = names_by_position(columns, tuple(source.columns))
        if any(column.name in names for column in columns):
            source.columns, source.named = list(names), True
            return


def _spell_as_in(source: Source, tables: Sequence[SideTable]) -> None:
    """Names match in any case. The schema will have those of the first input, so the tables take them too."""
    names = list(source.columns)
    for table in tables:
        table.key = spelled_as(table.key, names)
        table.columns = {spelled_as(name, names): own for name, own in table.columns.items()}
        names += table.columns


def joined(source: Source, tables: Sequence[SideTable], known: Sequence[Column]) -> Source:
    needed = {column.name for column in known if isinstance(column, Input)}
    for table in tables:
        lacking = [name for name in table.columns if name in needed and find_column(name, source.columns) is None]
        # Rows that were joined elsewhere need no key.
        if lacking or not known or (table.columns and find_column(table.key, source.columns) is not None):
            source = JoinedSource(source, table)
    return source
