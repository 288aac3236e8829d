"""Columns with unusual values, read as a file's are. This is also what words the error for a bad value."""

import dataclasses
import re
import reprlib
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any

from dlrm_pipeline.base.arrays import Arrays, concatenate_rows
from dlrm_pipeline.encoding.encoder import Encoder, EncoderRecord
from dlrm_pipeline.encoding.rows import RowEncoder
from dlrm_pipeline.errors import AbsentColumns, BadValue
from dlrm_pipeline.options.data import ReadOptions
from dlrm_pipeline.reading.binding import ColumnRequest
from dlrm_pipeline.reading.reader import Reader
from dlrm_pipeline.reading.source import Piece, is_valid_unicode
from dlrm_pipeline.reading.tables import MemorySource
from dlrm_pipeline.schema import Column, Schema
from dlrm_pipeline.serving.request.readers import RawRows, slots_of
from dlrm_pipeline.serving.request.tables import Table

# Whoever sends a request cannot preprocess again.
_REMEDY_BY_FLAG = re.compile(r"(?<=\. Correct it), or (pass|name it with) --[^']*$")


class _TableSource(MemorySource):
    def __init__(self, table: Table, keys: Mapping[str, Hashable], options: ReadOptions) -> None:
        self.table = table
        super().__init__(table.name, [(name, table.column(key)) for name, key in keys.items()], table.rows, options)
        self.named = True

    def place(self, piece: Piece, row: int) -> str:
        return self.table.place(piece[0] + row)


@lru_cache(maxsize=256)
def _schema_of(columns: tuple[Column, ...]) -> Schema:
    """A schema of these columns alone. A history is read as the list that it is written as."""
    label = Column("_" * (1 + max(len(column.name) for column in columns)), "label")
    return Schema((label, *(_as_list(column) if column.role == "history" else column for column in columns)))


def _as_list(history: Column) -> Column:
    settings = {name: getattr(history, name) for name in ("form", "max_length", "missing", "last", "brackets")}
    return dataclasses.replace(Column(history.name, "list"), **settings)


def read_columns(
    record: EncoderRecord, table: Table, keys: Mapping[str, Hashable], options: ReadOptions | None, out: RawRows
) -> None:
    """`keys` gives the table's key for each column to read."""
    if alone := [name for name in keys if (clock := record.schema.column(name).clock) and clock not in keys]:
        raise AbsentColumns(f"{table.name} has the date {alone[0]} without its time of day. Add that column.", alone)
    for name, key in keys.items():
        _check_values(table, name, table.values([key]))
    schema, start = _schema_of(tuple(map(record.schema.column, keys))), 0
    source = _TableSource(table, keys, options or ReadOptions())
    reader = Reader(source, ColumnRequest(schema, False, (), record.decimal_comma, record.composed_accents))
    reader.time_column = record.schema.history_time if record.schema.history_time in keys else None
    histories = tuple(f"lists in column {column.name} are longer" for column in record.schema.having("history"))
    try:
        blocks = list(reader.read((0, table.rows)))
    except BadValue as error:
        raise BadValue(_REMEDY_BY_FLAG.sub(".", str(error)), error.column) from None
    for block in blocks:
        rows, start = slice(start, start + len(block)), start + len(block)
        for column in schema.having("dense", "vector"):
            out.dense[rows, slots_of(record.schema, column)] = block.arrays["dense"][:, slots_of(schema, column)]
        for column in (column for column in schema.inputs if column.feature_names):
            out.keys[slots_of(record.schema, column), rows] = block.keys[slots_of(schema, column)]
        if block.seconds is not None:
            out.seconds[rows] = block.seconds
        out.notes.update(words for words, count in block.notes.items() if count and not words.startswith(histories))


def encode_joined(
    encoder: Encoder, columns: Mapping[str, Callable[[], list[Any]]], rows: int, options: ReadOptions | None
) -> Arrays:
    """Encode whole rows, side tables included. A column may have a single value for all rows."""
    values = [own * rows if len(own) < rows else own for own in (get() for get in columns.values())]
    records, reader = (
        [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)],
        RowEncoder(encoder, False),
    )
    return concatenate_rows([block.arrays for block in reader.encode(reader.open(records, options or ReadOptions()))])


def _check_values(table: Table, name: str, values: list[Any]) -> None:
    """The file reader would name only the column of these, or would read them as text."""
    for row, value in enumerate(values):
        for item in value if isinstance(value, list | tuple | set) else (value,):
            if isinstance(item, Mapping):
                problem = "holds an object, where the model takes a value. Give the value itself"
            elif isinstance(item, str) and not item.isascii() and not is_valid_unicode(item):
                problem = "is not valid Unicode. Decode the data with the right encoding, or with errors='replace'"
            elif isinstance(item, int) and item.bit_length() > 4096:
                raise BadValue(f"{table.place(row)}, column {name}: the number is far too large. Correct it.", name)
            else:
                continue
            raise BadValue(f"{table.place(row)}, column {name}: {reprlib.repr(value)} {problem}.", name)
