"""One block of cells as a schema's numbers and keys. Each column's class does its own parsing."""

from functools import partial
from typing import Any

import numpy as np

from dlrm_pipeline.cells.numbers import with_nulls
from dlrm_pipeline.columns.column import Input, TextCells
from dlrm_pipeline.columns.outcomes import OutcomeColumn
from dlrm_pipeline.reading.binding import Binding, ColumnRequest
from dlrm_pipeline.reading.source import Cells, RowProblem, Source


def mark_bad_rows(cells: Cells, bad: np.ndarray, problem: RowProblem) -> None:
    for row in np.flatnonzero(bad).tolist():
        cells.problems.setdefault(row, problem)


class Conversion:
    """Cells that do not fit their column become problems of the block."""

    def __init__(self, cells: Cells, source: Source, wanted: ColumnRequest, binding: Binding) -> None:
        self.cells, self.source, self.binding, self.schema = cells, source, binding, wanted.schema
        self.text_cells = TextCells(
            rows=len(cells.numbers),
            texts={column.name: text for column, text in zip(binding.parsed, cells.texts, strict=False)},
            marks_of=partial(_marks_of, source, binding),
            is_decimal_given=bool(source.options.decimal),
            compose_accents=wanted.compose_accents,
            reject=partial(_reject, cells, binding),
            notes=cells.notes,
            seconds={name: np.full(len(cells.numbers), np.nan) for name in binding.blank & {wanted.time}},
        )

    def dense(self) -> np.ndarray:
        """float32 [rows, N]"""
        columns, numbers = self.schema.numeric, self.cells.numbers
        scanned = [column for column in self.binding.scanned if column.array == "dense"]
        for column, values in zip(scanned, numbers.T, strict=False):
            column.adjust(values)
        if len(scanned) == len(columns):
            return np.ascontiguousarray(numbers[:, : len(columns)])
        ready = iter(numbers.T)
        return np.column_stack([next(ready) if self._is_scanned(column) else self.parse(column) for column in columns])

    def keys(self) -> np.ndarray:
        """uint64 [S, rows]"""
        scanned = [column for column in self.binding.scanned if column.array == "sparse"]
        keys = self.cells.keys[: len(scanned)]
        texts = zip(scanned, self.cells.key_text, strict=False)
        self.text_cells.key_text |= {column.name: text for column, text in texts if text}
        for column, values in () if self.source.gives_final_keys else zip(scanned, keys, strict=True):
            column.adjust(values)
        if len(keys) == self.schema.slot_count:
            return keys
        ready, columns = iter(keys), (column for column in self.schema.inputs if column.array == "sparse")
        return np.concatenate(
            [next(ready)[None] if self._is_scanned(column) else self.parse(column) for column in columns]
        )

    def _is_scanned(self, column: Input) -> bool:
        return column.is_scanned and column.name not in self.binding.blank

    def parse(self, column: Input) -> np.ndarray:
        if column.name not in self.binding.blank:
            return column.parse(self.text_cells, self.schema)
        (array, places), rows = self.schema.array_slices[column.name], self.text_cells.rows
        width = places.stop - places.start
        return np.full((rows, width), np.nan, np.float32) if array == "dense" else np.zeros((width, rows), np.uint64)

    def text(self, column: OutcomeColumn) -> Any:
        return with_nulls(self.text_cells.texts[column.name], column.missing)

    def group_keys(self) -> np.ndarray:
        """uint64 [rows]"""
        from dlrm_pipeline.cells import arrow

        ids = self.cells.texts[len(self.binding.parsed)]
        return np.asarray(arrow.to_keys([ids], len(ids))[0][0])


def _marks_of(source: Source, binding: Binding, name: str) -> tuple[str, bool]:
    return source.marks_of(binding.fields[name])


def _reject(cells: Cells, binding: Binding, name: str, is_bad: np.ndarray, description: str, remedy: str) -> None:
    mark_bad_rows(cells, is_bad, RowProblem(binding.fields[name], description, remedy))
