"""The text behind the keys that come from a side table. Nothing is read until it is asked for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dlrm_pipeline.encoding.joins.table import SideTable
from dlrm_pipeline.reading.values import accents, lists
from dlrm_pipeline.reading.values.written import ValuesInArrow, WrittenValues
from dlrm_pipeline.schema import Column


@dataclass
class JoinedValues:
    """Any values that the rows have themselves, and then those of a column in some rows of the table."""

    own: WrittenValues | None
    table: SideTable
    column: Column
    rows: np.ndarray
    compose_accents: bool

    @cached_property
    def _parts(self) -> list[WrittenValues]:
        rows, name = np.unique(self.rows[self.rows >= 0]), self.column.name
        values = self.table.take(name, rows)
        if self.column.role == "categorical":
            keys = self.table.keys(name, self.compose_accents)[rows]
            found = ValuesInArrow(accents.compose(values) if self.compose_accents else values, keys, self.table.decimal)
        else:
            found = lists.to_keys(values, self.column, self.compose_accents)[2]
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
