"""A side table's columns as a model reads them, so that joining a row is a lookup and a copy."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dlrm_pipeline.columns.schema import Schema, schema_of_inputs
from dlrm_pipeline.features.joins.joined_source import JoinedSource
from dlrm_pipeline.features.joins.side_table import SideTable
from dlrm_pipeline.options.preprocessing import ReadOptions
from dlrm_pipeline.reading.arrow_sources import MemorySource
from dlrm_pipeline.reading.binding import ColumnRequest, bind_columns
from dlrm_pipeline.reading.conversion import Conversion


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

    @property
    def key(self) -> str:
        return self.table.key

    def rows(self, keys: np.ndarray) -> np.ndarray:
        return self.table.rows(keys)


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
