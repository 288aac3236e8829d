"""The attributes of a history's items, which come from the side tables that are joined on the item."""

from functools import cached_property

import numpy as np

from dlrm_pipeline.cells.key_text import KeyText
from dlrm_pipeline.columns.schema import Schema, schema_of_inputs
from dlrm_pipeline.errors import PipelineError, listing
from dlrm_pipeline.features.histories.column import histories_of
from dlrm_pipeline.features.joins.joined_source import JoinedKeyText
from dlrm_pipeline.features.joins.joins import Joins
from dlrm_pipeline.features.joins.side_table import SideTable
from dlrm_pipeline.reading.reader import RowBlock


class ItemAttributes:
    def __init__(self, schema: Schema, joins: Joins | None) -> None:
        self.schema, self.joins = schema, joins or Joins((), schema, True)
        self.histories = [history for history in histories_of(schema) if history.attributes]
        for column in schema.having("history"):
            reached = self.joins.columns_reached([column.item])
            if lacking := [name for name in column.attributes if name not in reached]:
                raise PipelineError(
                    f"The items of the history {column.name} bring along {listing(lacking)}, which no table that is "
                    f"joined on {column.item} has. Pass --join FILE:{column.item}."
                )

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_parsed"}

    @cached_property
    def _parsed(self) -> dict[str, tuple[SideTable, np.ndarray]]:
        """For each attribute's column: its table, and the keys [slots, rows + 1] of that table's rows."""
        found = {}
        for name in (candidate.name for history in self.histories for _, candidate in history.attributes):
            table = self.joins.table_with(name)
            found[name] = table, self.joins.parsed(table, schema_of_inputs([self.schema.column(name)])).keys
        return found

    def fill(self, keys: np.ndarray) -> dict[str, KeyText]:
        """Fill in the attributes' slots of the uint64 keys [S, rows]. Returns the text behind them."""
        texts: dict[str, KeyText] = {}
        for history in self.histories:
            items, table_rows = keys[history.items.slots], {}
            if (items == items[:, :1]).all():  # The rows of a request share their history, so it is looked up once.
                items = items[:, :1]
            for feature, candidate in history.attributes:
                (table, values), length = self._parsed[candidate.name], feature.length // history.items.length
                if table not in table_rows:
                    table_rows[table] = self.joins.follow(history.candidate.name, items.ravel(), table)
                rows = table_rows[table].reshape(items.shape)
                for slot in range(length):
                    keys[feature.start + slot : feature.slots.stop : length] = values[slot, rows]
                column = self.schema.column(candidate.name)
                texts[feature.name] = JoinedKeyText(None, table, column, rows, self.joins.compose_accents)
        return texts

    def fill_block(self, block: RowBlock) -> None:
        block.key_text |= self.fill(block.keys)
